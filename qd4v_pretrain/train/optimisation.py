"""The optimiser, and moving averages of weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qd4v_pretrain.train.recipe import Recipe


def make_optimiser(parameters: Sequence[Tensor], recipe: Recipe) -> torch.optim.Optimizer:
    shared: dict[str, Any] = {"lr": recipe.lr, "weight_decay": recipe.weight_decay}
    if torch.__version__ >= "2.4":  # one pass over memory; earlier, only Adam on a GPU had it
        shared["fused"] = True
    if recipe.optimiser == "sgd":
        optimiser = torch.optim.SGD(parameters, momentum=recipe.momentum, **shared)
        # Left to itself, a fused first step allocates the momentum and then, if float16 has
        # overflowed, skips filling it. From zeros, the first step is the usual one.
        for parameter in parameters if recipe.momentum else ():
            optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimiser
    return torch.optim.AdamW(parameters, betas=(recipe.momentum, recipe.beta2), **shared)


def make_scaler(dtype: torch.dtype, device: torch.device) -> Any:
    """Small gradients vanish in float16 unless the loss is scaled up."""
    enabled = dtype == torch.float16
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler(device.type, init_scale=2.0**10, enabled=enabled)
    return torch.cuda.amp.GradScaler(init_scale=2.0**10, enabled=enabled)  # before torch 2.3


def average_decay(fraction: float, steps: int) -> float:
    """For an average that remembers `fraction` of a run. A quarter of the paper's gives 0.99998."""
    return max(0.0, 1 - 1 / (fraction * steps))


@torch.no_grad()
def follow(follower: nn.Module, leader: nn.Module, decay: float) -> None:
    """One step of an exponential moving average, of batch-norm statistics too."""
    ours, theirs = (
        [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
        for module in (follower, leader)
    )
    torch._foreach_lerp_(ours, theirs, 1 - decay)
