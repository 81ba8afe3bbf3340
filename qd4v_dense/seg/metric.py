"""Scores every member, the baseline and the fusion in one pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmengine.evaluator import BaseMetric
from mmseg.registry import METRICS

from qd4v_dense.probe.scores import summarise, tally


@METRICS.register_module()
class QDMetric(BaseMetric):
    """Gives the fusion's ``mIoU``, ``aAcc`` and ``mAcc``, and ``output_<i>/mIoU`` for each branch.

    After an evaluation, `summaries` holds every score of each branch and then of the fusion,
    and `tallies` each image's, (images, branches + 1, 3, classes). `masks` has the fused mask of
    each image whose path is among `keep`.
    """

    def __init__(self, prefix: str = "") -> None:
        self.default_prefix = prefix
        # Through the process group, whatever its device. 'cpu' would go through a folder.
        super().__init__(collect_device="gpu")
        self.summaries: list[dict[str, Any]] = []
        self.tallies = torch.empty(0)
        self.keep: set[str] = set()
        self.masks: dict[str, np.ndarray] = {}

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        count = len(self.dataset_meta["classes"])
        for sample in data_samples:
            fused = sample["pred_sem_seg"]["data"]
            masks = sample["pred_outputs"]["data"] if "pred_outputs" in sample else fused
            if not torch.equal(masks[-1:], fused):  # the stock TTA leaves its last view's behind
                masks = fused
            truth = sample["gt_sem_seg"]["data"][0].to(fused.device)
            tallies = torch.stack([tally(mask, truth, count) for mask in masks])
            path = sample.get("img_path")
            kept = {path: fused[0].byte().cpu().numpy()} if path in self.keep else {}
            self.results.append((tallies.tolist(), kept))

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        rows = min(len(own) for own, _ in results)
        self.tallies = torch.tensor([own[-rows:] for own, _ in results])
        self.masks = {path: mask for _, kept in results for path, mask in kept.items()}
        self.summaries = [summarise(total) for total in self.tallies.sum(dim=0)]
        *branches, fused = self.summaries
        return {
            **{key: fused[key] for key in ("mIoU", "aAcc", "mAcc")},
            **{f"output_{index}/mIoU": scores["mIoU"] for index, scores in enumerate(branches)},
        }
