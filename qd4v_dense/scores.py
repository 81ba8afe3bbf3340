"""Segmentation scores, from pixel tallies that add up over pictures."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def tally(prediction: Tensor, truth: Tensor, num_classes: int) -> Tensor:
    """(3, classes): the pixels that are right, true and predicted. Other truths are ignored."""
    pairs = truth.flatten().clamp(max=num_classes).int() * num_classes + prediction.flatten()
    counts = torch.bincount(pairs, minlength=(num_classes + 1) * num_classes)
    confusion = counts.view(num_classes + 1, num_classes)[:-1]
    return torch.stack([confusion.diagonal(), confusion.sum(dim=1), confusion.sum(dim=0)])


def summarise(tallies: Tensor) -> dict[str, Any]:
    """In percent. A class with no true pixel scores None, and is left out of the means."""
    right, true, predicted = tallies.double()
    present = true > 0
    iou = 100 * right / (true + predicted - right)
    return {
        "mIoU": iou[present].mean().item(),
        "aAcc": (100 * right.sum() / true.sum()).item(),
        "mAcc": (100 * right / true)[present].mean().item(),
        "IoU": [v if kept else None for v, kept in zip(iou.tolist(), present, strict=True)],
    }
