"""Makes a faster copy of a frozen network, in torch."""

import copy
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

M = TypeVar("M", bound=nn.Module)


def folded_copy(
    module: M,
    dtype: torch.dtype = torch.float32,
    stand_ins: Mapping[nn.Module, nn.Module] | None = None,
) -> M:
    """A channels-last copy for inference, with batch norms folded into their convolutions.

    The submodules among `stand_ins` are replaced, and not copied. In timm's ResNets, a batch norm
    that is declared right after a convolution reads it directly. A module that cannot promise
    that sets ``folds = False``, and keeps its layers and their layout.
    """
    memo: dict[int, Any] = {id(own): other for own, other in (stand_ins or {}).items()}
    folded = copy.deepcopy(module, memo).eval().requires_grad_(False)
    if all(getattr(layer, "folds", True) for layer in folded.modules()):
        _fold_batch_norms(folded)
        folded.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    for parameter in folded.requires_grad_(False).parameters():
        # Dead channels hold weights so small that their products are denormal, and so slow.
        parameter.masked_fill_(parameter.abs() < 1e-20, 0)
    return folded.to(dtype)


def _fold_batch_norms(network: nn.Module) -> None:
    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
