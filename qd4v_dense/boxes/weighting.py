"""Searches for the fusion weights with the best held-out score."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

Score = Callable[[Tensor], float]  # of some weights, in percent

_POINTS = 10  # that a squared distance of 1 from equal weights costs, at a shrinkage of 1
_MOVES = ((1 / 2, 0), (1 / 4, 1 / 2))  # the step towards a detector, and the factor away from it


def equal_weights(count: int, used: Sequence[int]) -> Tensor:
    weights = torch.zeros(count, dtype=torch.float64)
    weights[list(used)] = 1 / len(used)
    return weights


def search_weights(score: Score, count: int, used: Sequence[int], shrinkage: float) -> Tensor:
    """Non-negative weights with a sum of 1, and none for detectors that are not `used`.

    AP has no gradient, so this starts from the best of equal weights and each detector alone, and
    tries more and less of each in turn. The steps are coarse, as fine ones would only fit noise.
    """
    equal = equal_weights(count, used)
    alone = {index: equal_weights(count, [index]) for index in used}

    @cache
    def merit(*values: float) -> float:
        weights = torch.tensor(values, dtype=torch.float64)
        return score(weights) - _POINTS * shrinkage * float((weights - equal).square().sum())

    def best_of(candidates: Sequence[Tensor]) -> Tensor:
        possible = [weights / weights.sum() for weights in candidates if weights.any()]
        return max(possible, key=lambda weights: merit(*weights.tolist()))

    best = best_of([equal, *alone.values()])
    for step, factor in _MOVES:
        for index in used:
            less = best.clone()
            less[index] *= factor
            best = best_of([best, best.lerp(alone[index], step), less])
    return best
