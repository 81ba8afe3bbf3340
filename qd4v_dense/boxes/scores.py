"""Every branch's average precision on a set of images, and on any weighting of them."""

from collections.abc import Mapping, Sequence

import numpy as np

from qd4v_core.progress import progress
from qd4v_core.reporting.resampling import Interval, Resampler
from qd4v_dense.boxes.precision import SCORES, Ranking
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth


class BoxScores:
    """`found` has each image's objects, by branch and then ``fused``. Masks and keypoints follow
    COCO's rule, and their scores have the prefixes ``mask_`` and ``keypoint_``.
    """

    metric = "AP"

    def __init__(
        self,
        found: Mapping[str, Sequence[Detections]],
        truths: Sequence[GroundTruth],
        classes: Sequence[str],
        rule: str,
        sigmas: Sequence[float],
    ) -> None:
        self.boxes = {name: Ranking(own, truths, len(classes), rule) for name, own in found.items()}
        self.by_branch = {name: ranking.summary() for name, ranking in self.boxes.items()}
        self.counts = self.boxes["fused"].wanted.sum(axis=0).tolist()
        self.absent: Sequence[str] = [
            name for name, count in zip(classes, self.counts, strict=True) if not count
        ]
        self._fused = {"": self.boxes["fused"]}  # by the prefix of their scores
        for kind in truths[0].kinds[1:]:
            for name, own in found.items():
                ranking = Ranking(own, truths, len(classes), "coco", kind, sigmas)
                summary = ranking.summary()
                for key in SCORES:
                    self.by_branch[name][f"{kind}_{key}"] = summary[key]
                    self.by_branch[name]["by_class"][f"{kind}_{key}"] = summary["by_class"][key]
                if name == "fused":
                    self._fused[f"{kind}_"] = ranking

    def resampled(self, branch: str, times: np.ndarray) -> dict[str, np.ndarray]:
        """Only the fusion's masks and keypoints are resampled."""
        rankings = self._fused if branch == "fused" else {"": self.boxes[branch]}
        # Of a few images, most draws are repeats.
        distinct, places = np.unique(times, axis=0, return_inverse=True)
        drawn = {}
        for prefix, ranking in rankings.items():
            means = np.array([ranking.means(row) for row in progress(distinct, "Resampling")])
            for key, column in zip(SCORES, means[places.ravel()].T, strict=True):
                drawn[prefix + key] = column
        return drawn

    def interval(self, resampler: Resampler, scores: np.ndarray, metric: str) -> Interval:
        ranking = self._fused[metric.partition("AP")[0]]
        shown = float(ranking.wanted.any(axis=0).mean())
        return resampler.of_percentage(scores, classes_shown=shown)
