"""Cuts a grid of tokens into overlapping windows, and blends them back.

Attention grows with the square of the area, so a ViT reads a large image in windows. Sizes are
tensors in a trace, and nothing here branches on one, so an exported model has windows too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

SIDE = 56  # the most tokens along one side of a window
OVERLAP = 8


def at_least(side: Any, least: int) -> Any:
    return side.clamp(min=least) if isinstance(side, Tensor) else max(side, least)


def fitting_side(side: Any, least: int, divisor: int) -> Any:
    """Raised to `least`, and then to a multiple of `divisor`."""
    return (at_least(side, least) + divisor - 1) // divisor * divisor


def stretched(images: Tensor, least: Sequence[int], divisor: int) -> Tensor:
    """(B, C, H, W) to the fitting size, for this least height and width."""
    sides = list(images.shape[-2:])
    size = [fitting_side(*own, divisor) for own in zip(sides, least, strict=True)]
    if torch.jit.is_tracing() or size != sides:  # a trace would fix a branch on the size
        return F.interpolate(images, size, mode="bilinear", align_corners=False)
    return images


def layout(tokens: Any) -> tuple[Any, Any]:
    """Along one axis: the fewest windows that cover this many tokens, and their side."""
    step = SIDE - OVERLAP
    count = at_least((tokens + step - OVERLAP - 1) // step, 1)
    return count, (tokens + (count - 1) * (OVERLAP + 1)) // count


def length(count: Any, side: Any) -> Any:
    """What those windows cover, which may be a few tokens more than was asked for."""
    return count * side - (count - 1) * OVERLAP


def cut(grid: Tensor) -> Tensor:
    """(B, H, W, C) to (B, rows, columns, h, w, C). H and W must each be a `length`."""
    rows, columns = (_places(*layout(side), grid.device) for side in grid.shape[1:3])
    return grid[:, rows][:, :, :, columns].transpose(2, 3)


def blend(windows: Tensor) -> Tensor:
    """The inverse of `cut`."""
    _, rows, columns, height, width, _ = windows.shape
    if not torch.jit.is_tracing() and rows == columns == 1:
        return windows[:, 0, 0]
    tops, lefts = (_starts(*own, windows.device) for own in ((rows, height), (columns, width)))
    return blend_at(windows, tops, lefts, (length(rows, height), length(columns, width)))


def blend_at(windows: Tensor, tops: Tensor, lefts: Tensor, size: Sequence[Any]) -> Tensor:
    """(B, rows, columns, h, w, C) to (B, *size, C), for windows with these corners. Across an
    overlap, one window fades linearly into the next.
    """
    batch, rows, columns, height, width, channels = windows.shape
    down = _fading(tops, height, size[0], windows)
    across = _fading(lefts, width, size[1], windows)
    grid = down @ windows.transpose(2, 3).reshape(batch, rows * height, -1)
    return across @ grid.reshape(batch, -1, columns * width, channels)


def _starts(count: Any, side: Any, device: torch.device) -> Tensor:
    return torch.arange(count, device=device) * (side - OVERLAP)


def _places(count: Any, side: Any, device: torch.device) -> Tensor:
    """(count, side): where each window's tokens lie in the grid."""
    return _starts(count, side, device)[:, None] + torch.arange(side, device=device)


def _fading(starts: Tensor, side: Any, total: Any, like: Tensor) -> Tensor:
    """(total, windows * side), with rows that sum to 1."""
    within = torch.arange(side, device=like.device)
    own = torch.minimum(within + 1, side - within).float().repeat(starts.shape[0])
    grid = torch.arange(total, device=like.device)
    weights = (grid[:, None] == (starts[:, None] + within).flatten()).float() * own
    return (weights / weights.sum(dim=1, keepdim=True)).to(like.dtype)
