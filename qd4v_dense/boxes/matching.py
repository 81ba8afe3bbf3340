"""Which detections are right, at each of ten overlaps, by VOC's rule or by COCO's."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qd4v_dense.data.boxes.records import Detections, Truth

OVERLAPS = np.linspace(0.5, 0.95, 10)
RULES = ("voc07", "coco")
COCO_MOST = 100  # of one class in one picture, unless that picture has more boxes to find


class Outcomes(NamedTuple):
    """Both are (detections, overlaps). One that is neither is excused by the box it found."""

    right: np.ndarray
    wrong: np.ndarray


def match(found: Detections, truth: Truth, rule: str) -> Outcomes:
    corners, scores, classes = (field.numpy() for field in found)
    right = np.zeros((len(scores), len(OVERLAPS)), dtype=bool)
    wrong = np.ones_like(right)
    order = np.argsort(-scores, kind="stable")
    for number in np.unique(classes):
        rows, mine = order[classes[order] == number], truth.classes == number
        if rule == "coco" and truth.wanted.sum() <= COCO_MOST:
            wrong[rows[COCO_MOST:]], rows = False, rows[:COCO_MOST]
        if mine.any():
            crowd = truth.crowd[mine]
            overlaps = _overlaps(corners[rows].astype(np.float64), truth.corners[mine], crowd)
            outcomes = (_coco if rule == "coco" else _voc)(overlaps, truth.wanted[mine], crowd)
            right[rows], wrong[rows] = outcomes
    return Outcomes(right, wrong)


def _overlaps(found: np.ndarray, labelled: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """Intersection over union or, with a crowd, over the detection's own area."""
    a, b = found[:, None], labelled[None]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(min=0).prod(axis=-1)
    own, other = ((x[..., 2:] - x[..., :2]).prod(axis=-1) for x in (a, b))
    return shared / np.where(crowd, own, own + other - shared).clip(min=1e-12)


def _voc(overlaps: np.ndarray, wanted: np.ndarray, _: np.ndarray) -> Outcomes:
    """Each detection may claim only the box that it overlaps most, and the first claim wins."""
    nearest = overlaps.argmax(axis=1)
    claims = overlaps.max(axis=1)[:, None] > OVERLAPS.round(2)
    rivals = np.tril(nearest[:, None] == nearest, -1)
    counts = wanted[nearest][:, None]
    right = claims & counts & ~(rivals @ claims)
    return Outcomes(right, ~right & (counts | ~claims))


def _coco(overlaps: np.ndarray, wanted: np.ndarray, crowd: np.ndarray) -> Outcomes:
    """Each takes the best box that is still free, and an unwanted one only if it must."""
    right = np.zeros((len(overlaps), len(OVERLAPS)), dtype=bool)
    wrong, levels = np.ones_like(right), np.arange(len(OVERLAPS))
    free = np.ones((len(OVERLAPS), len(wanted)), dtype=bool)
    for row in np.flatnonzero(overlaps.max(axis=1) >= OVERLAPS[0]):
        merit = (free & (overlaps[row] >= OVERLAPS[:, None])) * (overlaps[row] + wanted)
        best = len(wanted) - 1 - merit[:, ::-1].argmax(axis=1)  # of equals, the last
        taken = merit[levels, best] > 0
        right[row], wrong[row] = taken & wanted[best], ~taken
        free[levels, best] &= ~taken | crowd[best]
    return Outcomes(right, wrong)
