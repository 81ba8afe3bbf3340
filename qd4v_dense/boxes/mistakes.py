"""Sorts the boxes that a detector keeps at its threshold into the right and the wrong."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qd4v_dense.boxes.matching import IOU_THRESHOLDS, box_ious
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth


class Judged(NamedTuple):
    """One image's. `pairs` (n, 2) are a labelled and a detected box that overlap, of any classes.
    `missed` are labelled boxes with no partner, and `false` detected ones.
    """

    pairs: np.ndarray
    right: np.ndarray  # for each pair, whether the classes agree
    missed: np.ndarray
    false: np.ndarray

    @property
    def mistakes(self) -> int:
        return len(self.missed) + len(self.false) + int((~self.right).sum())


def judge(found: Detections, truth: GroundTruth, threshold: float) -> Judged:
    """The surest box chooses first, at IoU 0.5, and takes one of its own class if it can."""
    scores, classes = found.scores.numpy(), found.classes.numpy()
    ious = box_ious(found.boxes.double().numpy(), truth.boxes, truth.crowd)
    ious[ious < IOU_THRESHOLDS[0]] = 0
    rows = [row for row in np.argsort(-scores, kind="stable") if scores[row] >= threshold]
    free, pairs = truth.wanted.copy(), dict[int, int]()
    for alike in (True, False):
        for row in (row for row in rows if row not in pairs):
            merit = ious[row] * free * ((truth.classes == classes[row]) == alike)
            if merit.any():
                pairs[row] = best = int(merit.argmax())
                free[best] = False
    false = [row for row in rows if row not in pairs and not ious[row, ~truth.wanted].any()]
    both = np.array([(own, row) for row, own in pairs.items()], dtype=int).reshape(-1, 2)
    right = truth.classes[both[:, 0]] == classes[both[:, 1]]
    return Judged(both, right, np.flatnonzero(free), np.array(false, dtype=int))


def count_confusion(
    judged: Sequence[Judged], found: Sequence[Detections], truths: Sequence[GroundTruth], none: int
) -> Counter[tuple[int, int]]:
    """By the labelled class and the detected one. The class `none` stands for no box."""
    counts = Counter[tuple[int, int]]()
    for own, boxes, truth in zip(judged, found, truths, strict=True):
        labelled, detected = truth.classes.tolist(), boxes.classes.tolist()
        counts.update((labelled[a], detected[b]) for a, b in own.pairs)
        counts.update((labelled[index], none) for index in own.missed)
        counts.update((none, detected[index]) for index in own.false)
    return counts


def precision_and_recall(judged: Sequence[Judged]) -> dict[str, float | None]:
    """In percent, over all classes."""
    tp, paired = sum(int(x.right.sum()) for x in judged), sum(len(x.pairs) for x in judged)
    kept, wanted = (paired + sum(len(x[side]) for x in judged) for side in (3, 2))
    return {
        "precision": 100 * tp / kept if kept else None,
        "recall": 100 * tp / wanted if wanted else None,
    }
