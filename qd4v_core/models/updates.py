"""The coordinates in which members are trained: relative to each tensor's size, and whitened.

A layer's inputs are mostly positive and strongly correlated, so a few directions carry most of
their energy. Adam's steps, alike in size for every weight, move the output far along those and
wreck the member's quality. Whitening the update by the inputs' second moments evens that out.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

# Added to the eigenvalues, as a fraction of their mean, so that silent directions stay bounded.
_DAMPING = 0.3
_PLAIN_LAYERS = (nn.Linear, nn.Conv2d)


def size_of(tensor: Tensor) -> float:
    """Root mean square. Pre-trained weights differ tenfold in it between models."""
    return max(tensor.detach().square().mean().sqrt().item(), 1e-3)


def takes_rank(weight: Tensor, rank: int) -> bool:
    """Vectors, and matrices with few rows, change in full."""
    return weight.ndim > 1 and 0 < rank < len(weight) / 2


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
        if takes_rank(start, rank):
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

    def watch(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        """A layer's forward hook, by which the factors get their gradients."""
        if torch.is_grad_enabled():
            hook = partial(self._add_gradients, layer, inputs[0].detach())
            output.requires_grad_().register_hook(hook)

    def _add_gradients(self, layer: Any, inputs: Tensor, grad_output: Tensor) -> None:
        """The whole weight's gradient would cost as much as the layer, so it is never formed."""
        assert self.mix is not None and self.whitener is not None
        factors = (inputs, (self.step @ self.whitener).detach(), self.mix.detach())
        x, down, up = (tensor.to(grad_output.dtype) for tensor in factors)
        if isinstance(layer, nn.Linear):
            g = grad_output.flatten(0, -2)
            hidden, by_down = x @ down.T, (g @ up).T @ x.flatten(0, -2)
        else:
            geometry, kernel = (layer.stride, layer.padding, layer.dilation), down.movedim(-1, 1)
            g = grad_output.movedim(1, -1)
            hidden = F.conv2d(x, kernel, None, *geometry).movedim(1, -1)
            by_down = conv2d_weight(x, kernel.shape, (g @ up).movedim(-1, 1), *geometry)
            by_down = by_down.movedim(1, -1)
        by_up = g.flatten(0, -2).T @ hidden.flatten(0, -2)
        found = by_up.float(), by_down.float() @ self.whitener.T
        for factor, gradient in zip((self.mix, self.step), found, strict=True):
            factor.grad = self.size * gradient + (0 if factor.grad is None else factor.grad)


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
        self.weights: list[Tensor] = []
        self.updates = nn.ModuleList()
        self.factored: list[tuple[Any, _Update]] = []
        for member in members:
            for name, weight in ((n, p) for n, p in member.named_parameters() if p.requires_grad):
                update = _Update(weight, whiteners.get(name), rank, generator)
                self.weights.append(weight)
                self.updates.append(update)
                # A layer with a whitener is called as a module, so its hooks run.
                layer = member.get_submodule(name.rpartition(".")[0])
                if type(layer) in _PLAIN_LAYERS and update.mix is not None and name in whiteners:
                    self.factored.append((layer, update))
        self.write()

    def write(self) -> None:
        """Set the members' weights from the steps."""
        self.values = [update() for update in self.updates]
        for weight, value in zip(self.weights, self.values, strict=True):
            weight.data = value.detach()

    @torch.no_grad()
    def restart_from_weights(self) -> None:
        """Find where the steps started from the weights that they have led to. This is for states
        of format 1, whose low-rank changes started from a nudged weight.
        """
        for weight, update in zip(self.weights, self.updates, strict=True):
            update.start = weight - (update() - update.start)

    @contextmanager
    def taking_gradients(self, hooks: bool = True) -> Iterator[None]:
        """Around the members' forward and backward passes. Afterwards the steps have gradients."""
        with ExitStack() as stack:
            for layer, update in self.factored if hooks else ():
                stack.enter_context(layer.register_forward_hook(update.watch))
                layer.weight.requires_grad_(False)
                stack.callback(layer.weight.requires_grad_, True)
            yield
        self.take_gradients()

    def take_gradients(self) -> None:
        """Pass the weights' gradients on to the steps."""
        pairs = zip(self.values, self.weights, strict=True)
        reached = [(value, weight.grad) for value, weight in pairs if weight.grad is not None]
        torch.autograd.backward([value for value, _ in reached], [grad for _, grad in reached])
        for weight in self.weights:
            weight.grad = None
