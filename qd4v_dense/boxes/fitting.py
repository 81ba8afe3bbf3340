"""Fits a `BoxFusion` on held-out images: each detector's calibration, then the weights."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit

from qd4v_dense.boxes.fusion import BoxFusion, fuse_boxes, logits_of
from qd4v_dense.boxes.matching import match
from qd4v_dense.boxes.precision import Ranking
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_pretrain.core.progress import progress
from qd4v_pretrain.core.stacking import Stacker

METHODS = ("simplex", "equal")
_MOST_BOXES = 2000  # of a detector in an image: a tiled one may have too many to fuse at once
_MOST_IMAGES = 200  # on which subsets are compared


@dataclass(frozen=True)
class HeldOut:
    """`found` has, for each image, every detector's detections."""

    found: Sequence[Sequence[Detections]]
    truths: Sequence[GroundTruth]
    num_classes: int
    rule: str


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
    data = replace(data, found=[list(map(_best_boxes, own)) for own in data.found])
    for index, found in enumerate(zip(*data.found, strict=True)):
        ranking = Ranking(found, data.truths, data.num_classes, data.rule)
        fitted = fit_calibration(ranking) if calibrate else (1.0, 0.0)
        fusion.calibration[index] = torch.tensor(fitted)

    stacker = Stacker(len(fusion.weights))
    equal = stacker.solve("equal", used=used)
    for outputs, truth in zip(progress(data.found, "Fitting the fusion"), data.truths, strict=True):
        clusters, contributions = fuse_boxes(fusion.calibrated(outputs), equal, fusion.overlap)
        tp, fp = (torch.from_numpy(x[:, :1]) for x in match(clusters, truth, data.rule))
        stacker.add(contributions[..., None], tp, (tp | fp)[:, 0])
    fusion.weights.copy_(stacker.solve(method, shrinkage, used))

    fused = Ranking(list(map(fusion, data.found)), data.truths, data.num_classes, data.rule)
    return {
        "method": method,
        "calibration": fusion.calibration.tolist(),
        "threshold": fused.best_threshold(),
        "subsets": _subsets(fusion, data, list(used), partial(stacker.solve, method, shrinkage)),
    }


def _best_boxes(found: Detections) -> Detections:
    boxes = Detections(*found[:3])
    return boxes if len(found.scores) <= _MOST_BOXES else boxes.ranked().select(slice(_MOST_BOXES))


def _subsets(
    whole: BoxFusion, data: HeldOut, used: list[int], solve: Callable[[list[int]], torch.Tensor]
) -> list[dict[str, Any]]:
    """From all that are used down to one, each without the detector that is missed least."""
    fusion, step = copy.deepcopy(whole), -(-len(data.found) // _MOST_IMAGES)

    def score(subset: list[int]) -> dict[str, Any]:
        fusion.weights.copy_(solve(subset))
        fused = list(map(fusion, data.found[::step]))
        ranking = Ranking(fused, data.truths[::step], data.num_classes, data.rule)
        return {
            "outputs": subset,
            "weights": fusion.weights[subset].tolist(),
            "AP": float(np.nan_to_num(ranking.means()[0])),
            "threshold": ranking.best_threshold(),
        }

    rows = [score(used)] if len(used) > 1 else []
    while rows and len(kept := rows[0]["outputs"]) > 1:
        fewer = [score([i for i in kept if i != dropped]) for dropped in kept]
        rows.insert(0, max(fewer, key=lambda row: row["AP"]))
    return rows


def fit_calibration(ranking: Ranking) -> tuple[float, float]:
    """Platt's scaling, to the chance of being right at IoU 0.5.

    The slope stays positive, so no ranking changes. A weak pull towards no change keeps both
    finite where the detections are few, or all right.
    """
    counted = (ranking.tp | ranking.fp)[:, 0]
    x, y = logits_of(torch.from_numpy(ranking.scores[counted])).numpy(), ranking.tp[counted, 0]
    unchanged = np.array([1.0, 0.0])

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        logits, away = point[0] * x + point[1], point - unchanged
        errors = expit(logits) - y
        value = (np.logaddexp(0, logits) - y * logits).sum() + away @ away / 2
        return value, np.array([errors @ x, errors.sum()]) + away

    slope, shift = minimize(loss, unchanged, jac=True, bounds=[(0.05, None), (None, None)]).x
    return float(slope), float(shift)
