import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import random_model

from qd4v_pretrain.models.accel.folding import folded_copy
from qd4v_pretrain.models.accel.packing import _MaxPool, _PackedConv, pack_convolutions

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="has no oneDNN")


@pytest.mark.parametrize("name", ["resnet18", "resnet26d", "seresnext26t_32x4d"])
@torch.no_grad()
def test_a_packed_network_agrees_with_its_original_at_every_size(name):
    model = random_model(name, output_stride=16)
    packed = pack_convolutions(folded_copy(model))
    assert not any(isinstance(layer, torch.nn.Conv2d) for layer in packed.modules())
    for shape in [(1, 3, 64, 48), (1, 3, 64, 48), (2, 3, 33, 90), (1, 3, 1, 1)]:
        pictures = torch.randn(shape)
        torch.testing.assert_close(packed(pictures), model(pictures), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("tile", [True, False])
@torch.no_grad()
def test_a_block_agrees_with_its_original_on_a_map_that_is_tiled(tile):
    block, x = random_model("resnet18").layer2[1], torch.randn(1, 128, 23, 30)
    packed = pack_convolutions(folded_copy(torch.nn.Sequential(block)), tile)
    torch.testing.assert_close(packed(x), block(x), atol=1e-4, rtol=1e-4)
    assert [conv.tiled is not None for conv in packed[0].convolutions] == [tile, tile]


@pytest.mark.parametrize(("side", "groups"), [(1, 1), (3, 1), (3, 8), (7, 256)])
@torch.no_grad()
def test_weights_packed_for_one_size_never_meet_another(side, groups):
    conv = _PackedConv(torch.nn.Conv2d(256, 256, side, padding=side // 2, groups=groups))
    inputs, first = [torch.randn(1, 256, 23, 30), torch.randn(3, 256, 7, 7)], {}
    for which, packed in [(0, False), (0, True), (1, False), (0, False), (1, False), (1, True)]:
        found = conv(inputs[which])
        assert conv.weight.is_mkldnn == packed
        assert torch.equal(found, first.setdefault(which, found))


@torch.no_grad()
def test_no_stage_overwrites_the_map_that_it_is_given():
    model = pack_convolutions(folded_copy(random_model("resnet18")))
    x = torch.randn(1, 64, 12, 12).contiguous(memory_format=torch.channels_last)
    for stage in (model.layer1, model.layer2):
        before, after = x.clone(), stage(x)
        assert torch.equal(x, before)
        x = after


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([torch.float32, torch.bfloat16]))
def test_the_fast_pool_is_torchs_own(height, width, dtype):
    x = torch.randn(2, 3, height, width).to(dtype, memory_format=torch.channels_last)
    before = x.clone()
    assert torch.equal(_MaxPool()(x), torch.nn.functional.max_pool2d(x.float(), 3, 2, 1).to(dtype))
    assert torch.equal(x, before)
