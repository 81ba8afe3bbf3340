"""Multinomial logistic regression along a path of penalties, by preconditioned L-BFGS.

The objective is scikit-learn's with ``C = 1 / penalty``: the summed cross-entropy, plus
``penalty / 2 * |weight|^2``. Leading axes hold separate problems, which are solved as one.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from qd4v_core.fitting.lbfgs import minimise
from qd4v_tools.readout.basis import Basis, Choice, Head

PUBLISHED = np.logspace(5, -6, 45).tolist()
_RELATIVE = np.logspace(1, -6, 22).tolist()
_PATIENCE = 3

# From held-out logits and labels to a score, of which more is better.
Criterion = Callable[[Tensor, Tensor], float]


class Logistic:
    """A solution is (..., classes, r + 1): weights on a `Basis`'s coordinates, then the bias."""

    def __init__(self, basis: Basis, labels: Tensor, classes: int) -> None:
        self.inputs = F.pad(basis.coordinates, (0, 1), value=1).float()
        self.columns = self.inputs.mT.contiguous()
        self.squares = self.inputs.square()
        self.targets = F.one_hot(labels, classes).mT.double().contiguous()
        # With two classes scikit-learn penalises one vector, the difference of our two.
        self.penalised = F.pad(torch.ones_like(self.inputs[..., :1, 1:]), (0, 1))
        self.penalised *= 2 if classes == 2 else 1

    def origin(self) -> Tensor:
        priors = self.targets.mean(dim=-1, keepdim=True).log()
        return F.pad(priors, (self.inputs.shape[-1] - 1, 0)).float()

    def solve(self, penalty: float, start: Tensor, iterations: int, tolerance: float) -> Tensor:
        """Stops when steps gain less than `tolerance` times the objective at `start`."""
        value, gradient, p = self._objective(start, penalty)
        hessian = (p * (1 - p)).float() @ self.squares + penalty * self.penalised
        scale = (value / hessian.clamp(min=1e-12 * value)).sqrt()
        known = [(value, gradient)]

        def evaluate(step: Tensor) -> tuple[float, Tensor]:
            if known:  # the first step is zero
                loss, slope = known.pop()
            else:
                loss, slope, _ = self._objective(start + scale * step, penalty)
            return loss / value, slope * scale / value

        return start + scale * minimise(evaluate, torch.zeros_like(start), iterations, tolerance)

    def path(self, penalties: Sequence[float]) -> Iterator[Tensor]:
        """For penalties that fall by a constant factor. Each starts on the line of the last two."""
        before = last = self.origin()
        for index, penalty in enumerate(penalties):
            start = 2 * last - before if index > 1 else last
            before, last = last, self.solve(penalty, start, 60, 1e-3)
            yield last

    def _objective(self, solution: Tensor, penalty: float) -> tuple[float, Tensor, Tensor]:
        # Under a weak penalty the loss is far below float32's rounding of a probability.
        log_p = (solution @ self.columns).double().log_softmax(dim=-2)
        decay = penalty * self.penalised * solution
        value = (decay * solution).sum(dtype=torch.float64) / 2 - (self.targets * log_p).sum()
        p = log_p.clamp_(min=-60).exp_()  # the floor keeps slow denormal numbers out
        return value.item(), (p - self.targets).float() @ self.inputs + decay, p


def log_likelihood(logits: Tensor, labels: Tensor) -> float:
    return -F.cross_entropy(logits, labels).item()


def sweep_logistic(
    train: tuple[Tensor, Tensor],
    held_out: tuple[Tensor, Tensor],
    classes: int,
    penalties: Sequence[float] | None = None,
    criterion: Criterion = log_likelihood,
) -> Choice:
    """Each pair is features and labels, and `train` has every class. Ties go to the stronger.

    With no `penalties` they follow the features' scale, and stop once the score has turned.
    """
    basis = Basis(train[0])
    problem = Logistic(basis, train[1], classes)
    inputs = basis.project(held_out[0]).float()
    path = penalties or [basis.scale * x for x in _RELATIVE]
    best: tuple[float, int, Head] | None = None
    for index, solution in enumerate(problem.path(path)):
        head = _as_head(solution)
        score = criterion(head(inputs), held_out[1])
        if best is None or score > best[0]:
            best = (score, index, head)
        elif penalties is None and index >= best[1] + _PATIENCE:
            break
    assert best is not None
    score, index, head = best
    return Choice(
        path[index], score, head(inputs).double().softmax(dim=-1), basis.lift(head), basis
    )


def fit_logistic(
    basis: Basis, labels: Tensor, classes: int, penalty: float | None, start: Head | None = None
) -> Head:
    """Every class must have a sample. With no `penalty`, a moderate one for the features' scale."""
    problem = Logistic(basis, labels, classes)
    penalty = penalty or 0.01 * basis.scale
    if start is None:
        solution = problem.origin()
        for factor in (100, 10):  # so that the last preconditioner is taken near the answer
            solution = problem.solve(factor * penalty, solution, 10, 1e-2)
    else:
        weight, bias = basis.lower(start)
        solution = torch.cat([weight, bias[..., None]], dim=-1).float()
    solution = problem.solve(penalty, solution, 20, 1e-3)
    return basis.lift(_as_head(problem.solve(penalty, solution, 500, 1e-7)))


def _as_head(solution: Tensor) -> Head:
    return Head(solution[..., :-1], solution[..., -1])
