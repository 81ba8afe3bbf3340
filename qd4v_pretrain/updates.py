"""The coordinates in which members are trained: relative to each tensor's size, and whitened.

A convolution's inputs are mostly positive and strongly correlated, so a few directions carry most
of their energy. Adam's steps, alike in size for every weight, move the output far along those and
wreck the member's quality. Whitening the update by the inputs' second moments evens that out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

# Added to the eigenvalues, as a share of their mean, so that silent directions stay bounded.
_DAMPING = 0.3


def size_of(tensor: Tensor) -> float:
    """Root mean square. Pre-trained weights differ tenfold in it between models."""
    return max(tensor.detach().square().mean().sqrt().item(), 1e-3)


@torch.no_grad()
def input_whiteners(module: nn.Module, run: Callable[[], object]) -> dict[str, Tensor]:
    """For each ungrouped convolution, by name, the inverse root of what it reads during `run`."""
    moments: dict[str, Tensor] = {}

    def record(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        rows = inputs[0].movedim(1, -1).flatten(0, -2)
        moments[name] = rows.T @ rows + moments.get(name, 0)

    hooks = [
        layer.register_forward_pre_hook(partial(record, name))
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Conv2d) and layer.groups == 1
    ]
    run()
    for hook in hooks:
        hook.remove()
    whiteners = {}
    for name, moment in moments.items():
        values, vectors = torch.linalg.eigh(moment.double())
        relative = values / values.mean().clamp(min=1e-30)
        whiteners[name] = ((vectors * (relative + _DAMPING).rsqrt()) @ vectors.T).float()
    return whiteners


class _Update(nn.Module):
    """``start + size * step @ whitener``, over the input channels. `step` is what trains."""

    def __init__(self, start: Tensor, whitener: Tensor | None) -> None:
        super().__init__()
        self.start, self.size = start.detach().clone(), size_of(start)
        self.whitener = None if whitener is None else self.size * whitener

    def forward(self, step: Tensor) -> Tensor:
        if self.whitener is None:
            return self.start + self.size * step
        return self.start + (step.movedim(1, -1) @ self.whitener).movedim(-1, 1)

    def right_inverse(self, _: Tensor) -> Tensor:
        return torch.zeros_like(self.start)


@contextmanager
def relative_updates(module: nn.Module, whiteners: dict[str, Tensor]) -> Iterator[None]:
    """Inside, `module`'s parameters are steps from its weights. Afterwards, weights again."""
    places = []
    for path, layer in list(module.named_modules()):
        for name, parameter in list(layer.named_parameters(recurse=False)):
            whitener = whiteners.get(path) if name == "weight" else None
            parametrize.register_parametrization(layer, name, _Update(parameter, whitener))
            places.append((layer, name))
    try:
        yield
    finally:
        for layer, name in places:
            parametrize.remove_parametrizations(layer, name)
