"""Adaptive average pooling that can be exported."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def average_on_grid(maps: Tensor, size: int | Sequence[int]) -> Tensor:
    """Adaptive average pooling. ONNX has no operator for it, so a trace has two products."""
    sides: Any = (size, size) if isinstance(size, int) else size
    if not torch.jit.is_tracing():
        return F.adaptive_avg_pool2d(maps, sides)
    rows, columns = (_bins(*own) for own in zip(sides, maps.shape[-2:], strict=True))
    return rows @ maps @ columns.transpose(0, 1)


def _bins(count: int, length: int) -> Tensor:
    """(count, length). A pixel is in every bin that it overlaps."""
    pixel, number = torch.arange(length), torch.arange(count)[:, None]
    inside = ((pixel + 1) * count > number * length) & (pixel * count < (number + 1) * length)
    return inside.float() / inside.float().sum(dim=1, keepdim=True)
