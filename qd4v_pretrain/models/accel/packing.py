"""Runs a frozen network's convolutions on the CPU's own kernels, with nothing between them.

Weights are kept in the layout that oneDNN reads, where torch reorders them on every call. A
residual block's ReLUs and its sum happen as the convolutions write, not in passes of their own.
The operators are those that ``torch.compile`` uses for a frozen model. They are not public, so
wherever they are missing or fail, the network stays as it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from qd4v_pretrain.models.accel.tiled_conv import TiledConv, can_tile, tiling_pays
from qd4v_pretrain.models.families import plain_residual


class _PackedConv(nn.Module):
    def __init__(self, conv: nn.Conv2d, tile: bool = False) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight.detach(), conv.bias
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.dilation, self.may_tile = conv.dilation[0], tile and can_tile(conv)
        self.tiled: TiledConv | None = None
        self.last_shape: torch.Size | None = None

    def forward(self, x: Tensor, then: str = "none", plus: Tensor | None = None) -> Tensor:
        """``then(conv(x) + plus)``, where `then` is none or relu. `plus` may be overwritten."""
        x = x.contiguous(memory_format=torch.channels_last)
        if self.may_tile and tiling_pays(x, self.dilation):
            self.tiled = self.tiled or TiledConv(self._plain(), self.bias, self.dilation)
            x = self.tiled(x)
        else:
            convolve = torch.ops.mkldnn._convolution_pointwise
            layer = (self._weight_for(x.shape), self.bias, *self.geometry)
            if plus is None:
                return convolve(x, *layer, then, [], "")
            if plus.shape[2:] != (1, 1):  # such a map is in both layouts, which the sum refuses
                plus = plus.contiguous(memory_format=torch.channels_last)
                into = torch.ops.mkldnn._convolution_pointwise_.binary
                return into(plus, x, *layer, "add", None, then, [], "")
            x = convolve(x, *layer, "none", [], "")
        x = x if plus is None else x.add_(plus)
        return x.relu_() if then == "relu" else x

    def _weight_for(self, shape: torch.Size) -> Tensor:
        """Packed only while one shape repeats. Another may need another layout, and oneDNN takes
        ten times as long as the convolution to go from one straight to the other.
        """
        if shape != self.last_shape:
            self.weight, self.last_shape = self._plain(), shape
        elif not self.weight.is_mkldnn:
            reorder = torch.ops.mkldnn._reorder_convolution_weight
            self.weight = reorder(self.weight, *self.geometry, list(shape))
        return self.weight

    def _plain(self) -> Tensor:
        return self.weight.to_dense().contiguous(memory_format=torch.channels_last)


class _PackedBlock(nn.Module):
    owns_input = False  # it follows a block in a stage, so nothing else reads what it is given

    def __init__(self, convolutions: Sequence[nn.Module], shortcut: nn.Module | None) -> None:
        super().__init__()
        self.convolutions, self.shortcut = nn.ModuleList(convolutions), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        *first, last = self.convolutions
        shortcut = self.shortcut(x)
        if shortcut is x and not self.owns_input:
            shortcut = x.clone()
        for conv in first:
            x = conv(x, "relu")
        return last(x, "relu", shortcut)


class _MaxPool(nn.Module):
    """3x3 with stride 2. torch's own also finds where each maximum is, which takes far longer."""

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(2):  # down the columns, and then along the rows
            even, odd = x[:, :, ::2], x[:, :, 1::2]
            x = even.clone()
            after, before = x[:, :, : odd.shape[2]], x[:, :, 1:]
            torch.maximum(after, odd, out=after)
            torch.maximum(before, odd[:, :, : before.shape[2]], out=before)
            x = x.mT
        return x


def pack_convolutions(module: nn.Module, tile: bool = True) -> nn.Module:
    """Changes a folded copy in place. It can then only be called: not moved, copied or saved.

    With `tile`, wide 3x3 convolutions trade memory for speed, as `tiled_conv` says.
    """
    weight = next(module.parameters(), None)
    if weight is None or weight.device.type != "cpu" or not _available(weight.dtype):
        return module
    for parent in reversed(list(module.modules())):  # a block's layers come before the block
        for name, child in list(parent.named_children()):
            setattr(parent, name, _packed(child, tile))
        if type(parent) is nn.Sequential:
            for before, block in pairwise(parent):
                if isinstance(before, _PackedBlock) and isinstance(block, _PackedBlock):
                    block.owns_input = True
    return module


def _packed(layer: Any, tile: bool) -> nn.Module:
    if type(layer) is nn.Conv2d and layer.padding_mode == "zeros":
        return _PackedConv(layer, tile)
    if type(layer) is nn.MaxPool2d:
        geometry = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode)
        return _MaxPool() if geometry == (3, 2, 1, 1, False) else layer
    parts = plain_residual(layer)
    if parts is not None and all(isinstance(conv, _PackedConv) for conv in parts[0]):
        return _PackedBlock(*parts)
    return layer


@cache
@torch.no_grad()
def _available(dtype: torch.dtype) -> bool:
    with torch.random.fork_rng(devices=[]):
        conv = nn.Conv2d(2, 2, 3, dtype=dtype).requires_grad_(False)
    try:
        packed = _PackedConv(conv)
        for side in (4, 4, 5):  # plain, packed, and unpacked
            ones = torch.ones(1, 2, side, side, dtype=dtype)
            packed(ones, "relu", ones[..., 2:, 2:])
    except (AttributeError, RuntimeError):
        return False
    return True
