"""Pillow's resizing, for a trace. It filters across and then down, and rounds after each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_ONE = 1 << 22  # in Pillow's fixed point


def bilinear(images: Any, size: Sequence[Tensor]) -> Tensor:
    """Bytes (B, H, W, 3) to this height and width, bit for bit: a detector's choice among its
    boxes can turn on one byte.
    """
    for axis in (2, 1):
        places, weights = _taps(images.shape[axis], size[axis - 1])
        values = images[:, :, places] if axis == 2 else images[:, places]
        weights = weights[:, :, None] if axis == 2 else weights[:, :, None, None]
        sums = (values.int() * weights).sum(dim=axis, dtype=torch.int32) + _ONE // 2
        # OpenVINO rounds a quotient to the nearest, so that white would overflow to black.
        sums = sums - sums.fmod(_ONE)
        images = torch.div(sums, _ONE, rounding_mode="trunc").byte()
    return images


def _taps(length: Any, wanted: Any) -> tuple[Tensor, Tensor]:
    """Both (taps, wanted): the pixels that each new one reads, and their weights."""
    step = length[None].double() / wanted[None].double()  # the exporter would narrow a scalar
    reach, centres = step.clamp(min=1), (torch.arange(wanted).double() + 0.5) * step
    first = (centres - reach + 0.5).long().clamp(min=0)
    count: Any = 1 + (2 * reach).long()[0] * (length != wanted)
    places = first + torch.arange(count)[:, None]
    weights = (1 - ((places.double() - centres + 0.5) * (1 / reach)).abs()).clamp(min=0)
    weights = weights * (places < length).double()
    return places.minimum(length - 1), (weights / weights.sum(dim=0) * _ONE + 0.5).int()


def bicubic(images: Tensor, box: Sequence[Tensor], side: int) -> Tensor:
    """Of floats (B, 3, H, W), the part in `box` (left, top, right, bottom) to a small square."""
    across = _weights(images.shape[3], box[0], box[2], side)
    down = _weights(images.shape[2], box[1], box[3], side)
    return _as_bytes(down @ _as_bytes(images @ across.transpose(0, 1)))


def _weights(length: int, start: Tensor, end: Tensor, side: int) -> Tensor:
    """(side, length)."""
    step = (end - start) / side
    centres = start + (torch.arange(side) + 0.5) * step
    x = ((torch.arange(length) + 0.5 - centres[:, None]) / step.clamp(min=1)).abs().float()
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    weights = torch.where(x < 1, near, far * (x < 2).float())
    return weights / weights.sum(dim=1, keepdim=True)


def _as_bytes(x: Tensor) -> Tensor:
    return (x + 0.5).floor().clamp(0, 255)
