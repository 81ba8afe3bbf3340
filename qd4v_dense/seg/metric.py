"""Scores every member, the baseline and the fusion in one pass."""

import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.evaluator import BaseMetric
from mmseg.registry import METRICS

from qd4v_core.reporting.score_tables import SCRIBBLE_MIOU
from qd4v_dense.pixels.scores import Coverage, confusion_of, coverage_of, summarise, tally_of


class _Result(NamedTuple):
    tallies: list[Any]
    path: str | None
    confusion: dict[tuple[int, int], int]
    packed: bytes
    shape: tuple[int, ...]
    coverage: Coverage


@METRICS.register_module()
class QDMetric(BaseMetric):
    """Gives the fusion's ``mIoU``, ``aAcc`` and ``mAcc``, and ``output_<i>/mIoU`` for each branch.

    After an evaluation, `summaries` holds every score of each branch and then of the fusion,
    and `tallies` each image's, (images, branches + 1, 3, classes). `each` has each image's result.
    If it is `for_report`, `confusion` is the fusion's, and `mask` gives an image's fused mask.
    """

    def __init__(self, prefix: str = "") -> None:
        self.default_prefix = prefix
        # Through the process group, whatever its device. 'cpu' would go through a folder.
        super().__init__(collect_device="gpu")
        self.summaries: list[dict[str, Any]] = []
        self.tallies = torch.empty(0)
        self.for_report = False
        self.each: list[_Result] = []

    @property
    def confusion(self) -> Counter[tuple[int, int]]:
        total = Counter[tuple[int, int]]()
        for result in self.each:
            total.update(result.confusion)
        return total

    @property
    def coverage(self) -> Coverage:
        return Coverage(*np.sum([result.coverage for result in self.each], axis=0).tolist())

    @property
    def name(self) -> str:
        """Of the headline score, which each of the `summaries` has."""
        return SCRIBBLE_MIOU if self.coverage.is_scribbled else "mIoU"

    def mask(self, path: Path) -> np.ndarray:
        own = next(result for result in self.each if result.path == str(path))
        return np.frombuffer(zlib.decompress(own.packed), np.uint8).reshape(own.shape)

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        count = len(self.dataset_meta["classes"])
        for sample in data_samples:
            fused = sample["pred_sem_seg"]["data"]
            masks = sample["pred_outputs"]["data"] if "pred_outputs" in sample else fused
            if not torch.equal(masks[-1:], fused):  # the stock TTA leaves its last view's behind
                masks = fused
            truth = sample["gt_sem_seg"]["data"][0].to(fused.device)
            each = [confusion_of(mask, truth, count).cpu() for mask in masks]
            cells, packed = {}, b""
            if self.for_report:  # which images it will show is known only at the end
                cells = {(a, b): int(each[-1][a, b]) for a, b in each[-1].nonzero().tolist()}
                packed = zlib.compress(fused[0].byte().cpu().numpy().tobytes(), 1)
            tallies = [tally_of(confusion).tolist() for confusion in each]
            path, coverage = sample.get("img_path"), coverage_of(truth, count)
            self.results.append(_Result(tallies, path, cells, packed, tuple(truth.shape), coverage))

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        self.each = [_Result(*result) for result in results]
        rows = min(len(own.tallies) for own in self.each)
        self.tallies = torch.tensor([own.tallies[-rows:] for own in self.each])
        self.summaries = [summarise(total) for total in self.tallies.sum(dim=0)]
        name = self.name
        for summary in self.summaries:
            summary[name] = summary["mIoU"]
        *branches, fused = self.summaries
        return {
            **{key: fused[key] for key in ("mIoU", "aAcc", "mAcc")},
            **{f"output_{index}/mIoU": scores["mIoU"] for index, scores in enumerate(branches)},
        }
