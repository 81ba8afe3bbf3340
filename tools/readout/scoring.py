"""Scores a readout's predictions, on its own data or on another data set with the same names."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from qd4v_core.errors import InputError, some
from qd4v_core.models.ensemble import branch_names
from qd4v_core.pipeline.task import Scores
from qd4v_core.progress import log
from qd4v_core.reporting.resampling import Interval, Resampler
from qd4v_tools.readout.data.dataset import Data
from qd4v_tools.readout.solvers import scores


class ReadoutScores(Scores):
    """`predictions` are each branch's and then the fusion's, (branches + 1, images, K)."""

    def __init__(self, predictions: Tensor, data: Data, metric: str) -> None:
        self.predictions = predictions
        self.data = data
        self.metric = metric
        self.by_branch = score_all(predictions, data)
        each = zip(data.names, self.by_branch["fused"]["each"], strict=True)
        self.absent = [name for name, score in each if score is None]

    def resampled(self, branch: str, times: np.ndarray) -> dict[str, np.ndarray]:
        predictions = self.predictions[list(self.by_branch).index(branch)]
        return {self.metric: resampled(predictions, self.data, self.metric, times)}

    def interval(self, resampler: Resampler, scores: np.ndarray, metric: str) -> Interval:
        if metric == "R2":
            return resampler.of_r2(scores)
        if metric == "mean_per_class":
            shown = len(np.unique(self.data.targets)) / len(self.data.names)
            return resampler.of_percentage(scores, shown)
        return resampler.of_percentage(scores)


def score_all(predictions: Tensor, data: Data) -> dict[str, dict[str, Any]]:
    """In percent, for each branch and then the fusion. `each` is by class or by target."""
    names = [*branch_names(len(predictions) - 2), "fused"]
    return {name: score_one(own, data) for name, own in zip(names, predictions, strict=True)}


def score_one(predictions: Tensor, data: Data) -> dict[str, Any]:
    targets = torch.tensor(data.targets)
    if data.kind == "classes":
        each = scores.accuracy_each(predictions, targets)
        found = {"top1": scores.top1(predictions, targets), "mean_per_class": each.nanmean().item()}
    else:
        each = scores.r2_each(predictions, targets)
        found = {"R2": each.nanmean().item(), "R2_flat": scores.r2_flat(predictions, targets)}
        if data.units is not None:
            found["PCK"] = scores.pck(predictions, targets, torch.tensor(data.units))
    return {
        **{k: _percent(x) for k, x in found.items()},
        "each": list(map(_percent, each.tolist())),
    }


def resampled(predictions: Tensor, data: Data, metric: str, times: np.ndarray) -> np.ndarray:
    """One branch's score on each draw. `times` (draws, n) is how often each image counts."""
    guess, truth, times = predictions.numpy(), data.targets, times.astype(float)
    with np.errstate(invalid="ignore", divide="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a draw may have no score
        if data.kind == "classes":
            correct = guess.argmax(axis=1) == truth
            groups = truth if metric == "mean_per_class" else np.zeros_like(truth)
            each = np.array(
                [np.bincount(groups, x * correct) / np.bincount(groups, x) for x in times]
            )
        elif metric == "PCK":
            assert data.units is not None
            errors = (guess - truth).reshape(len(truth), -1, 2) * data.units[:, None]
            distances = np.linalg.norm(errors, axis=2)
            near, known = distances <= scores.PCK_THRESHOLD, np.isfinite(distances)
            each = (times @ near.sum(axis=1) / (times @ known.sum(axis=1)))[:, None]
        else:
            centred = np.nan_to_num(truth - np.nanmean(truth, axis=0))
            squares = times @ centred**2
            spread = squares - (times @ centred) ** 2 / (times @ np.isfinite(truth))
            error = times @ np.nan_to_num(guess - truth) ** 2
            varies = (spread > 1e-9 * squares) & scores.varies(torch.tensor(truth)).numpy()
            each = np.where(varies, 1 - error / spread, np.nan)
        return 100 * np.nanmean(each, axis=1)


def errors_of(predictions: Tensor, data: Data) -> np.ndarray:
    """Each image's. For a class, from 0 to 1: how far its probability is behind the best other's.
    For numbers, the largest in standard deviations, and for keypoints their mean.
    """
    guess = predictions.double().numpy().copy()
    if data.kind == "classes":
        own = (np.arange(len(guess)), data.targets)
        labelled = guess[own]
        guess[own] = -1
        return (1 + guess.max(axis=1) - labelled).clip(0, 2) / 2
    errors = np.ma.masked_invalid(np.abs(guess - data.targets) / spreads_of(data))
    return (errors.max(axis=1) if data.kind == "numbers" else errors.mean(axis=1)).filled(0)


def spreads_of(data: Data) -> np.ndarray:
    spreads = np.ma.masked_invalid(data.targets).std(axis=0).filled(0)
    return np.where(spreads > 0, spreads, np.inf)


def _percent(fraction: float) -> float | None:
    return None if np.isnan(fraction) else 100 * fraction


def require_scorable(data: Data, metric: str, where: str) -> None:
    if metric == "R2" and not scores.varies(torch.tensor(data.targets)).any():
        raise InputError(
            f"No target varies over the {len(data.images)} images of {where} that would be "
            "scored, so there is no R². Add images."
        )


def align(data: Data, kind: str, names: Sequence[str], where: str, shift: bool = False) -> Data:
    """`data` in another data set's numbering. Classes that it has no name for are numbered after
    its own, or under a `shift` are left out with their images. So are numbers without a name.
    """
    shared = [name for name in data.names if name in names]
    if data.kind != kind or len(shared) < (2 if kind == "classes" and shift else 1):
        raise InputError(
            f"{where} has the {data.kind} {some(data.names, 5)}, and the run has the {kind} "
            f"{some(names, 5)}. Give them the same names."
        )
    unknown = [name for name in data.names if name not in shared]
    if kind == "classes" and not shift:
        present = {data.names[label] for label in set(data.targets.tolist())}
        if unknown := [name for name in unknown if name in present]:
            log.warning(
                f"Counted as wrong in {where}, as the run does not know them: {some(unknown)}."
            )
        names = [*names, *unknown]
    elif unknown:
        log.warning(f"Left out of {where}, as the run does not know them: {some(unknown)}.")
    if kind == "classes":
        labels = np.array([names.index(x) if x in names else -1 for x in data.names])[data.targets]
        return replace(data, names=list(names), targets=labels).take(np.flatnonzero(labels >= 0))
    targets = np.full((len(data.images), len(names)), np.nan)
    for name in shared:
        targets[:, names.index(name)] = data.targets[:, data.names.index(name)]
    return replace(data, names=list(names), targets=targets)


def widened(predictions: Tensor, data: Data) -> Tensor:
    """With a probability of 0 for each class that `align` added."""
    added = len(data.names) - predictions.shape[-1]
    return F.pad(predictions, (0, added)) if added else predictions


def among_present(predictions: Tensor, data: Data) -> Tensor:
    """Where a data set has some of the classes, only those are answers, as for ImageNet-R."""
    if data.kind != "classes":
        return predictions
    absent = torch.tensor(data.targets).bincount(minlength=len(data.names)) == 0
    return predictions.masked_fill(absent, -1)
