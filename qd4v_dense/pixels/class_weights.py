"""Fusion weights of a class's own, where cross-validation over images says that they help."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qd4v_core.fitting.stacking import Stacker

FOLDS = 5
_FEWEST_FOLDS = 3
_STANDARD_ERRORS = 2


def class_moments(logits: Sequence[Tensor], counts: Tensor, images: Tensor) -> Tensor:
    """A `Stacker`'s moments for each fold and class: (folds, classes, heads + 1, heads + 1).

    A fold is a run of neighbouring images, since frames of one video look alike.
    """
    folds = images * FOLDS // (images.max() + 1)
    side = len(logits) + 1
    moments = counts.new_zeros(FOLDS, counts.shape[1], side, side, dtype=torch.float64)
    for fold in range(FOLDS):
        for rows in (folds == fold).nonzero()[:, 0].split(4096):
            pixels = counts[rows].double().sum(dim=1, keepdim=True)
            probabilities = [own[rows].softmax(dim=1).double() for own in logits]
            values = (
                torch.stack([*probabilities, counts[rows] / pixels.clamp(min=1e-12)])
                * pixels.sqrt()
            )
            moments[fold] += torch.einsum("inc,jnc->cij", values, values)
    return moments.cpu()


def class_weights(moments: Tensor, solve: Callable[[Stacker], Tensor]) -> dict[int, Tensor]:
    """The weights of each class that gains, fold after fold, over the weights that all share."""
    total = moments.sum(dim=0)
    shared = [solve(Stacker.from_moments((total - fold).sum(dim=0))) for fold in moments]
    found = {}
    for label in range(moments.shape[1]):
        gains = [
            _error(fold[label], weights) - _error(fold[label], _own(total - fold, label, solve))
            for fold, weights in zip(moments, shared, strict=True)
            if fold[label, -1, -1] > 0
        ]
        if len(gains) >= _FEWEST_FOLDS:
            spread, mean = torch.std_mean(torch.stack(gains))
            if mean > _STANDARD_ERRORS * spread / len(gains) ** 0.5 + 1e-6 * total[label, -1, -1]:
                found[label] = _own(total, label, solve)
    return found


def _own(moments: Tensor, label: int, solve: Callable[[Stacker], Tensor]) -> Tensor:
    """Half of the evidence is the class's own, and half that of all classes together."""
    pooled = moments.sum(dim=0)
    equal = torch.full((len(pooled) - 1,), 1 / (len(pooled) - 1))
    weight = _error(moments[label], equal) / _error(pooled, equal).clamp(min=1e-30)
    return solve(Stacker.from_moments(moments[label] + weight * pooled))


def _error(moments: Tensor, weights: Tensor) -> Tensor:
    residual = torch.cat([weights.double(), -torch.ones(1, dtype=torch.float64)])
    return residual @ moments @ residual
