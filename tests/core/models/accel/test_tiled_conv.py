import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from samples import random_model
from torch import nn
from torch.nn import functional as F

from qd4v_core.models.accel.folding import folded_copy
from qd4v_core.models.accel.tiled_conv import TiledConv, can_tile, kernel_bytes, tiling_pays


def tiled(weight, bias=None, dilation=1):
    conv = TiledConv(weight.shape[1], len(weight), 3, 1, dilation, dilation)
    conv.weight, conv.bias = (x if x is None else nn.Parameter(x, False) for x in (weight, bias))
    return conv


@torch.no_grad()
def test_a_folded_block_agrees_with_its_original_whether_or_not_the_map_is_tiled():
    block = random_model("resnet18").layer2[1]
    fast = folded_copy(block)
    for x, tiles in ((torch.randn(1, 128, 5, 5), False), (torch.randn(1, 128, 23, 30), True)):
        torch.testing.assert_close(fast(x), block(x), atol=1e-4, rtol=1e-4)
        assert ("transforms" in vars(fast.conv1)) == tiles


@given(st.integers(1, 3), st.integers(1, 20), st.integers(1, 20), st.integers(1, 8), st.booleans())
@example(2, 70, 45, 2, True)  # more than one lot of tiles
def test_tiles_give_torchs_own_convolution(batch, height, width, dilation, biased):
    x, weight = torch.randn(batch, 5, height, width), torch.randn(7, 5, 3, 3)
    bias, before = torch.randn(7) if biased else None, x.clone()
    found = tiled(weight, bias, dilation).by_tiles(x)
    expected = F.conv2d(x, weight, bias, 1, dilation, dilation)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    assert torch.equal(x, before)


def test_autocast_does_not_reach_the_transforms():
    x, weight = torch.randn(1, 4, 9, 9), torch.randn(4, 4, 3, 3)
    with torch.autocast("cpu", torch.bfloat16):
        found = tiled(weight).by_tiles(x)
    assert torch.equal(found, tiled(weight).by_tiles(x))


@pytest.mark.parametrize(
    "change",
    [
        {"stride": 2},
        {"groups": 2},
        {"padding": 0},
        {"padding_mode": "reflect"},
        {"dilation": (1, 2), "padding": (1, 2)},
        {"kernel_size": 5},
        {"in_channels": 64},
        {"dtype": torch.bfloat16},
    ],
    ids=str,
)
def test_other_convolutions_are_left_alone(change):
    plain = {"in_channels": 128, "out_channels": 128, "kernel_size": 3, "padding": 1}
    assert can_tile(nn.Conv2d(**plain, device="meta"))
    assert not can_tile(nn.Conv2d(**{**plain, **change}, device="meta"))


def test_small_maps_are_not_tiled():
    assert tiling_pays(torch.empty(1, 1, 23, 30), 2)
    assert not tiling_pays(torch.empty(1, 1, 7, 7), 1)
    assert not tiling_pays(torch.empty(64, 1, 2, 2), 1)


def test_the_kernels_take_the_memory_that_is_counted():
    network = nn.Sequential(nn.Conv2d(3, 128, 3, 1, 1), nn.Conv2d(128, 160, 3, 1, 1))
    assert kernel_bytes(network) == tiled(network[1].weight).transforms[1].nbytes
