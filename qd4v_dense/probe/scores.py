"""Segmentation scores, from pixel tallies that add up over images."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def tally(prediction: Tensor, truth: Tensor, num_classes: int) -> Tensor:
    """(3, classes): the true positive, true and predicted pixels. Other truths are ignored."""
    pairs = truth.flatten().clamp(max=num_classes).int() * num_classes + prediction.flatten()
    counts = torch.bincount(pairs, minlength=(num_classes + 1) * num_classes)
    confusion = counts.view(num_classes + 1, num_classes)[:-1]
    return torch.stack([confusion.diagonal(), confusion.sum(dim=1), confusion.sum(dim=0)])


def summarise(tallies: Tensor) -> dict[str, Any]:
    """In percent. A class with no true pixel scores None, and is left out of the means."""
    tp, true, predicted = tallies.double()
    present = true > 0
    iou = 100 * tp / (true + predicted - tp)
    return {
        "mIoU": iou[present].mean().item(),
        "aAcc": (100 * tp.sum() / true.sum()).item(),
        "mAcc": (100 * tp / true)[present].mean().item(),
        "IoU": [v if kept else None for v, kept in zip(iou.tolist(), present, strict=True)],
    }


def resampled_miou(tallies: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Each image's tally (n, 3, classes), and how often each draw counts it, to (draws,)."""
    tp, true, predicted = np.tensordot(times.astype(float), tallies, 1).swapaxes(0, 1)
    iou = np.where(true > 0, 100 * tp / np.maximum(true + predicted - tp, 1), 0)
    with np.errstate(invalid="ignore"):
        return iou.sum(axis=1) / (true > 0).sum(axis=1)
