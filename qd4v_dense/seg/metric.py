"""Scores every member, the baseline and the fusion in one pass."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.evaluator import BaseMetric
from mmseg.registry import METRICS

from qd4v_dense.pixels.outcomes import Outcome
from qd4v_dense.pixels.scores import summarise


@METRICS.register_module()
class QDMetric(BaseMetric):
    """Gives the fusion's ``mIoU``, ``aAcc`` and ``mAcc``, and ``output_<i>/mIoU`` for each branch.

    After an evaluation, the first process has each image's `outcomes`, by its path. They have its
    mask only if the metric `keeps_masks`.
    """

    def __init__(self, prefix: str = "") -> None:
        self.default_prefix = prefix
        # Through the process group, whatever its device. 'cpu' would go through a folder.
        super().__init__(collect_device="gpu")
        self.keeps_masks = False
        self.outcomes: dict[str, Outcome] = {}

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        count = len(self.dataset_meta["classes"])
        for sample in data_samples:
            fused = sample["pred_sem_seg"]["data"]
            masks = sample["pred_outputs"]["data"] if "pred_outputs" in sample else fused
            if not torch.equal(masks[-1:], fused):  # the stock TTA leaves its last view's behind
                masks = fused
            outcome = Outcome.of(masks, sample["gt_sem_seg"]["data"][0], count, self.keeps_masks)
            self.results.append((sample.get("img_path"), outcome))

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        self.outcomes = dict(results)
        rows = min(len(outcome.tallies) for _, outcome in results)
        totals = sum(outcome.tallies[-rows:] for _, outcome in results)
        *branches, fused = map(summarise, torch.as_tensor(totals))
        return {
            **{key: fused[key] for key in ("mIoU", "aAcc", "mAcc")},
            **{f"output_{index}/mIoU": scores["mIoU"] for index, scores in enumerate(branches)},
        }
