"""Fusion weights, fitted on held-out predictions. Used by every task."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

METHODS = ("simplex", "least_squares", "equal")


class Stacker:
    """Fits w so that ``sum_i w_i * prediction_i`` is near the target in squared error.

    It keeps only the normal equations, so its memory does not grow with the data.
    """

    def __init__(self, num_branches: int) -> None:
        # Second moments of the branches and, in the last row and column, the target.
        self.moments = torch.zeros(num_branches + 1, num_branches + 1, dtype=torch.float64)

    @classmethod
    def from_moments(cls, moments: Tensor) -> Stacker:
        stacker = cls(len(moments) - 1)
        stacker.moments = moments
        return stacker

    def add(self, predictions: Tensor, targets: Tensor, weights: Tensor | None = None) -> None:
        """`predictions` is (branches, n, C), `targets` (n, C) and `weights` (n,)."""
        # Float64, since near copies differ only in the last digits of their moments.
        rows = torch.cat([predictions.double(), targets.double()[None]])
        if weights is not None:
            rows = rows * weights.double().sqrt()[:, None]
        rows = rows.flatten(1)
        self.moments += (rows @ rows.T).cpu()

    def error(self, weights: Tensor) -> float:
        """The sum of the squared errors with these weights."""
        residual = torch.cat([weights.double(), -torch.ones(1, dtype=torch.float64)])
        return (residual @ self.moments @ residual).item()

    def solve(
        self, method: str = "simplex", shrinkage: float = 0.01, used: Sequence[int] | None = None
    ) -> Tensor:
        """One weight for each branch. Those not in `used` get zero.

        ``least_squares`` is the published form, and gives huge weights of both signs to near
        copies. ``simplex`` keeps the weights non-negative with sum 1, and adds
        ``shrinkage * mean error * |w - equal|^2``: where the branches' errors differ little, the
        weights differ little.
        """
        if method not in METHODS:
            raise ValueError(f"method is {method!r}, but must be one of {METHODS}")
        count = len(self.moments) - 1
        index = list(range(count) if used is None else used)
        gram = self.moments[index][:, index].numpy()
        cross = self.moments[index, -1].numpy()
        # With sum(w) = 1 the squared error is w' E w, for E the Gram matrix of the residuals.
        errors = gram - cross[:, None] - cross[None] + self.moments[-1, -1].item()
        scale = np.trace(errors) / len(index)
        if method == "least_squares":
            found = np.linalg.lstsq(gram, cross, rcond=None)[0]
        elif method == "equal" or scale <= 0:
            found = np.full(len(index), 1 / len(index))
        else:
            # On the simplex, |w - equal|^2 and |w|^2 differ by a constant.
            found = _simplex_minimum(errors / scale + shrinkage * np.eye(len(index)))
        weights = torch.zeros(count)
        weights[index] = torch.from_numpy(found).float()
        return weights


def _simplex_minimum(matrix: np.ndarray) -> np.ndarray:
    """Minimise w' M w over the simplex.

    The minimum of v' M v + (sum(v) - 1)^2 over v >= 0 is a multiple of the answer, and that is
    non-negative least squares.
    """
    values, vectors = np.linalg.eigh(matrix)
    root = np.sqrt(values.clip(min=0))[:, None] * vectors.T
    target = np.append(np.zeros(len(matrix)), 1)
    multiple = nnls(np.vstack([root, np.ones(len(matrix))]), target)[0]
    return multiple / multiple.sum()
