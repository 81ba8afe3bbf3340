"""A detector's part in ``qd4v audit`` and ``qd4v suggest``."""

from collections.abc import Sequence
from functools import partial

import torch
from PIL import Image

from qd4v_core.data.decoding.images import read_image
from qd4v_core.models.bank import Bank
from qd4v_core.pipeline.coverage import GRID, Look, Regions
from qd4v_core.pipeline.ranking import Suspect, side_by_side
from qd4v_core.pipeline.task import Audit
from qd4v_dense.boxes import drawing
from qd4v_dense.boxes.faults import SHOWN, Faults, doubt_by_region, find_faults
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.config import bands_of
from qd4v_dense.det.task.inference import detect
from qd4v_dense.det.task.store import Detector

_PANEL_SIDE = 520
_TITLES = ("Labels", "Predicted out of fold", "The doubted labels (yellow) and predictions (red)")


def audit_boxes(
    detector: Detector,
    names: Sequence[str],
    truths: Sequence[GroundTruth],
    found: Sequence[Detections],
) -> Audit:
    rows = zip(names, truths, found, find_faults(found, truths, detector.classes), strict=True)
    suspects = [
        Suspect(name, faults.finding, partial(_draw, detector, truth, own, faults))
        for name, truth, own, faults in rows
    ]
    return Audit(suspects, _TITLES)


def _draw(detector: Detector, truth: GroundTruth, found: Detections, faults: Faults) -> Image.Image:
    image = read_image(truth.image, bands_of(detector.cfg))
    doubted = {drawing.MISSED: faults.labelled, drawing.FALSE: faults.predicted}
    panels = [
        drawing.draw_truth(image, truth, detector.classes),
        drawing.draw_detections(image, found, detector.classes, SHOWN),
        drawing.draw_plain(image, doubted),
    ]
    for panel in panels:
        panel.thumbnail((_PANEL_SIDE, _PANEL_SIDE))
    return side_by_side(panels)


@torch.no_grad()
def look_at(detector: Detector, bank: Bank, image: Image.Image) -> Look:
    model = detector.model
    regions = Regions(bank.rounded)
    found = detect(model, detector.cfg, image, compute=regions)
    calibrated = model.fusion.cpu().calibrated(found.branches)
    model.fusion.to(model.device)
    return regions.with_doubt(doubt_by_region(calibrated, image.size, GRID))
