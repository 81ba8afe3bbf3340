"""A 3x3 convolution whose backward pass visits only the cells that have a gradient.

A proposal network's loss reads a few hundred sampled anchors, of up to a hundred thousand.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def sparse_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """``relu(conv2d(x, weight, bias, padding=1))``."""
    return _Convolution.apply(x, weight, bias)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        result = F.conv2d(x, weight, bias, padding=1).relu_()
        ctx.save_for_backward(x, weight, result)
        return result

    @staticmethod
    def backward(ctx: Any, pull: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight, result, pull = (t.permute(0, 2, 3, 1) for t in (*ctx.saved_tensors, pull))
        _, height, width, channels = x.shape
        reached = (pull.amax(dim=-1) != 0) | (pull.amin(dim=-1) != 0)
        picture, row, column = reached.nonzero(as_tuple=True)
        pull = pull[picture, row, column] * (result[picture, row, column] > 0)

        taps = torch.arange(9, device=x.device)
        rows, columns = row[:, None] + taps // 3 - 1, column[:, None] + taps % 3 - 1
        inside = ((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width))[..., None]
        rows, columns = rows.clamp(0, height - 1), columns.clamp(0, width - 1)
        patches = x[picture[:, None], rows, columns] * inside

        by_weight = (pull.T @ patches.flatten(1)).view(weight.shape)
        by_patches = (pull @ weight.flatten(1)).view(patches.shape) * inside
        cells = ((picture[:, None] * height + rows) * width + columns).flatten()
        by_x = x.new_zeros(x.shape)
        by_x.view(-1, channels).index_add_(0, cells, by_patches.flatten(0, 1))
        return by_x.permute(0, 3, 1, 2), by_weight.permute(0, 3, 1, 2), pull.sum(dim=0)
