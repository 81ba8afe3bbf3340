"""Keeps a frozen network's convolution weights in the layout that the CPU's kernels read.

Otherwise oneDNN reorders every weight on every call, which is a sixth of the time when pictures
come one by one. The operators are those that ``torch.compile`` uses for a frozen model. They are
not public, so wherever they are missing or fail, the network stays as it is.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor, nn


class _PackedConv(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight, conv.bias
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.packed: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        if self.packed is None:  # the first size is only a hint: others give the same values
            reorder = torch.ops.mkldnn._reorder_convolution_weight
            self.packed = reorder(self.weight, *self.geometry, list(x.shape))
            del self.weight
        convolve = torch.ops.mkldnn._convolution_pointwise
        return convolve(x, self.packed, self.bias, *self.geometry, "none", [], "")


def pack_convolutions(module: nn.Module) -> nn.Module:
    """Changes a folded copy in place. It can then only be called: not moved, copied or saved."""
    for parent in list(module.modules()):
        for name, conv in list(parent.named_children()):
            if (
                type(conv) is nn.Conv2d
                and conv.padding_mode == "zeros"
                and conv.weight.device.type == "cpu"
                and _available(conv.weight.dtype)
            ):
                setattr(parent, name, _PackedConv(conv))
    return module


@cache
@torch.no_grad()
def _available(dtype: torch.dtype) -> bool:
    with torch.random.fork_rng(devices=[]):
        conv = nn.Conv2d(2, 2, 3, dtype=dtype).requires_grad_(False)
    try:
        _PackedConv(conv)(torch.ones(1, 2, 4, 4, dtype=dtype))
    except (AttributeError, RuntimeError):
        return False
    return True
