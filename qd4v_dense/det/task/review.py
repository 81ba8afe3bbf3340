"""A detector's part in ``qd4v audit`` and ``qd4v suggest``."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from qd4v_core.data.decoding.images import read_image
from qd4v_core.models.caching import MapCache
from qd4v_core.pipeline.coverage import GRID, Look, regions_seen
from qd4v_core.pipeline.ranking import Suspect, side_by_side
from qd4v_dense.boxes import drawing
from qd4v_dense.boxes import faults as boxes
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.config import bands_of
from qd4v_dense.det.task.folds import cross_validate
from qd4v_dense.det.task.inference import detect
from qd4v_dense.det.task.launching import Launch
from qd4v_dense.det.task.preparation import Choices, prepare, try_a_step
from qd4v_dense.det.task.settings import keys_given, read_config
from qd4v_dense.det.task.store import load_detector
from qd4v_dense.det.task.training import settle, shorten_warm_up

_SHOWN = 520


class Auditor:
    """Making one checks the data, and calling it does the work."""

    titles = (
        "Labels",
        "Predicted out of fold",
        "The doubted labels (yellow) and predictions (red)",
    )

    def __init__(self, config: Path, options: Mapping[str, Any], device: torch.device) -> None:
        cfg = read_config(config, options)
        choices = Choices(keys_given(cfg, options, config, config))
        self.cfg = cfg = settle(cfg, Path(), Launch(), device)
        self.model, parts, self.splitter, *_ = prepare(cfg, config, choices)
        shorten_warm_up(cfg)
        try_a_step(cfg, config, self.model.to(device), parts.fit)
        self.folds = self.splitter.in_folds(parts.out_of_fold + parts.report)

    def __call__(self) -> list[Suspect]:
        found = cross_validate(self.cfg, self.model, self.folds, Launch()).fused
        truths = [truth for fold in self.folds for truth in fold.report]
        faults = boxes.find_faults(found, truths, self.cfg.QD4V.DATA.CLASSES)
        rows = zip(self.splitter.names(truths), truths, found, faults, strict=True)
        return [
            Suspect(name, own.finding, partial(self._draw, x, y, own)) for name, x, y, own in rows
        ]

    def _draw(self, truth: GroundTruth, found: Detections, faults: boxes.Faults) -> Image.Image:
        image, names = read_image(truth.image, bands_of(self.cfg)), self.cfg.QD4V.DATA.CLASSES
        doubted = {drawing.MISSED: faults.labelled, drawing.FALSE: faults.predicted}
        panels = [
            drawing.draw_truth(image, truth, names),
            drawing.draw_detections(image, found, names, boxes.SHOWN),
            drawing.draw_plain(image, doubted),
        ]
        for panel in panels:
            panel.thumbnail((_SHOWN, _SHOWN))
        return side_by_side(panels)


class Looker:
    def __init__(self, run: Path, device: torch.device) -> None:
        detector = load_detector(run)
        self.model, self.cfg = detector.model.to(device), detector.cfg
        self.data, self.bands = self.cfg.QD4V.DATA.ROOT or None, bands_of(self.cfg)
        self.cache = MapCache(self.model.backbone)

    @torch.no_grad()
    def __call__(self, image: Image.Image) -> Look:
        with self.cache.in_use(), regions_seen(self.model.backbone) as seen:
            outputs = detect(self.model, self.cfg, image, each=False).outputs
        calibrated = self.model.fusion.cpu().calibrated(outputs)
        self.model.fusion.to(self.model.device)
        doubt = boxes.doubt_by_region(calibrated, image.size, GRID)
        if len(seen) > 1:  # it went through in tiles
            return Look(torch.cat(seen)[:: len(seen)], doubt.mean().expand(GRID**2))
        return Look(seen[0], doubt)
