import copy

import pytest
import torch
from samples import assert_same_state

import qd4v_dense.seg  # noqa: F401

# isort: split
from mmengine.config import Config
from mmengine.runner.checkpoint import load_state_dict

from qd4v_dense.seg.backbone import QDBackbone
from qd4v_dense.seg.store import build_model
from qd4v_pretrain.checkpoint import load_ensemble
from qd4v_pretrain.errors import InputError

PICTURES = torch.randn(2, 3, 50, 70, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("outputs", "chosen"), [("all", [0, 1, 2]), ("members", [0, 1]), ("baseline", [2]), (1, [1])]
)
def test_it_gives_the_trunks_maps_and_then_the_chosen_outputs(backbone, outputs, chosen):
    shared, last = load_ensemble(backbone, 16)(PICTURES)
    found = QDBackbone(str(backbone), outputs)(PICTURES)
    torch.testing.assert_close(found, (*shared, *(last[i] for i in chosen)), atol=1e-4, rtol=1e-4)


def test_a_member_that_does_not_exist_is_refused(backbone):
    with pytest.raises(InputError, match=r"outputs is 2"):
        QDBackbone(str(backbone), 2)


def test_mixed_precision_stays_close(backbone):
    exact, mixed = (QDBackbone(str(backbone), amp=amp)(PICTURES)[-1] for amp in (False, True))
    assert mixed.dtype == torch.float32
    assert 0 < (mixed - exact).norm() / exact.norm() < 0.05


@pytest.mark.parametrize("load", [torch.nn.Module.load_state_dict, load_state_dict])
def test_weights_loaded_after_a_pass_take_effect(backbone, load):
    first, second = (QDBackbone(str(backbone), member) for member in (0, 1))
    assert not torch.equal(first(PICTURES)[-1], second(PICTURES)[-1])
    load(first, second.state_dict())
    assert torch.equal(first(PICTURES)[-1], second(PICTURES)[-1])


def test_one_member_sits_under_a_stock_head_and_stays_frozen(backbone):
    head = {"type": "FCNHead", "in_channels": 96, "channels": 8, "num_classes": 3}
    member = {"type": "QDBackbone", "source": str(backbone), "outputs": 0}
    model = build_model(
        Config({"model": {"type": "EncoderDecoder", "backbone": member, "decode_head": head}})
    )
    model.init_weights()
    model.train()(PICTURES).sum().backward()
    assert model.decode_head.conv_seg.weight.grad.any()
    assert all(parameter.grad is None for parameter in model.backbone.parameters())
    assert_same_state(model.backbone.state_dict(), QDBackbone(str(backbone), 0).state_dict())


def test_it_can_be_copied_after_a_pass(backbone):
    original = QDBackbone(str(backbone))
    maps = original(PICTURES)
    torch.testing.assert_close(copy.deepcopy(original)(PICTURES), maps)
