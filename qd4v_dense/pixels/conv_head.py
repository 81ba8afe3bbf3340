"""The convolutional decoder, which sees a location's neighbours as well as the location."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_dense.pixels.grids import resize

# Of each tier. The first has a cell for 2x2 locations of the logits, and the next for 4x4.
_WIDTHS = (32, 64, 96, 128)


def cell_side(tier: int) -> int:
    """In locations of the logits' grid."""
    return 2 << tier


def read_cells(level: Tensor, ys: Tensor, xs: Tensor, tier: int, grid: Sequence[Any]) -> Tensor:
    """A map (B, C, h, w), which is stretched over `grid`, at the centres of a tier's cells.

    `ys` and `xs` number the cells, and broadcast to the result's height and width.
    """
    y = (2 * ys + 1) * cell_side(tier) / grid[0] - 1
    x = (2 * xs + 1) * cell_side(tier) / grid[1] - 1
    points = torch.stack([x + 0 * y, y + 0 * x], dim=-1).expand(level.shape[0], -1, -1, -1)
    return F.grid_sample(level, points.to(level.dtype), "bilinear", "border", align_corners=False)


class _Projection(nn.Module):
    """Training on kept crops sets `mean` and `std`, by which a map is first standardised."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))
        self.conv = nn.Conv2d(channels, width, 1, bias=False)

    def forward(self, level: Tensor) -> Tensor:
        return self.conv((level - self.mean) / self.std)


class _Tier(nn.Module):
    """Adds the coarser tier to what it is given, and runs one residual block."""

    def __init__(self, width: int, coarser: int | None) -> None:
        super().__init__()
        self.narrow = nn.Conv2d(coarser, width, 1, bias=False) if coarser else None
        self.norm = nn.BatchNorm2d(width)
        self.block = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        )

    def forward(self, given: Tensor | None, coarser: Tensor | None, size: Sequence[Any]) -> Tensor:
        if self.narrow is not None:
            above = _enlarged(self.narrow(coarser), 2, size)
            given = above if given is None else given + above
        x = self.norm(given).relu()
        return (x + self.block(x)).relu()


def _enlarged(x: Tensor, factor: int, size: Sequence[Any]) -> Tensor:
    """A last cell may reach past the image, and what lies there is cut off."""
    larger = F.interpolate(x, scale_factor=factor, mode="bilinear", align_corners=False)
    return larger[..., : size[0], : size[1]]


class ConvHead(nn.Module):
    """Each map is projected, and joins the *tier* whose cells are nearest in size to its own. From
    the coarsest tier to the finest, each adds the one before and runs a residual block.

    If the last of `channels` is 3, that map is the image, and joins the finest tier. `strides` are
    those of the other maps in the image's pixels, and `stride` that of the logits. `shift` is added
    to the logits, but not while the head learns from kept crops.
    """

    shift: Tensor

    def __init__(
        self, channels: Sequence[int], strides: Sequence[float], num_classes: int, stride: int
    ) -> None:
        super().__init__()
        self.stride, self.first_stride = stride, strides[0]
        nearest = (round(math.log2(own / stride)) - 1 for own in strides)
        self.tier_of = [min(max(tier, 0), len(_WIDTHS) - 1) for tier in nearest]
        widths = _WIDTHS[: max(self.tier_of) + 1]
        pairs = zip(channels, self.tier_of, strict=False)
        self.project: Any = nn.ModuleList(_Projection(own, widths[tier]) for own, tier in pairs)
        has_image = len(channels) > len(strides)
        self.stem = nn.Conv2d(3, widths[0], 6, 2, bias=False) if has_image else None
        self.tiers = nn.ModuleList(map(_Tier, widths, [*widths[1:], None]))
        self.coarse = nn.Conv2d(widths[-1], num_classes, 1)
        self.fine = nn.Conv2d(widths[0], 4 * num_classes, 1, bias=False)
        self.register_buffer("shift", torch.zeros(num_classes))

    def grid_of(self, size: Sequence[Any]) -> list[Any]:
        """Of the logits, for an image of this height and width."""
        return [(side + self.stride - 1) // self.stride for side in size]

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        if self.stem is None:
            grid = self.grid_of([x * round(self.first_stride) for x in maps[0].shape[2:]])
        else:
            grid = self.grid_of(maps[-1].shape[2:])
        projected = []
        for project, tier, level in zip(self.project, self.tier_of, maps, strict=False):
            ys, xs = (torch.arange(x, device=level.device) for x in _cells_in(grid, tier))
            projected.append(read_cells(project(level), ys[:, None], xs, tier, grid))
        image = None if self.stem is None else resize(maps[-1], grid)
        return self.decode(projected, image, grid) + self.shift[:, None, None]

    def decode(
        self, projected: Sequence[Tensor], image: Tensor | None, grid: Sequence[Any]
    ) -> Tensor:
        """From each map's projection on its tier's cells, and the image on the logits' grid."""
        given: dict[int, Tensor] = {}
        if self.stem is not None and image is not None:
            given[0] = self.stem(_laid_out(F.pad(image, (2, 3, 2, 3), mode="replicate")))
        for tier, own in zip(self.tier_of, map(_laid_out, projected), strict=True):
            given[tier] = given[tier] + own if tier in given else own
        *finer, top = range(len(self.tiers))
        x = self.tiers[top](given[top], None, ())
        coarse = _enlarged(self.coarse(x).contiguous(), cell_side(top), grid)
        for tier in reversed(finer):
            x = self.tiers[tier](given.get(tier), x, _cells_in(grid, tier))
        return coarse + F.pixel_shuffle(self.fine(x).contiguous(), 2)[..., : grid[0], : grid[1]]


def _cells_in(grid: Sequence[Any], tier: int) -> list[Any]:
    return [(side + cell_side(tier) - 1) // cell_side(tier) for side in grid]


def _laid_out(x: Tensor) -> Tensor:
    return x if torch.jit.is_tracing() else x.contiguous(memory_format=torch.channels_last)
