"""Makes a faster copy of a frozen network."""

import copy
from itertools import pairwise
from typing import TypeVar

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from qd4v_core.models.accel.tiled_conv import TiledConv, can_tile

M = TypeVar("M", bound=nn.Module)


def folded_copy(module: M, dtype: torch.dtype = torch.float32, tile: bool = True) -> M:
    """A channels-last copy for inference, with batch norms folded into their convolutions.

    In timm's ResNets, a batch norm that is declared right after a convolution reads it directly.
    With `tile`, wide 3x3 convolutions trade memory for speed, as `tiled_conv` says.
    """
    folded = copy.deepcopy(module).eval()
    for parent in list(folded.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    for parameter in folded.requires_grad_(False).parameters():
        # Dead channels hold weights so small that their products are denormal, and so slow.
        parameter.masked_fill_(parameter.abs() < 1e-20, 0)
    folded.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    for layer in filter(can_tile, folded.modules() if tile else ()):
        layer.__class__ = TiledConv
    return folded
