"""A frozen ViT's attention in bfloat16, on a CPU where oneDNN is faster than MKL.

There torch's fused attention is no faster than in float32, and takes most of a pass. Its plain
products in bfloat16 are oneDNN's, so the scores are made by those, a band of queries at a time.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from qd4v_core.devices import onednn_is_faster

_FEWEST_TOKENS = 400  # with fewer, attention is a small part of a pass
_SCORES_AT_ONCE = 700_000  # so that a band stays in the cache


def bands_pay(tokens: Tensor) -> bool:
    """For these sequences, (B, tokens, C). Bands would keep every score for a gradient."""
    frozen = not (torch.is_grad_enabled() or torch.jit.is_tracing())
    if not (frozen and tokens.is_cpu and tokens.dtype == torch.bfloat16):
        return False
    return tokens.shape[1] >= _FEWEST_TOKENS and onednn_is_faster()


def fastest_attention(tokens: Tensor) -> AbstractContextManager[Any]:
    """Inside, and in this thread alone, timm's blocks attend by bands if that pays."""
    return _Banded() if bands_pay(tokens) else nullcontext()


def attend_by_bands(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Each is (B, heads, tokens, C).

    The keys' mean adds one number to a whole row of scores, which the softmax ignores. Without it
    the scores are small, so rounding them to bfloat16 adds hardly any error.
    """
    batch, heads, count, channels = queries.shape
    queries = (queries * channels**-0.5).contiguous()
    keys = (keys - keys.mean(dim=2, keepdim=True)).contiguous()
    values = values.contiguous()
    found = torch.empty_like(queries)
    bands = math.ceil(count * count / _SCORES_AT_ONCE)
    for own in product(range(batch), range(heads)):
        for band, out in zip(queries[own].chunk(bands), found[own].chunk(bands), strict=True):
            torch.mm((band @ keys[own].T).softmax(dim=1), values[own], out=out)
    return found


class _Banded(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        given = kwargs or {}
        attends = func is F.scaled_dot_product_attention and len(args) == 3
        # A mask, dropout or another scale is left to torch.
        if attends and not any(isinstance(x, Tensor) or x for x in given.values()):
            return attend_by_bands(*args)
        return func(*args, **given)
