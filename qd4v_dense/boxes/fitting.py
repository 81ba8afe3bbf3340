"""Fits a `BoxFusion` on held-out images: each detector's calibration, the weights of boxes, masks
and keypoints, and last the calibration of the fused scores.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor

from qd4v_core.progress import progress
from qd4v_dense.boxes.fusion import SHAPES, BoxFusion, fuse_boxes, logits_of
from qd4v_dense.boxes.precision import Ranking
from qd4v_dense.boxes.shape_votes import Vote, score_of
from qd4v_dense.boxes.weighting import Score, equal_weights, search_weights
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth

METHODS = ("simplex", "equal")
MOST_IMAGES = 200  # on which weights and subsets are compared
_MOST_BOXES = 2000  # of a detector in an image: a tiled one may have too many to fuse at once
_UNCHANGED = (1.0, 0.0)  # a calibration's slope and shift


@dataclass(frozen=True)
class HeldOut:
    """`found` has, for each image, every detector's detections. `sigmas` are the keypoints'."""

    found: Sequence[Sequence[Detections]]
    truths: Sequence[GroundTruth]
    num_classes: int
    rule: str
    votes: Sequence[Vote] = ()
    sigmas: Sequence[float] = ()

    def ranking(self, found: Sequence[Detections]) -> Ranking:
        return Ranking(found, self.truths, self.num_classes, self.rule)


def fit_fusion(
    fusion: BoxFusion,
    data: HeldOut,
    *,
    used: Sequence[int],
    method: str = "simplex",
    shrinkage: float = 0.1,
    calibrate: bool = True,
) -> dict[str, Any]:
    """In place, on the CPU. Detectors that are not `used` get no weight.

    The result's ``subsets`` has, for each number of detectors, those to keep when pruning.
    """
    fusion.reset()
    count = len(fusion.weights)
    data = replace(data, found=[list(map(_best_boxes, own)) for own in data.found])
    if calibrate:
        for index, found in enumerate(zip(*data.found, strict=True)):
            fusion.calibration[index] = torch.tensor(fit_calibration(data.ranking(found)))

    step = -(-len(data.found) // MOST_IMAGES)
    sample = replace(data, found=data.found[::step], truths=data.truths[::step])
    scores = {"box": _box_score(fusion, sample, used)}
    for kind in SHAPES:
        if votes := [vote for vote in data.votes if vote.kind == kind]:
            scores[kind] = score_of(votes, data.sigmas)

    def weigh(subset: Sequence[int]) -> dict[str, Tensor]:
        if method == "equal":
            return dict.fromkeys(scores, equal_weights(count, subset))
        return {kind: search_weights(x, count, subset, shrinkage) for kind, x in scores.items()}

    each = [(list(used), weigh(used))]
    for _ in progress(range(len(used) - 1), "Fitting smaller fusions"):
        subset = _without_one(*each[0], scores)
        each.insert(0, (subset, weigh(subset)))
    whole = _settle(fusion, *each[-1], data, calibrate)
    smaller = [_settle(copy.deepcopy(fusion), *own, data, calibrate) for own in each[:-1]]
    return {
        "method": method,
        "calibration": fusion.calibration.tolist(),
        "class_calibration": whole["class_calibration"],
        "threshold": whole["threshold"],
        "subsets": [*smaller, whole] if smaller else [],
    }


def _best_boxes(found: Detections) -> Detections:
    boxes = Detections(*found[:3])
    return boxes if len(found.scores) <= _MOST_BOXES else boxes.ranked().select(slice(_MOST_BOXES))


def _capped(fused: Detections, fusion: BoxFusion, outputs: Sequence[Detections]) -> Detections:
    """The cap is on each tile, so an image that was tiled may have more."""
    most = max(fusion.most, *(len(own.scores) for own in outputs))
    return fused.select(fused.scores > 0).ranked().select(slice(most))


def _box_score(fusion: BoxFusion, data: HeldOut, used: Sequence[int]) -> Score:
    """AP over all IoU thresholds. Clustering is the slow part, so it is done once for all."""
    equal = equal_weights(len(fusion.weights), used)
    clusters = [
        fuse_boxes(fusion.calibrated(outputs), equal, fusion.overlap)[1]
        for outputs in progress(data.found, "Fitting the fusion")
    ]

    def score(weights: Tensor) -> float:
        pairs = zip(clusters, data.found, strict=True)
        fused = [_capped(own.fused(weights), fusion, outputs) for own, outputs in pairs]
        return float(np.nan_to_num(data.ranking(fused).means()[0]))

    return score


def _without_one(
    kept: Sequence[int], weights: Mapping[str, Tensor], scores: Mapping[str, Score]
) -> list[int]:
    """All but the detector that boxes, masks and keypoints together miss least."""

    def total(subset: Sequence[int]) -> float:
        value = 0.0
        for kind, score in scores.items():
            equal = equal_weights(len(weights[kind]), subset)
            left = weights[kind] * (equal > 0)
            value += score(left / left.sum() if left.any() else equal)
        return value

    return max(([index for index in kept if index != dropped] for dropped in kept), key=total)


def _settle(
    fusion: BoxFusion,
    subset: list[int],
    weights: Mapping[str, Tensor],
    data: HeldOut,
    calibrate: bool,
) -> dict[str, Any]:
    """Gives `fusion` these weights, calibrates its scores, and describes it."""
    fusion.weights.copy_(weights["box"])
    row: dict[str, Any] = {"branches": subset, "weights": fusion.weights[subset].tolist()}
    for kind in SHAPES:
        if kind in weights:
            fusion.get_buffer(f"{kind}_weights").copy_(weights[kind])
            row[f"{kind}_weights"] = weights[kind][subset].tolist()
    fused = [_capped(fusion.clustered(outputs), fusion, outputs) for outputs in data.found]
    if calibrate:
        each = _calibrate_classes(data.ranking(fused), len(fusion.class_calibration))
        fusion.class_calibration.copy_(torch.tensor(each))
    ranking = data.ranking([fusion.as_probabilities(own) for own in fused])
    return {
        **row,
        "class_calibration": fusion.class_calibration.tolist(),
        "AP": float(np.nan_to_num(ranking.means()[0])),
        "threshold": ranking.best_threshold(),
    }


def _calibrate_classes(ranking: Ranking, count: int) -> list[tuple[float, float]]:
    """Each class is pulled towards what fits all, which one with no held-out object keeps."""
    shared = fit_calibration(ranking)
    if count == 1:
        return [shared]
    pairs = zip(ranking.rows, ranking.wanted.any(axis=0), strict=True)
    return [fit_calibration(ranking, rows, shared) if seen else shared for rows, seen in pairs]


def fit_calibration(
    ranking: Ranking,
    rows: np.ndarray | slice = slice(None),
    prior: tuple[float, float] = _UNCHANGED,
) -> tuple[float, float]:
    """Platt's scaling of these detections' scores, to the chance of being right at IoU 0.5.

    The slope stays positive, so no ranking changes. A weak pull towards the `prior` keeps both
    finite where the detections are few, or all right.
    """
    counted = (ranking.tp | ranking.fp)[rows, 0]
    x = logits_of(torch.from_numpy(ranking.scores[rows][counted])).numpy()
    y = ranking.tp[rows, 0][counted]

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        logits = point[0] * x + point[1]
        away = point - prior
        errors = expit(logits) - y
        value = (np.logaddexp(0, logits) - y * logits).sum() + away @ away / 2
        return value, np.array([errors @ x, errors.sum()]) + away

    slope, shift = minimize(loss, prior, jac=True, bounds=[(0.05, None), (None, None)]).x
    return float(slope), float(shift)
