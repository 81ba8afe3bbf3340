"""Pillow's resizing, for a trace. It filters across and then down, and rounds after each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


class _Antialiased(torch.autograd.Function):
    """The tracer's opset has no antialiasing, so `trace_graph` knows these by `exclude_outside`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Tensor) -> Tensor:
        return F.interpolate(x, shape[2:].tolist(), mode="bilinear", antialias=True)

    @staticmethod
    def symbolic(g: Any, x: Any, shape: Any) -> Any:
        unused = g.op("Constant", value_t=torch.zeros(0))
        found = g.op("Resize", x, unused, unused, shape, mode_s="linear", exclude_outside_i=1)
        return found.setType(x.type().with_sizes([None, 3, None, None]))


def bilinear(images: Any, size: Sequence[Tensor]) -> Tensor:
    """Whole numbers as floats (B, 3, H, W), to this height and width."""
    for height in (images.shape[2], size[0]):
        shape = torch.stack([images.shape[0], images.shape[1], height, size[1]])
        images = (_Antialiased.apply(images, shape) + 0.5).floor()
    return images


def bicubic(images: Tensor, box: Sequence[Tensor], side: int) -> Tensor:
    """The part in `box` (left, top, right, bottom) to a square. It is small, so products do."""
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
