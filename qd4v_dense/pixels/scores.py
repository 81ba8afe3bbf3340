"""Segmentation scores, from pixel tallies that add up over images."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


def tally(prediction: Tensor, truth: Tensor, num_classes: int) -> Tensor:
    """(3, classes): the true positive, true and predicted pixels. Other truths are ignored."""
    return tally_of(confusion_of(prediction, truth, num_classes))


def confusion_of(prediction: Tensor, truth: Tensor, num_classes: int) -> Tensor:
    """Pixels by their labelled class and their predicted one."""
    pairs = truth.flatten().clamp(max=num_classes).int() * num_classes + prediction.flatten()
    counts = torch.bincount(pairs, minlength=(num_classes + 1) * num_classes)
    return counts.view(num_classes + 1, num_classes)[:-1]


def tally_of(confusion: Tensor) -> Tensor:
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


class Coverage(NamedTuple):
    """How much of some masks is labelled. An edge is a pair of neighbouring pixels: at a closed
    one a class borders on another class, and at an open one on no label.
    """

    pixels: int
    labelled: int
    closed_edges: int
    open_edges: int

    @property
    def is_scribbled(self) -> bool:
        """Whole masks with a wide margin of no data still show where their classes meet."""
        return 2 * self.labelled < self.pixels and self.open_edges > self.closed_edges


def coverage_of(truth: Tensor, num_classes: int) -> Coverage:
    labelled = truth < num_classes
    closed_edges = open_edges = 0
    for mask, known in ((truth, labelled), (truth.T, labelled.T)):
        closed_edges += int(((mask[1:] != mask[:-1]) & known[1:] & known[:-1]).sum())
        open_edges += int((known[1:] != known[:-1]).sum())
    return Coverage(truth.numel(), int(labelled.sum()), closed_edges, open_edges)


def points_lost(tallies: np.ndarray) -> np.ndarray:
    """For each image's tally (n, 3, classes): how far mIoU would rise if it had no mistake."""
    mended = tallies.sum(axis=0) - tallies + tallies[:, 1:2]
    whole = resampled_miou(tallies, np.ones((1, len(tallies))))
    tp, true, predicted = mended.swapaxes(0, 1)
    iou = 100 * tp / np.maximum(true + predicted - tp, 1)
    return iou.sum(axis=1) / (true > 0).sum(axis=1) - whole
