"""The contract that every implementation of the feature interface keeps."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from families import FAMILIES, tiny_of_family
from samples import assert_same_state, tiny_ensemble
from torch.nn import functional as F
from unlike import Unlike

from qd4v_core.errors import InputError
from qd4v_core.models import families
from qd4v_core.models.branched import BranchedExtractor, extractor_of
from qd4v_core.models.costs import count_stages, counted
from qd4v_core.models.features import DEEPEST, Normalisation
from qd4v_core.models.sources import Sources, combine

IMAGES = torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
# It shows that an adapter is all that a family needs to be branched.
REGNET = families.Family("regnet", ("stem",), ("final_conv", "head.global_pool"), "head.fc")


def several_sources():
    ensembles = [tiny_ensemble(0, "test_vit"), tiny_ensemble(1), tiny_ensemble(0, "test_convnext")]
    spec = Sources(tuple(x.spec for x in ensembles), ((0, 2.0), (1, 1.0), (0, 1.0), (2, 1.0)))
    return combine(spec, [BranchedExtractor(x) for x in ensembles])


def beside_another(family):
    own, _ = tiny_of_family(family)
    ensembles = [own, tiny_ensemble(0, "test_resnet" if own.pyramid else "test_vit")]
    spec = Sources(tuple(x.spec for x in ensembles), ((0, 1.0), (1, 1.0)))
    return combine(spec, [extractor_of(x) for x in ensembles])


IMPLEMENTATIONS = {
    "ResNet": lambda: BranchedExtractor(tiny_ensemble(2, "test_resnet")),
    "ConvNeXt": lambda: BranchedExtractor(tiny_ensemble(2, "test_convnext")),
    "RegNet": lambda: BranchedExtractor(tiny_ensemble(1, "regnetx_002")),
    "ViT": lambda: BranchedExtractor(tiny_ensemble(2, "test_vit")),
    "several sources": several_sources,
    "an early branch point": lambda: BranchedExtractor(tiny_ensemble(stage=2)),
    "chosen branches": lambda: BranchedExtractor(tiny_ensemble()).select([0, 2]),
    "unlike members": Unlike,
    **{f"undivided {name}": partial(beside_another, name) for name in FAMILIES},
}


@pytest.fixture(params=IMPLEMENTATIONS)
def extractor(request, monkeypatch):
    if request.param == "RegNet":
        monkeypatch.setattr(families, "FAMILIES", (*families.FAMILIES, REGNET))
    return IMPLEMENTATIONS[request.param]()


def literally(extractor, images):
    """Each stage's own module, in turn."""
    maps = {
        name: (images - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
        for name, (mean, std) in extractor.inputs.items()
    }
    for stage in extractor.stages():
        maps[stage.name] = stage.module(maps[stage.source])
    return {i: [maps[x.name] for x in own.levels] for i, own in enumerate(extractor.feature_info)}


def for_maps(extractor):
    """All of its stages, but for those that only pick out pooled features."""
    return [stage for stage in extractor.stages() if not stage.name.endswith("/pooled")]


def test_the_maps_are_as_described_and_as_the_stages_give_them(extractor, request):
    found = extractor(IMAGES)
    torch.testing.assert_close(found, literally(extractor, IMAGES), **CLOSE)
    for index, member in enumerate(extractor.feature_info):
        shapes = [(2, x.channels, 64 // x.stride, 96 // x.stride) for x in member.levels]
        assert [x.shape for x in found[index]] == shapes
        last = extractor.compute(extractor.prepare(IMAGES), [member.last])[member.last]
        if "chosen branches" not in request.node.name:  # which keep only their maps
            assert extractor.poolers[index](last).shape == (2, member.width)
        assert member.levels[-1].name in [x.name for x in extractor.stages() if x.depth == DEEPEST]


def test_an_image_of_any_size_is_stretched_to_one_that_fits(extractor):
    for size in ((1, 1), (5, 70), (50, 33)):
        images, step = torch.rand(1, 3, *size), extractor.size_divisor
        fitting = [-(-max(side, extractor.min_size) // step) * step for side in size]
        stretched = F.interpolate(images, fitting, mode="bilinear")
        torch.testing.assert_close(extractor(images), literally(extractor, stretched), **CLOSE)


def test_the_callers_normalisation_is_undone(extractor):
    given = Normalisation((0.1, 0.2, 0.3), (0.5, 1.0, 2.0))
    mean, std = (torch.tensor(x)[:, None, None] for x in given)
    found = extractor((IMAGES - mean) / std, given=given)
    torch.testing.assert_close(found, extractor(IMAGES), **CLOSE)


def test_a_shared_stage_runs_once_and_an_unasked_one_never(extractor, monkeypatch):
    monkeypatch.setenv("QD4V_RUNTIME", "torch")  # a converted stage has no hooks
    calls = []
    for module in {stage.module for stage in extractor.stages()}:
        module.register_forward_hook(lambda *_, module=module: calls.append(module))
    extractor(IMAGES)
    assert calls == [stage.module for stage in for_maps(extractor)]
    calls.clear()
    assert list(extractor(IMAGES, [1])) == [1]
    assert calls == [stage.module for stage in for_maps(extractor.select([1]))]


def test_a_selection_gives_the_same_maps_and_takes_weights_by_name(extractor):
    expected, chosen = extractor(IMAGES)[1], copy.deepcopy(extractor.select([1]))
    assert chosen.feature_info == extractor.feature_info[1:2]
    for weight in chosen.parameters():
        weight.zero_()
    assert not torch.equal(chosen(IMAGES)[0][-1], expected[-1])
    chosen.copy_weights(extractor)
    torch.testing.assert_close(chosen(IMAGES)[0], expected, atol=0, rtol=0)


def test_threads_share_one_extractor_and_leave_it_as_it_was(extractor):
    batches = [torch.rand(1, 3, side, 64) for side in (32, 64, 96)] * 4
    alone, before = copy.deepcopy(extractor), copy.deepcopy(extractor.state_dict())
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(extractor.train(), batches))
    torch.testing.assert_close(together, list(map(alone, batches)))
    assert_same_state(extractor.state_dict(), before)


@pytest.mark.parametrize("depth", [-1, 2, 3])
def test_only_the_stages_that_train_get_gradients_and_their_steps_take_effect(extractor, depth):
    if depth >= 0 and any(stage.undivided for stage in extractor.stages()):
        with pytest.raises(InputError, match="as a whole"):
            extractor.deeper_than(depth)
        return
    trainable = extractor.deeper_than(depth)
    with torch.no_grad():
        extractor.train_only(trainable)(IMAGES)
    sum(x.sum() for maps in extractor.train()(IMAGES).values() for x in maps).backward()
    for stage in extractor.stages():
        learnt = {x.grad is not None for x in stage.module.parameters()}
        # An undivided network also has the layers that only its pooled features go through.
        assert True in learnt if stage.undivided else learnt <= {stage in trainable}
    torch.optim.SGD(extractor.parameters(), 1e-5).step()
    with torch.no_grad():
        torch.testing.assert_close(extractor.eval()(IMAGES), literally(extractor, IMAGES), **CLOSE)


def test_a_pass_can_stop_before_some_stages_and_go_on_later(extractor):
    late = [stage for stage in extractor.stages() if stage.depth > 2]
    kept = extractor.compute(extractor.prepare(IMAGES), extractor.inputs_of(late))
    last = [member.levels[-1].name for member in extractor.feature_info]
    found = extractor.compute(kept, last)
    assert all(torch.equal(found[last[i]], maps[-1]) for i, maps in extractor(IMAGES).items())


def test_half_precision_gives_float32_maps_that_are_near(extractor):
    exact, half = (extractor(IMAGES, dtype=x)[0][-1] for x in (torch.float32, torch.bfloat16))
    assert half.dtype == torch.float32
    assert 0 < (half - exact).norm() / exact.norm() < 0.05


def test_a_member_says_whether_its_levels_are_a_pyramid(extractor):
    for member in extractor.feature_info:
        assert member.pyramid == (len({level.stride for level in member.levels}) > 1)


def test_multiply_adds_counted_on_shapes_are_those_of_a_real_pass(extractor):
    wanted = [member.levels[-1].name for member in extractor.feature_info]
    shapes, each = count_stages(extractor, wanted, IMAGES.shape[2:])
    for layer in extractor.modules():
        layer.fused_attn = False  # torch does not count its fused attention on a CPU
    maps = extractor.prepare(IMAGES[:1])
    for stage in extractor.stages_for(wanted):
        maps[stage.name], real = counted(stage.module, maps[stage.source])
        assert each[stage.name] == real
        assert stage.undivided or shapes[stage.name].shape == maps[stage.name].shape
    assert sum(each.values()) > 0
