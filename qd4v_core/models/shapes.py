"""Runs a network on shapes alone."""

import copy
from typing import Any

from torch import Tensor, nn


def on_shapes(module: nn.Module, inputs: Any) -> Any:
    """On the meta device, which takes no time, and where torch counts attention too.

    It runs a copy, since some of timm's layers keep what they compute, and threads share modules.
    """
    shapes: dict[int, Tensor] = {id(x): x.to("meta") for x in module.buffers()}
    for weight in module.parameters():
        shapes[id(weight)] = nn.Parameter(weight.detach().to("meta"), weight.requires_grad)
    return copy.deepcopy(module, shapes)(inputs)
