"""A segmenter's part in ``qd4v audit`` and ``qd4v suggest``."""

import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from qd4v_core.data.decoding.bands import bands_in
from qd4v_core.data.decoding.images import read_image
from qd4v_core.models.caching import MapCache
from qd4v_core.parallel.processes import Processes
from qd4v_core.pipeline.coverage import GRID, Look, disagreement, regions_seen
from qd4v_core.pipeline.ranking import Suspect, side_by_side
from qd4v_core.progress import progress
from qd4v_dense.boxes.drawing import draw_caption
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.data.masks.overlays import mistakes, overlay, overlay_legend
from qd4v_dense.pixels import faults as masks
from qd4v_dense.pixels.task.config import read_config
from qd4v_dense.pixels.task.folds import fit_each_fold, with_labels_held_out
from qd4v_dense.pixels.task.predictor import Predictor
from qd4v_dense.pixels.task.preparation import prepare
from qd4v_dense.pixels.task.store import Segmenter, load_segmenter
from qd4v_dense.seg.fitting import is_linear

_SHOWN, _MOST_PIXELS = 420, 1 << 21


class Auditor:
    """Making one checks the data, and calling it does the work."""

    titles = (
        "Labels",
        "Predicted out of fold",
        "Missed (yellow) and false (red) pixels of one class, and other differences (violet)",
    )

    def __init__(self, config: Path, options: Mapping[str, Any], device: torch.device) -> None:
        written = read_config(config, options)
        with tempfile.TemporaryDirectory() as scratch:
            run, flags = Path(scratch, "run"), {"overwrite": False, "resume": False}
            setup = prepare(written, config, run, Processes(device), **flags)
        self.segmenter = Segmenter(setup.model.to(device), setup.cfg, {})
        self.legend = overlay_legend(self.segmenter.labels.classes, self.segmenter.labels.palette)
        self.splitter, splits = setup.found.splitter, setup.found.splits
        folds = self.splitter.in_folds([pair for own in splits.values() for pair in own])
        self.folds = with_labels_held_out(folds, setup.blank, self.splitter)
        self.found = setup.found  # held open, or each fold's data loaders would list it again
        self.bands = bands_in(setup.cfg.dataset)

    def __call__(self) -> list[Suspect]:
        model, labels = self.segmenter.model, self.segmenter.labels
        predictor, pairs, each = Predictor(self.segmenter), [], []
        with MapCache(model.backbone).in_use():
            for fold in fit_each_fold(self.segmenter.cfg, model, self.folds):
                for pair in progress(fold.report, "Predicting the fold"):
                    (result,) = predictor([read_image(pair.image, self.bands)])
                    each.append(masks.shrunk(labels.read(pair), result.mask, result.confidence))
                pairs += fold.report
        findings = masks.find_faults(each, labels.classes)
        rows = zip(self.splitter.names(pairs), findings, pairs, each, strict=True)
        return [Suspect(name, own, partial(self._draw, x, y)) for name, own, x, y in rows]

    def _draw(self, pair: Pair, compared: masks.Compared) -> Image.Image:
        (image := read_image(pair.image, self.bands)).thumbnail((_SHOWN, _SHOWN))
        truth, found, labels = compared.truth, compared.found, self.segmenter.labels
        panels = [overlay(image, mask, labels.palette, labels.classes) for mask in (truth, found)]
        return side_by_side([*panels, draw_caption(*mistakes(image, truth, found, labels.classes))])


class Looker:
    def __init__(self, run: Path, device: torch.device) -> None:
        segmenter = load_segmenter(run)
        self.model, self.predictor = segmenter.model.to(device), Predictor(segmenter)
        self.data, self.bands = segmenter.cfg.dataset.root, self.predictor.bands
        self.cache = MapCache(self.model.backbone)

    @torch.no_grad()
    def __call__(self, image: Image.Image) -> Look:
        packed = self.predictor.pack(image)
        inputs = self.model.data_preprocessor(packed, False)["inputs"]
        if (scale := np.sqrt(_MOST_PIXELS / inputs.shape[2:].numel())) < 1:
            inputs = F.interpolate(inputs, scale_factor=scale, mode="area")
        with self.cache.in_use(is_linear(self.model)), regions_seen(self.model.backbone) as seen:
            each = [
                logits[0, :, ::4, ::4].softmax(dim=0) for _, logits in self.model.logits(inputs)
            ]
        doubt = disagreement(torch.stack(each)).cpu()
        if len(seen) > 1:  # it went through in windows
            return Look(torch.cat(seen)[:: len(seen)], doubt.mean().expand(GRID**2))
        return Look(seen[0], F.adaptive_avg_pool2d(doubt[None], GRID).flatten())
