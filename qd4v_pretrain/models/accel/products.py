"""Float32 matrix products by oneDNN, which on AMD's CPUs has twice the rate of torch's default.

On Intel's the default is the faster. As in `packing`, the operator is not public, so wherever it is
missing the default is used too.
"""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def product(a: Tensor, b: Tensor) -> Tensor:
    """``a @ b``, for (..., k) and a matrix (k, n) that needs no gradient."""
    plain = a.device.type == "cpu" and a.dtype == b.dtype == torch.float32 and a.numel() > 0
    return _Product.apply(a, b) if plain and not _on_intel() and _available() else a @ b


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.b = b
        return _multiply(a, b)

    @staticmethod
    def backward(ctx: Any, pull: Tensor) -> tuple[Tensor, None]:
        return _multiply(pull, ctx.b.T), None


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    b = b if b.is_contiguous() or b.T.is_contiguous() else b.contiguous()
    rows = a.reshape(-1, len(b)).contiguous()
    result = torch.ops.mkldnn._linear_pointwise(rows, b.T, None, "none", [], "")
    return result.view(*a.shape[:-1], -1)


@cache
def _on_intel() -> bool:
    info = Path("/proc/cpuinfo")
    return info.is_file() and "GenuineIntel" in info.read_text()


@cache
def _available() -> bool:
    a, b = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(3, 4)
    try:
        return all(_multiply(a, x).tolist() == (a @ b).tolist() for x in (b, b.T.contiguous().T))
    except (AttributeError, RuntimeError):
        return False
