"""Turns any task's scores into intervals, ``metrics.json`` and ``report.html``."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qd4v_core import runs
from qd4v_core.data.parts import Parts
from qd4v_core.errors import some
from qd4v_core.pipeline.storing import write_files
from qd4v_core.pipeline.task import AnyTask, HasRecord, Labelled, Resources, Scores
from qd4v_core.progress import log
from qd4v_core.reporting.reports import headline, report, write_metrics
from qd4v_core.reporting.resampling import Resampler, resampled_as_json
from qd4v_core.reporting.verdicts import OUT_OF_FOLD
from qd4v_core.storage.ownership import Folder

Draws = dict[str, dict[str, np.ndarray]]  # by branch, and then by metric


@dataclass(frozen=True)
class Reported:
    """Some of the `data`'s images, the name of their split, and what was predicted for them."""

    data: Labelled[Any]
    items: Sequence[Any]
    split: str
    outputs: Sequence[Any]


def describe_folds(
    task: AnyTask, model: HasRecord, data: Labelled[Any], parts: Parts[Any], outputs: Sequence[Any]
) -> dict[str, Any]:
    """``cross_validation`` in ``metrics.json``."""
    items = parts.out_of_fold
    scores = task.score(model, data, items, outputs)
    resampler = Resampler(data.splitter.groups_of(items), len(parts.folds))
    drawn = scores.resampled("fused", resampler.times)[scores.metric]
    sizes = [len(fold.report) for fold in parts.folds]
    one_fold_each = np.repeat(np.eye(len(sizes), dtype=int), sizes, axis=1)
    each = scores.resampled("fused", one_fold_each)[scores.metric].tolist()
    return {
        "folds": len(sizes),
        "images": len(items),
        "units": resampler.units,
        "metric": scores.metric,
        **headline(scores.by_branch, scores.metric),
        "interval": scores.interval(resampler, drawn, scores.metric),
        "each": [score if math.isfinite(score) else None for score in each],
    }


def write_results(
    task: AnyTask, model: HasRecord, reported: Reported, resources: Resources[Any], folder: Folder
) -> dict[str, Any]:
    """Gives the contents of ``metrics.json``."""
    data, items, outputs = reported.data, reported.items, reported.outputs
    if not items:
        return _write_without_score(task, model, folder)
    about, record = task.describe(model), model.record
    scores = task.score(model, data, items, outputs)
    if scores.absent:
        cause = "they do not vary" if about.task == "regression" else "no reported image shows them"
        log.warning(f"Left out of the means, as {cause}: {some(scores.absent)}.")
    folds = record["cross_validation"]["folds"] if reported.split == OUT_OF_FOLD else 0
    resampler = Resampler(data.splitter.groups_of(items), folds)
    compared = [name for name in ("fused", "baseline") if name in scores.by_branch]
    draws: Draws = {name: scores.resampled(name, resampler.times) for name in compared}
    own = task.report(model, data, items, outputs, scores, resources)
    metrics = {
        "task": about.task,
        "split": reported.split,
        "metric": scores.metric,
        **headline(scores.by_branch, scores.metric),
        "weights": list(about.weights),
        "classes": list(about.classes),
        "absent_classes": list(scores.absent),
        "branches": list(about.branches),
        "sources": list(about.sources),
        "licences": dict(about.licences),
        "scores": scores.by_branch,
        "intervals": _intervals(scores, draws, resampler),
        "cross_validation": record.get("cross_validation"),
        "learning_curve": record.get("learning_curve"),
        "twins_left_out": record.get("twins_left_out", 0),
        "data": data.name,
        "fit": record["fit"],
        "images": {**record["images"], "report": len(items)},
        **own.metrics,
    }
    leading = {name: drawn[scores.metric][1:] for name, drawn in draws.items()}
    write_files(folder, {runs.RESAMPLED: resampled_as_json(leading), **own.files})
    metrics = write_metrics(folder, metrics)
    report(folder, metrics, own.package, own.page, **own.values)
    return metrics


def _intervals(scores: Scores, draws: Draws, resampler: Resampler) -> Mapping[str, Any]:
    """Of ``fused``, and of any ``baseline`` and the ``gain`` over it. Where a task resamples
    several metrics, each of those has an interval for each.
    """
    found: dict[str, dict[str, Any]] = {}
    for metric in draws["fused"]:
        drawn = {name: own[metric] for name, own in draws.items() if metric in own}
        for name, values in drawn.items():
            found.setdefault(name, {})[metric] = scores.interval(resampler, values, metric)
        if "baseline" in drawn:
            gain = resampler.of_difference(drawn["fused"] - drawn["baseline"])
            found.setdefault("gain", {})[metric] = gain
    if len(draws["fused"]) > 1:
        return found
    return {name: own[scores.metric] for name, own in found.items()}


def _write_without_score(task: AnyTask, model: HasRecord, run: Folder) -> dict[str, Any]:
    """For a run that has learnt from every image that it could be scored on."""
    log.warning(
        "There is no score, since the model has learnt from every labelled image, or from one "
        f"like it. To get one, label some others and run `qd4v evaluate {run.path} --data DIR`."
    )
    about = task.describe(model)
    metrics = {
        "task": about.task,
        "split": None,
        "metric": about.metric,
        "fused": None,
        "baseline": None,
        "members": [],
        "licences": dict(about.licences),
        "classes": list(about.classes),
        "images": {**model.record["images"], "report": 0},
    }
    return write_metrics(run, metrics)
