import copy
from dataclasses import asdict, replace

import pytest
import torch
from samples import tiny_ensemble

import qd4v_dense.seg  # noqa: F401

# isort: split
from mmengine.runner.checkpoint import load_state_dict

from qd4v_core.errors import InputError
from qd4v_core.models.loading import load_ensemble, save_ensemble
from qd4v_dense.seg.backbone import QDBackbone

IMAGES = torch.randn(2, 3, 50, 70, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("branches", "chosen"),
    [
        ("all", [0, 1, 2]),
        ("members", [0, 1]),
        ("baseline", [2]),
        (1, [1]),
        (["baseline", 0], [0, 2]),
    ],
)
def test_each_chosen_output_has_the_trunks_maps_and_its_own(backbone, branches, chosen):
    shared, last = load_ensemble(backbone, 16)(IMAGES)
    found = QDBackbone(str(backbone), branches).pyramids(IMAGES)
    expected = {position: [*shared, last[i]] for position, i in enumerate(chosen)}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_after_an_early_branch_point_each_output_has_its_own_early_maps(tmp_path):
    save_ensemble(tiny_ensemble(stage=3), tmp_path / "early.safetensors")
    together = QDBackbone(str(tmp_path / "early.safetensors")).pyramids(IMAGES)
    assert not torch.equal(together[0][2], together[1][2])
    for member in (0, 1):
        alone = QDBackbone(str(tmp_path / "early.safetensors"), member)(IMAGES)
        torch.testing.assert_close(together[member], list(alone))


def test_the_keys_of_a_replaced_backbone_are_explained(backbone):
    with pytest.raises(InputError, match=r"no setting depth.*_delete_=True"):
        QDBackbone(str(backbone), depth=50)


def test_a_stock_segmentor_is_not_given_several_outputs(backbone):
    with pytest.raises(InputError, match="QDSegmentor"):
        QDBackbone(str(backbone))(IMAGES)


@pytest.mark.parametrize("norm_eval", [True, False])
@pytest.mark.parametrize("frozen", range(-1, 4))
def test_only_the_stages_after_the_frozen_ones_move(backbone, frozen, norm_eval):
    model = QDBackbone(str(backbone), 0, frozen_stages=frozen, norm_eval=norm_eval)
    start, before = copy.deepcopy(model), torch.no_grad()(model)(IMAGES)[-1]
    model.train()(IMAGES)[-1].sum().backward()
    torch.optim.SGD(model.parameters(), 1e-5).step()

    def moved(kind):
        layers = ([x.trunk.stem, *x.trunk.stages, *x.branches[0]] for x in (model, start))
        return [
            any(not torch.equal(x, y) for x, y in zip(kind(a), kind(b), strict=True))
            for a, b in zip(*layers, strict=True)
        ]

    trains = [layer > frozen for layer in range(5)]
    assert moved(torch.nn.Module.parameters) == trains
    assert moved(torch.nn.Module.buffers) == [x and not norm_eval for x in trains]
    after = torch.no_grad()(model.eval())(IMAGES)[-1]
    assert not torch.equal(after, before)
    torch.testing.assert_close(
        after, model.branches[0](model.trunk(IMAGES)[-1]), atol=1e-4, rtol=1e-4
    )


def test_with_a_spec_the_source_is_read_only_to_initialise(backbone):
    loaded = QDBackbone(str(backbone), 1)
    QDBackbone("nowhere.safetensors", 1, spec=asdict(loaded.spec))
    late = QDBackbone(str(backbone), 1, spec=asdict(loaded.spec))
    late(IMAGES)
    late.init_weights()
    torch.testing.assert_close(late(IMAGES), loaded(IMAGES))


def test_a_member_that_does_not_exist_is_refused(backbone):
    with pytest.raises(InputError, match="branches is 2"):
        QDBackbone(str(backbone), 2)


def test_mixed_precision_stays_close(backbone):
    exact, mixed = (QDBackbone(str(backbone), 0, amp=amp)(IMAGES)[-1] for amp in (False, True))
    assert mixed.dtype == torch.float32
    assert 0 < (mixed - exact).norm() / exact.norm() < 0.05


@pytest.mark.parametrize("load", [torch.nn.Module.load_state_dict, load_state_dict])
def test_weights_loaded_after_a_pass_take_effect(backbone, load):
    first, second = (QDBackbone(str(backbone), member) for member in (0, 1))
    assert not torch.equal(first(IMAGES)[-1], second(IMAGES)[-1])
    load(first, second.state_dict())
    assert torch.equal(first(IMAGES)[-1], second(IMAGES)[-1])


def test_it_can_be_copied_after_a_pass(backbone):
    original = QDBackbone(str(backbone), 0)
    maps = original(IMAGES)
    torch.testing.assert_close(copy.deepcopy(original)(IMAGES), maps)


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])
def test_dilations_come_from_the_ensemble_or_the_config_and_keep_the_maps_size(tmp_path, name):
    ensemble = tiny_ensemble(2, name)
    ensemble.spec = replace(ensemble.spec, dilations=(0.5, 3))
    save_ensemble(ensemble, tmp_path / "e.safetensors")
    stored, plain = (QDBackbone(str(tmp_path / "e.safetensors"), dilations=x) for x in (None, []))

    def widest(branch):
        return max(x.dilation[0] for x in branch.modules() if isinstance(x, torch.nn.Conv2d))

    assert [[widest(x) for x in own.branches] for own in (stored, plain)] == [[1, 6, 2], [2, 2, 2]]
    ours, theirs = (own.pyramids(IMAGES) for own in (stored, plain))
    assert [torch.equal(ours[i][3], theirs[i][3]) for i in range(3)] == [False, False, True]
    assert ours[0][3].shape == ours[1][3].shape == theirs[0][3].shape
