"""Muon (Jordan et al., 2024), with which small heads learn in far fewer steps than with AdamW.

torch's own takes no convolution's weights, and computes in bfloat16, which most CPUs lack.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_STEPS = 5
# The steps in bfloat16, whose Gram matrix must be made anew or it diverges. A fifth step would
# need a third round, and teaches a detector no more.
_ROUNDS = (2, 2)
_LEAST_SIDE = 32  # a thinner matrix is taken for an output layer
_ADAMS_SIZE = 0.2  # the root mean square of AdamW's usual step (Liu et al., 2025)


def orthogonalised(matrix: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """With all but its tiniest singular values near 1. The iteration runs on the Gram matrix of the
    shorter side, so a wide matrix is multiplied only twice in each round.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T, dtype).T
    if dtype == torch.float32:
        return _iterated(matrix, _STEPS, normalise=True)
    rounded = (matrix / matrix.norm().clamp(min=1e-10)).to(dtype)
    for steps in _ROUNDS:
        rounded = _iterated(rounded, steps, normalise=False)
    return rounded.float()


def _iterated(matrix: Tensor, steps: int, normalise: bool) -> Tensor:
    a, b, c = _NEWTON_SCHULZ
    gram = matrix @ matrix.T
    squares = gram.diagonal().sum().clamp(min=1e-20) if normalise else gram.new_ones(())
    gram, product = gram / squares, squares.rsqrt()
    for left in reversed(range(steps)):
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal().add_(a)
        product = factor @ product if product.ndim else factor * product
        gram = factor @ gram @ factor if left else gram
    return product @ matrix


class Muon(torch.optim.Optimizer):
    """Hidden layers step along their orthogonalised momentum, and the other weights as in AdamW.
    Both kinds of step have about the same size, so they share a learning rate and a decay.

    The gradient is first clipped to a norm of 1, so that no batch dominates the momentum. The
    momentum is orthogonalised in `dtype`.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float,
        weight_decay: float,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.dtype = dtype
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "betas": (0.9, 0.99)})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        weights = [x for group in self.param_groups for x in group["params"]]
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        for group in self.param_groups:
            for weight in (x for x in group["params"] if x.grad is not None):
                hidden = weight.ndim > 1 and min(len(weight), weight[0].numel()) >= _LEAST_SIDE
                if hidden:
                    direction = _muon(weight.grad, self.state[weight], group, self.dtype)
                else:
                    direction = _adam(weight.grad, self.state[weight], group)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(direction, alpha=group["lr"])


def _muon(
    gradient: Tensor, state: dict[str, Any], group: dict[str, Any], dtype: torch.dtype
) -> Tensor:
    if not state:
        state["momentum"] = torch.zeros_like(gradient)
    decay = group["betas"][0]
    ahead = gradient.lerp(state["momentum"].lerp_(gradient, 1 - decay), decay)  # Nesterov's
    matrix = ahead.reshape(len(ahead), -1)
    size = _ADAMS_SIZE * max(matrix.shape) ** 0.5
    return orthogonalised(matrix, dtype).mul_(size).reshape(ahead.shape)


def _adam(gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    if not state:
        state.update(step=0, mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
    first, second = group["betas"]
    state["step"] += 1
    mean = state["mean"].lerp_(gradient, 1 - first) / (1 - first ** state["step"])
    square = state["square"].lerp_(gradient**2, 1 - second) / (1 - second ** state["step"])
    return mean / (square.sqrt() + 1e-8)
