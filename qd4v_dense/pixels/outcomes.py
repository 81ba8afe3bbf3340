"""What is kept of each scored image, and the scores of several."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qd4v_core.pipeline.task import Scores
from qd4v_core.reporting.resampling import Interval, Resampler
from qd4v_core.reporting.score_tables import SCRIBBLE_MIOU
from qd4v_dense.pixels.scores import (
    Coverage,
    confusion_of,
    coverage_of,
    resampled_miou,
    summarise,
    tally_of,
)


@dataclass(frozen=True)
class Outcome:
    """`tallies` is (branches + 1, 3, classes), with the fusion's last. The others are the fusion's.

    Its mask is kept compressed, as the images that a report will show are known only at the end.
    """

    tallies: np.ndarray
    confusion: dict[tuple[int, int], int]
    coverage: Coverage
    packed: bytes
    shape: tuple[int, ...]

    @classmethod
    def of(cls, masks: Tensor, truth: Tensor, num_classes: int, keep_mask: bool = True) -> Outcome:
        """`masks` has each branch's, and then the fusion's."""
        truth = truth.to(masks.device)
        each = [confusion_of(mask, truth, num_classes).cpu() for mask in masks]
        return cls(
            tallies=torch.stack([tally_of(confusion) for confusion in each]).numpy(),
            confusion={(a, b): int(each[-1][a, b]) for a, b in each[-1].nonzero().tolist()},
            coverage=coverage_of(truth, num_classes),
            packed=zlib.compress(masks[-1].byte().cpu().numpy().tobytes(), 1) if keep_mask else b"",
            shape=tuple(truth.shape),
        )

    @property
    def mask(self) -> np.ndarray:
        return np.frombuffer(zlib.decompress(self.packed), np.uint8).reshape(self.shape)


class MaskScores(Scores):
    """`tallies` has each image's (images, 3, classes), by branch and then for ``fused``."""

    def __init__(
        self, outcomes: Sequence[Outcome], branches: Sequence[str], classes: Sequence[str]
    ) -> None:
        stacked = np.stack([outcome.tallies for outcome in outcomes], axis=1)
        self.tallies = dict(zip([*branches, "fused"], stacked, strict=True))
        self.coverage = Coverage(*np.sum([x.coverage for x in outcomes], axis=0).tolist())
        self.confusion = Counter[tuple[int, int]]()
        for outcome in outcomes:
            self.confusion.update(outcome.confusion)
        self.metric = SCRIBBLE_MIOU if self.coverage.is_scribbled else "mIoU"
        self.by_branch = {}
        for name, tallies in self.tallies.items():
            summary = summarise(torch.from_numpy(tallies.sum(axis=0)))
            self.by_branch[name] = {**summary, self.metric: summary["mIoU"]}
        ious = self.by_branch["fused"]["IoU"]
        self.absent = [name for name, iou in zip(classes, ious, strict=True) if iou is None]
        self._classes_shown = 1 - len(self.absent) / len(classes)

    def resampled(self, branch: str, times: np.ndarray) -> dict[str, np.ndarray]:
        return {self.metric: resampled_miou(self.tallies[branch], times)}

    def interval(self, resampler: Resampler, scores: np.ndarray, metric: str) -> Interval:
        return resampler.of_percentage(scores, self._classes_shown)
