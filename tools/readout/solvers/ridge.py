"""Ridge regression along a path of penalties, from one decomposition. NaN targets are missing.

The objective is scikit-learn's with ``alpha = penalty``. Targets that are missing in the same rows
share a second, small decomposition.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qd4v_tools.readout.basis import Basis, Choice, Head
from qd4v_tools.readout.solvers.scores import r2_each

PUBLISHED = np.logspace(5, -2, 100).tolist()
_RELATIVE = np.logspace(3, -5, 41).tolist()


class Ridge:
    def __init__(self, features: Tensor, targets: Tensor) -> None:
        self.basis = Basis(features)
        self.count = targets.shape[1]
        self.groups: list[tuple[Tensor, Basis | None, Tensor, Tensor]] = []
        patterns, pattern_of = targets.isfinite().T.unique(dim=0, return_inverse=True)
        for index, rows in enumerate(patterns):
            if not rows.any():
                continue
            columns = pattern_of == index
            inner = None if rows.all() else Basis(self.basis.coordinates[rows])
            known = targets[rows][:, columns].double()
            mean = known.mean(dim=0)
            products = (known - mean).T @ (inner or self.basis).coordinates
            self.groups.append((columns, inner, mean, products))

    def path(self, features: Tensor, penalties: Sequence[float]) -> Tensor:
        """The predictions (penalties, n, targets)."""
        inputs = self.basis.project(features)
        found = inputs.new_zeros(len(penalties), len(inputs), self.count)
        added = inputs.new_tensor(penalties)[:, None, None]
        for columns, inner, mean, products in self.groups:
            weights = products / ((inner or self.basis).spectrum + added)
            own = inputs if inner is None else inner.project(inputs)
            found[..., columns] = torch.einsum("nr,ptr->pnt", own, weights) + mean
        return found

    def head(self, penalty: float) -> Head:
        spectrum = self.basis.spectrum
        weight, bias = spectrum.new_zeros(self.count, len(spectrum)), spectrum.new_zeros(self.count)
        for columns, inner, mean, products in self.groups:
            own = Head(products / ((inner or self.basis).spectrum + penalty), mean)
            weight[columns], bias[columns] = own if inner is None else inner.lift(own)
        return self.basis.lift(Head(weight, bias))


def sweep_ridge(
    train: tuple[Tensor, Tensor],
    held_out: tuple[Tensor, Tensor],
    penalties: Sequence[float] | None = None,
) -> Choice:
    """By the held-out R², as a mean over targets. With no `penalties` they follow the scale."""
    ridge = Ridge(*train)
    path = penalties or [ridge.basis.scale * x for x in _RELATIVE]
    predictions = ridge.path(held_out[0], path)
    scores = r2_each(predictions, held_out[1]).nanmean(dim=-1)
    if scores.isnan().all():  # no held-out target varies
        scores = -(predictions - held_out[1]).square().nansum(dim=(1, 2))
    best = int(scores.argmax())
    return Choice(
        path[best], scores[best].item(), predictions[best], ridge.head(path[best]), ridge.basis
    )


def fit_ridge(features: Tensor, targets: Tensor, penalty: float | None) -> Head:
    ridge = Ridge(features, targets)
    return ridge.head(penalty or 0.1 * ridge.basis.scale)
