"""A frozen 3x3 convolution by Winograd's F(4x4, 3x3), on a CPU, at any size and dilation.

The 36 kernels are made once, and are four times the weights. A dilated convolution is a plain one
on each of its interleaved grids, so dilation only changes which pixels make a tile.
"""

from functools import cached_property, lru_cache
from typing import TypeGuard

import torch
from torch import Tensor, nn

_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # and infinity; these round better than 0, ±1, ±2
_FEWEST_CHANNELS = 128  # with fewer, moving the tiles costs what their products save
_FEWEST_TILES = 24  # and with fewer of these, reading the kernels does
_TILES_AT_ONCE = 256


def can_tile(conv: nn.Module) -> TypeGuard[nn.Conv2d]:
    return (
        type(conv) is nn.Conv2d
        and (conv.kernel_size, conv.stride, conv.groups) == ((3, 3), (1, 1), 1)
        and conv.padding_mode == "zeros"
        and conv.padding == conv.dilation == conv.dilation[::-1]
        and min(conv.in_channels, conv.out_channels) >= _FEWEST_CHANNELS
        and conv.weight.dtype == torch.float32
    )


def kernel_bytes(module: nn.Module) -> int:
    """The most that tiling adds to this network's memory."""
    return sum(4 * conv.weight.nbytes for conv in filter(can_tile, module.modules()))


def tiling_pays(x: Tensor, dilation: int) -> bool:
    """Not if the tiles are few, or mostly hang over the edge."""
    batch, _, height, width = x.shape
    tiles = len(_corners(height, dilation)) * len(_corners(width, dilation))
    return batch * tiles >= _FEWEST_TILES and height * width >= 10 * tiles


class TiledConv(nn.Conv2d):
    """Its weights must not change once it has run."""

    def forward(self, x: Tensor) -> Tensor:
        pays = x.is_cpu and x.dtype == torch.float32 and tiling_pays(x, self.dilation[0])
        return self.by_tiles(x) if pays else super().forward(x)

    @cached_property
    def transforms(self) -> tuple[Tensor, Tensor, Tensor]:
        """The one into tiles, the kernels, and the one back. Small maps never need them."""
        into, spread, back = (torch.kron(*[x.contiguous()] * 2).float() for x in _bases())
        taps = self.weight.permute(2, 3, 1, 0).reshape(9, -1)
        return into, (spread @ taps).view(36, self.in_channels, -1), back

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)  # bfloat16 is too coarse for these transforms
    def by_tiles(self, x: Tensor) -> Tensor:
        into, kernels, back = self.transforms
        batch, channels, height, width = x.shape
        lots, places = _tiling(batch, height, width, self.dilation[0])
        pixels = x.permute(0, 2, 3, 1).reshape(-1, channels)
        counts = [len(reads) // 36 * 16 for reads, _ in lots]
        found = x.new_empty(sum(counts), self.out_channels)
        for (reads, outside), out in zip(lots, found.split(counts), strict=True):
            tiles = pixels.index_select(0, reads).index_fill_(0, outside, 0)
            tiles = (into @ tiles.view(36, -1)).view(36, -1, channels)
            torch.mm(back, (tiles @ kernels).view(36, -1), out=out.view(16, -1))
        result = found.index_select(0, places).add_(0 if self.bias is None else self.bias)
        return result.view(batch, height, width, -1).permute(0, 3, 1, 2)


def _bases() -> tuple[Tensor, Tensor, Tensor]:
    """For inputs (6, 6), weights (6, 3) and outputs (4, 6): polynomials evaluated at the points."""

    def evaluation(terms: int) -> Tensor:
        rows = [[point**power for power in range(terms)] for point in _POINTS]
        return torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64)

    return torch.linalg.inv(evaluation(6)).T, evaluation(3), evaluation(4).T


def _corners(side: int, dilation: int) -> list[int]:
    return [x for start in range(dilation) for x in range(start, side, 4 * dilation)]


@lru_cache(maxsize=16)
def _tiling(
    batch: int, height: int, width: int, dilation: int
) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
    """For each lot of tiles, the pixels it reads and which of those are padding. Then each pixel's
    place among the tiles' outputs.
    """
    steps = dilation * torch.arange(-1, 5)
    rows, columns = (torch.tensor(_corners(n, dilation))[:, None] + steps for n in (height, width))
    y, x = rows[:, None, :, None], columns[:, None]
    pixels = (torch.arange(batch).view(-1, 1, 1, 1, 1) * height + y) * width + x
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    tiles = pixels.where(inside, -1).flatten(0, 2)
    lots = [lot.permute(1, 2, 0) for lot in tiles.tensor_split(-(-len(tiles) // _TILES_AT_ONCE))]
    written = torch.cat([lot[1:5, 1:5].flatten() for lot in lots])
    reads = [(lot.flatten().clamp(min=0), (lot.flatten() < 0).nonzero()[:, 0]) for lot in lots]
    return reads, written.argsort()[-batch * height * width :]
