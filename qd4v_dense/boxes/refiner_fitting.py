"""Searches for the rule by which a refiner's outlines give the best AP on held-out images."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from qd4v_core.progress import progress
from qd4v_dense.boxes.fitting import fit_calibration
from qd4v_dense.boxes.outlines import Rule, refined
from qd4v_dense.boxes.precision import Ranking
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth

_LEAST_GAIN = 0.5  # points of AP. A smaller one may be chance, and is not worth SAM's time
# The steps are coarse, as fine ones would only fit noise. The first of equals wins.
_BOXES = {"box_level": (0, -1, -2, -3, -4.5, 1), "box_weight": (0.5, 0.25, 0.75, 1)}
_SCORES = {"trust": (0, 3, 6, 10, 15)}
_MASKS = {"mask_level": (0, -1.5, -3), "mask_weight": (0.5, 0.25, 0.75, 1)}


def fit_rule(
    found: Sequence[Detections],
    truths: Sequence[GroundTruth],
    num_classes: int,
    protocol: str,
    calibrate: bool = True,
) -> tuple[Rule, dict[str, Any]]:
    """What is `found` in each image has outlines. Beside the rule comes a record, with the AP of
    the outlined objects ``before`` and ``after`` it, and the ``threshold`` of its best F1.
    """
    asked = [own.select(own.qualities >= 0) for own in found if own.qualities is not None]
    bare = [own._replace(masks=None) for own in asked]
    qualities = torch.cat([own.qualities for own in asked if own.qualities is not None])

    def ranking(objects: Sequence[Detections], rule: Rule, kind: str = "box") -> Ranking:
        if kind == "box":
            objects = [refined(own, rule._replace(mask_weight=0)) for own in objects]
            return Ranking(objects, truths, num_classes, protocol)
        return Ranking([refined(own, rule) for own in objects], truths, num_classes, "coco", kind)

    @cache
    def score(rule: Rule, kind: str = "box") -> float:
        return float(
            np.nan_to_num(ranking(bare if kind == "box" else asked, rule, kind).means()[0])
        )

    rule = unchanged = Rule(usual=float(qualities.mean().nan_to_num()))
    tightened = _best(rule._replace(box_weight=0.5), _BOXES, score)
    if score(tightened) >= score(rule) + _LEAST_GAIN:
        rule = _best(tightened, _SCORES, score)
    kinds = ["box"]
    if found[0].masks is not None:
        kinds.append("mask")
        mixed = _best(rule._replace(mask_weight=0.5), _MASKS, lambda own: score(own, "mask"))
        if score(mixed, "mask") >= score(rule, "mask") + (0 if rule.has_weight else _LEAST_GAIN):
            rule = mixed
    record: dict[str, Any] = {
        "objects": sum(int(truth.wanted.sum()) for truth in truths),
        "before": {kind: score(unchanged, kind) for kind in kinds},
        "after": {kind: score(rule, kind) for kind in kinds},
    }
    if rule.box_weight:
        every = [own._replace(masks=None) for own in found]
        if calibrate:
            slope, shift = fit_calibration(ranking(every, rule))
            rule = rule._replace(slope=slope, shift=shift)
        record["threshold"] = ranking(every, rule).best_threshold()
    return rule, record


def _best(
    rule: Rule, choices: Mapping[str, Sequence[float]], score: Callable[[Rule], float]
) -> Rule:
    """Chooses each setting in turn, since AP has no gradient."""
    for name, values in choices.items():
        candidates = [rule._replace(**{name: float(value)}) for value in values]
        rule = max(progress(candidates, "Fitting the refiner"), key=score)
    return rule
