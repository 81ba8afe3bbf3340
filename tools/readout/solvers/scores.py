"""The scores of readouts, from 0 to 1. NaN is a missing target, or a score that has none."""

import torch
from torch import Tensor

PCK_THRESHOLD = 0.05


def top1(scores: Tensor, labels: Tensor) -> float:
    return (scores.argmax(dim=-1) == labels).double().mean().item()


def accuracy_each(scores: Tensor, labels: Tensor) -> Tensor:
    classes = scores.shape[-1]
    correct = labels[scores.argmax(dim=-1) == labels].bincount(minlength=classes)
    return correct.double() / labels.bincount(minlength=classes)


def mean_per_class(scores: Tensor, labels: Tensor) -> float:
    return accuracy_each(scores, labels).nanmean().item()


def varies(targets: Tensor) -> Tensor:
    """Which of the columns of (n, T) have two different values."""
    missing = targets.isnan()
    highest = targets.masked_fill(missing, -torch.inf).amax(dim=0)
    return highest > targets.masked_fill(missing, torch.inf).amin(dim=0)


def r2_each(predictions: Tensor, targets: Tensor) -> Tensor:
    """(..., n, T) to (..., T). A target that does not vary has none."""
    error = (predictions - targets).square().nansum(dim=-2)
    spread = (targets - targets.nanmean(dim=0)).square().nansum(dim=0)
    return torch.where(varies(targets), 1 - error / spread, torch.nan)


def r2_flat(predictions: Tensor, targets: Tensor) -> float:
    """Over all targets as one, as the paper reports. Their different means count as explained."""
    return r2_each(predictions.reshape(-1, 1), targets.reshape(-1, 1)).item()


def pck(predictions: Tensor, targets: Tensor, units: Tensor) -> float:
    """Targets are x, y, x, y... as fractions of the frame. `units` (n, 2) is the frame's size in
    units of the longer side of the object's box.
    """
    distances = ((predictions - targets).unflatten(1, (-1, 2)) * units[:, None]).norm(dim=2)
    return (distances[distances.isfinite()] <= PCK_THRESHOLD).double().mean().item()
