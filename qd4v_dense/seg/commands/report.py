"""A segmentation run's ``report.html`` and ``subsets.json``."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from qd4v_dense.data.masks.files import overlay
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.seg.commands.predictor import Predictor
from qd4v_dense.seg.costs import cost_subsets
from qd4v_dense.seg.store import Segmenter
from qd4v_pretrain.core import runs
from qd4v_pretrain.core.reports import inline_image, inline_png, report
from qd4v_pretrain.data.decoding.images import read_image
from qd4v_pretrain.measure.plots import as_png

_EXAMPLES = 6


def examples_of(pairs: Sequence[Pair]) -> list[Pair]:
    places = np.linspace(0, len(pairs) - 1, min(_EXAMPLES, len(pairs)))
    return [pairs[index] for index in places.round().astype(int)]


def write_report(
    folder: Path,
    segmenter: Segmenter,
    metrics: Mapping[str, Any],
    pairs: Sequence[Pair],
    predicted: Mapping[str, np.ndarray],
) -> None:
    labels, bands = segmenter.labels, segmenter.cfg.dataset.get("bands")
    examples = []
    for pair in examples_of(pairs):
        image = read_image(pair.image, bands)
        masks = (labels.read(pair), predicted[str(pair.image)])
        panels = [image, *(overlay(image, mask, labels.palette) for mask in masks)]
        examples.append({"name": pair.image.name, "panels": list(map(inline_image, panels))})

    values: dict[str, Any] = {
        "palette": labels.palette,
        "examples": examples,
        "costs": None,
        "plot": None,
    }
    if subsets := segmenter.record["fit"]["subsets"]:
        size = Predictor(segmenter).pack(read_image(pairs[0].image, bands))["inputs"][0].shape[1:]
        values["costs"] = costs = cost_subsets(segmenter.model, subsets, size)
        runs.write_text(folder / runs.SUBSETS, json.dumps(costs, indent=2) + "\n")
        if len(subsets) > 1:
            values["plot"] = inline_png(_score_against_cost(costs["subsets"]))
    report(folder, metrics, "qd4v_dense", "segmentation", **values)


def best_of_each_size(subsets: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Subsets are listed by size, and the best first."""
    return [next(rows) for _, rows in groupby(subsets, key=lambda row: len(row["outputs"]))]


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
