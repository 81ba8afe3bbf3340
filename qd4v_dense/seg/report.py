"""A segmentation run's ``report.html``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qd4v_dense.layouts import Pair
from qd4v_dense.masks import overlay
from qd4v_dense.seg.dataset import describe
from qd4v_dense.seg.prediction import Predictor
from qd4v_dense.seg.store import Segmenter
from qd4v_pretrain.images import read_picture
from qd4v_pretrain.reports import inline_picture, report

_EXAMPLES = 6


def write_report(
    folder: Path, segmenter: Segmenter, metrics: Mapping[str, Any], pairs: Sequence[Pair]
) -> None:
    _, labels = describe(segmenter.cfg.dataset)
    predictor = Predictor(segmenter)
    examples = []
    for index in np.linspace(0, len(pairs) - 1, min(_EXAMPLES, len(pairs))).round().astype(int):
        pair = pairs[index]
        picture = read_picture(pair.picture)
        masks = (labels.read(pair), predictor(pair.picture))
        panels = [picture, *(overlay(picture, mask, labels.palette) for mask in masks)]
        examples.append({"name": pair.picture.name, "panels": list(map(inline_picture, panels))})
    report(folder, metrics, "qd4v_dense", "segmentation", palette=labels.palette, examples=examples)
