import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from qd4v_pretrain.models.accel.tiled_conv import TiledConv, can_tile, kernel_bytes, tiling_pays


@given(st.integers(1, 3), st.integers(1, 20), st.integers(1, 20), st.integers(1, 8), st.booleans())
@example(2, 70, 45, 2, True)  # more than one lot of tiles
def test_tiles_give_torchs_own_convolution(batch, height, width, dilation, biased):
    x, weight = torch.randn(batch, 5, height, width), torch.randn(7, 5, 3, 3)
    bias, before = torch.randn(7) if biased else None, x.clone()
    found = TiledConv(weight, bias, dilation)(x)
    expected = F.conv2d(x, weight, bias, 1, dilation, dilation)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    assert torch.equal(x, before)


def test_autocast_does_not_reach_the_transforms():
    x, weight = torch.randn(1, 4, 9, 9), torch.randn(4, 4, 3, 3)
    with torch.autocast("cpu", torch.bfloat16):
        found = TiledConv(weight, None, 1)(x)
    assert torch.equal(found, TiledConv(weight, None, 1)(x))


@pytest.mark.parametrize(
    "change",
    [
        {"stride": 2},
        {"groups": 2},
        {"padding": 0},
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
    assert kernel_bytes(network) == TiledConv(network[1].weight, None, 1).kernels.nbytes
