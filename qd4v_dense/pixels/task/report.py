"""A segmenter's own part of ``metrics.json`` and ``report.html``, and ``subsets.json``."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from qd4v_core import runs
from qd4v_core.data.decoding.images import read_image
from qd4v_core.pipeline.task import Report
from qd4v_core.reporting.figures import as_png
from qd4v_core.reporting.reports import inline_image, inline_png
from qd4v_core.reporting.verdicts import as_matrix, show_confusion
from qd4v_dense.data.masks.drawing import CONFUSED, FALSE, MISSED
from qd4v_dense.data.masks.files import IGNORE
from qd4v_dense.data.masks.labels import Labels
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.data.masks.overlays import mistakes, overlay, overlay_legend
from qd4v_dense.pixels.costs import cost_subsets
from qd4v_dense.pixels.outcomes import MaskScores, Outcome
from qd4v_dense.pixels.scores import points_lost, summarise
from qd4v_dense.pixels.task.predictor import Predictor
from qd4v_dense.pixels.task.store import Configured

_WORST = 6
_SIDE = 480


def report_on(
    segmenter: Configured,
    pairs: Sequence[Pair],
    outcomes: Sequence[Outcome],
    scores: MaskScores,
    tta: bool,
) -> Report:
    labels, files = segmenter.labels, {}
    values: dict[str, Any] = {
        "legend": overlay_legend(labels.classes, labels.palette),
        "examples": _worst(segmenter, pairs, outcomes, scores.tallies["fused"]),
        "confusion": show_confusion(scores.confusion, labels.classes),
        "times": {},
        "costs": None,
        "plot": None,
    }
    if subsets := segmenter.record["fit"]["subsets"]:
        view = Predictor(segmenter).view(read_image(pairs[0].image, segmenter.bands))
        values["costs"] = costs = cost_subsets(segmenter.model, subsets, view.pixels.shape[1:])
        files[runs.SUBSETS] = json.dumps(costs, indent=2) + "\n"
        alone = (row for row in costs["subsets"] if len(row["branches"]) == 1)
        values["times"] = {row["branches"][0]: row["milliseconds"] for row in alone}
        if len(subsets) > 1:
            values["plot"] = inline_png(_score_against_cost(costs["subsets"]))
    metrics = {**_metrics(segmenter, scores), "tta": tta}
    return Report(metrics, "qd4v_dense", "segmentation", values, files)


def _metrics(segmenter: Configured, scores: MaskScores) -> dict[str, Any]:
    fuser, spec, labels = segmenter.model.fuser, segmenter.model.backbone.spec, segmenter.labels
    fit = {key: value for key, value in segmenter.record["fit"].items() if key != "subsets"}
    own_weights = fit.pop("own_weights")
    return {
        "labelled_fraction": scores.coverage.labelled / scores.coverage.pixels,
        "class_weights": {labels.classes[x]: fuser.weights[:, x].tolist() for x in own_weights},
        "mask_values": list(labels.mask_values),
        "pruned": fuser.pruned,
        "confusion": as_matrix(scores.confusion, len(labels.classes)),
        # A student's record has its teacher's.
        "learning_curve": None if "distilled" in fit else segmenter.record.get("learning_curve"),
        "backbone": spec.origin,
        "ensemble": spec.label,
        "fit": {**fit, "fusion": fuser.settings.method},
    }


def _worst(
    segmenter: Configured, pairs: Sequence[Pair], outcomes: Sequence[Outcome], tallies: np.ndarray
) -> list[dict[str, Any]]:
    labels, lost, examples = segmenter.labels, points_lost(tallies), []
    for index in np.argsort(-lost, kind="stable")[:_WORST]:
        pair = pairs[index]
        image = read_image(pair.image, segmenter.bands)
        image.thumbnail((_SIDE, _SIDE))
        shown = _example(image, labels.read(pair), outcomes[index].mask, labels)
        accuracy = summarise(torch.from_numpy(tallies[index]))["aAcc"]
        examples.append(
            {"name": pair.image.name, "lost": lost[index], "accuracy": accuracy, **shown}
        )
    return examples


def _example(
    image: Image.Image, truth: np.ndarray, found: np.ndarray, labels: Labels
) -> dict[str, Any]:
    classes, palette = labels.classes, labels.palette
    overlays = [overlay(image, mask, palette, classes) for mask in (truth, found)]
    wrong, name = mistakes(image, truth, found, classes)
    colours = {f"missed {name}": MISSED, f"false {name}": FALSE}
    if len(classes) > 2:
        colours["other mistakes"] = CONFUSED
    present = np.bincount(truth.ravel(), minlength=IGNORE + 1)
    present += np.bincount(found.ravel(), minlength=IGNORE + 1)
    legend = overlay_legend(classes, palette)
    return {
        "panels": [inline_image(panel) for panel in (image, *overlays, wrong)],
        "legend": {x: legend[x] for x, count in zip(classes, present, strict=False) if count},
        "mistakes": colours,
        "ignores": bool(present[IGNORE]),
    }


def best_of_each_size(subsets: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Subsets are listed by size, and the best first."""
    return [next(rows) for _, rows in groupby(subsets, key=lambda row: len(row["branches"]))]


def _score_against_cost(subsets: Sequence[Mapping[str, Any]]) -> bytes:
    points = [(row["flops"] / 1e9, row["mIoU"]) for row in subsets]
    best = best_of_each_size(subsets)
    figure = Figure(figsize=(6.4, 3.2))
    figure.subplots_adjust(left=0.13, bottom=0.16, right=0.98, top=0.96)
    panel = figure.add_subplot(xlabel="Billions of multiply-adds", ylabel="Held-out mIoU")
    panel.scatter(
        [x for x, _ in points], [y for _, y in points], s=12, color="grey", label="a subset"
    )
    panel.plot(
        [x["flops"] / 1e9 for x in best],
        [x["mIoU"] for x in best],
        marker="o",
        label="the best of its size",
    )
    panel.legend(loc="lower right")
    return as_png(figure)
