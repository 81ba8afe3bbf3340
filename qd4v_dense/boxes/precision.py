"""Average precision over a set of images. Scores are in percent."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qd4v_dense.boxes.matching import IOU_THRESHOLDS, match
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth

RECALLS = {"voc07": np.arange(0, 1.1, 0.1), "coco": np.linspace(0, 1, 101)}
SCORES = {"AP": slice(None), "AP50": slice(0, 1), "AP75": slice(5, 6)}


class Ranking:
    """One detector's detections in all images, matched once and ranked by score."""

    def __init__(
        self,
        found: Sequence[Detections],
        truths: Sequence[GroundTruth],
        num_classes: int,
        rule: str,
        kind: str = "box",
        sigmas: Sequence[float] = (),
    ) -> None:
        self.rule = rule
        pairs = zip(found, truths, strict=True)
        outcomes = [match(x, truth, rule, kind, sigmas) for x, truth in pairs]
        scores = np.concatenate([x.scores.numpy() for x in found])
        order = np.argsort(-scores, kind="stable")
        self.scores = scores[order]
        self.tp, self.fp = (np.concatenate(x)[order] for x in zip(*outcomes, strict=True))
        self.images = np.repeat(np.arange(len(found)), [len(x.scores) for x in found])[order]
        classes = np.concatenate([x.classes.numpy() for x in found])[order]
        self.rows = [np.flatnonzero(classes == number) for number in range(num_classes)]
        self.wanted = np.stack(
            [np.bincount(x.classes[x.wanted_for(kind)], minlength=num_classes) for x in truths]
        )

    def curves(self, times: np.ndarray | None = None, recalls: Any = None) -> np.ndarray:
        """(classes, IoUs, recalls): the best precision at that recall or above.

        Each image counts so many `times`. A class with no box to find is NaN.
        """
        times = np.ones(len(self.wanted), dtype=np.int64) if times is None else times
        recalls = RECALLS[self.rule] if recalls is None else recalls
        curves = np.full((len(self.rows), len(IOU_THRESHOLDS), len(recalls)), np.nan)
        for curve, rows, total in zip(curves, self.rows, times @ self.wanted, strict=True):
            if total:
                counts = times[self.images[rows]]
                tp, fp = ((x[rows].T * counts).cumsum(1) for x in (self.tp, self.fp))
                precision = np.zeros((len(tp), len(rows) + 1))
                precision[:, :-1] = tp / np.maximum(tp + fp, 1)
                best = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
                for level, reached in enumerate(tp / total):
                    curve[level] = best[level, np.searchsorted(reached, recalls)]
        return 100 * curves

    def means(self, times: np.ndarray | None = None) -> np.ndarray:
        """The three `SCORES`, over the classes that have a box to find."""
        each = _by_class(self.curves(times))
        present = each[:, ~np.isnan(each[0])]
        return present.mean(axis=1) if present.size else each[:, 0]

    def summary(self) -> dict[str, Any]:
        each = _by_class(self.curves()).tolist()
        return {
            **dict(zip(SCORES, self.means().tolist(), strict=True)),
            "by_class": {
                name: [None if np.isnan(x) else x for x in row]
                for name, row in zip(SCORES, each, strict=True)
            },
        }

    def best_threshold(self) -> float:
        """For the best F1, over all classes at IoU 0.5: halfway from the last box that is kept to
        the next, since a detector that makes no mistake may score all its objects near 1.
        """
        tp, fp = self.tp[:, 0].cumsum(), self.fp[:, 0].cumsum()
        if not tp.any():
            return 0.5
        last = int((tp / (tp + fp + self.wanted.sum())).argmax())
        return float(np.append(self.scores, 0)[last : last + 2].mean())


def _by_class(curves: np.ndarray) -> np.ndarray:
    return np.stack([curves[:, levels].mean(axis=(1, 2)) for levels in SCORES.values()])
