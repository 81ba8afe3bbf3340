"""What all training loops share: the learning rate's schedule, and an optimiser's state."""

import math

import torch
from torch import Tensor


def lr_factor(step: int, steps: int, warmup: float) -> float:
    """Linear warm-up from a hundredth of the learning rate, then cosine decay to zero."""
    rising = int(warmup * steps)
    if step < rising:
        return 0.01 + 0.99 * step / rising
    return (1 + math.cos(math.pi * (step - rising) / max(1, steps - rising))) / 2


def optimiser_tensors(optimiser: torch.optim.Optimizer) -> dict[str, Tensor]:
    return {
        f"optimiser.{index}.{name}": tensor
        for index, own in optimiser.state_dict()["state"].items()
        for name, tensor in own.items()
        if tensor is not None
    }


def load_optimiser(optimiser: torch.optim.Optimizer, tensors: dict[str, Tensor]) -> None:
    """Takes what `optimiser_tensors` gave out of `tensors`."""
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    state: dict[int, dict[str, Tensor]] = {}
    for key in [key for key in tensors if key.startswith("optimiser.")]:
        _, index, name = key.split(".")
        parameter = parameters[int(index)]
        tensor = tensors.pop(key)
        if tensor.shape == parameter.shape:  # the fused optimisers assume the parameter's layout
            tensor = torch.empty_like(parameter).copy_(tensor)
        state.setdefault(int(index), {})[name] = tensor
    optimiser.load_state_dict({**optimiser.state_dict(), "state": state})
