"""The coordinates in which members are trained: relative to each tensor's size, and whitened.

A layer's inputs are mostly positive and strongly correlated, so a few directions carry most of
their energy. Adam's steps, alike in size for every weight, move the output far along those and
wreck the member's quality. Whitening the update by the inputs' second moments evens that out.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

# Added to the eigenvalues, as a fraction of their mean, so that silent directions stay bounded.
_DAMPING = 0.3


def size_of(tensor: Tensor) -> float:
    """Root mean square. Pre-trained weights differ tenfold in it between models."""
    return max(tensor.detach().square().mean().sqrt().item(), 1e-3)


@torch.no_grad()
def input_whiteners(module: nn.Module, run: Callable[[], object]) -> dict[str, Tensor]:
    """By the name of each weight that mixes all its input channels, the inverse root of the
    second moments of what it reads during `run`.
    """
    moments: dict[str, Tensor] = {}

    def record(name: str, layer: nn.Module, inputs: tuple[Tensor]) -> None:
        x = inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs[0]
        rows = x.flatten(0, -2).float()
        moments[name] = rows.T @ rows + moments.get(name, 0)

    hooks = [
        layer.register_forward_pre_hook(partial(record, f"{name}.weight"))
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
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
    """``start + size * step @ whitener`` over the input channels, where `step` is what trains.

    With a `rank`, the step is ``mix @ step``, and the whitener works on that few rows alone.
    """

    def __init__(
        self, start: Tensor, whitener: Tensor | None, rank: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.start, self.size, self.whitener = start.detach().clone(), size_of(start), whitener
        self.mix = None
        if start.ndim > 1 and 0 < rank < len(start) / 2:
            mix = torch.randn(len(start), rank, generator=generator) / rank**0.5
            self.mix = nn.Parameter(mix.to(start))
        shape = start.movedim(1, -1).shape if start.ndim > 1 else start.shape
        self.step = nn.Parameter(start.new_zeros(shape if self.mix is None else (rank, *shape[1:])))

    def forward(self) -> Tensor:
        step = self.step if self.whitener is None else self.step @ self.whitener
        if self.mix is not None:
            step = (self.mix @ step.flatten(1)).unflatten(1, step.shape[1:])
        return torch.add(
            self.start, step.movedim(-1, 1) if step.ndim > 1 else step, alpha=self.size
        )


class Updates(nn.Module):
    """Its parameters, which the optimiser moves, stand for the members' trainable weights."""

    def __init__(
        self,
        members: nn.ModuleList,
        whiteners: Mapping[str, Tensor],
        rank: int,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        named = [
            (n, p) for member in members for n, p in member.named_parameters() if p.requires_grad
        ]
        self.weights = [weight for _, weight in named]
        self.updates = nn.ModuleList(
            _Update(p, whiteners.get(n), rank, generator) for n, p in named
        )
        self.write()

    def write(self) -> None:
        """Set the members' weights from the steps."""
        self.values = [update() for update in self.updates]
        for weight, value in zip(self.weights, self.values, strict=True):
            weight.data = value.detach()

    def take_gradients(self) -> None:
        """Pass the weights' gradients on to the steps."""
        pairs = zip(self.values, self.weights, strict=True)
        reached = [(value, weight.grad) for value, weight in pairs if weight.grad is not None]
        torch.autograd.backward([value for value, _ in reached], [grad for _, grad in reached])
        for weight in self.weights:
            weight.grad = None
