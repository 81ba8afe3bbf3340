"""A detector's part in ``qd4v export``."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from qd4v_core.data.decoding.images import read_image
from qd4v_core.exporting.loops import MARKS
from qd4v_core.exporting.runtime import INPUT, Outputs
from qd4v_dense.boxes.precision import Ranking
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.task.graphs import InTiles, Plain
from qd4v_dense.det.task.predictor import Predictor
from qd4v_dense.det.task.store import Detector
from qd4v_dense.inference.detectors import detections_of

_COMPARED, _TOLERANCE = 10, 0.05  # the best scores, and their median error


class ExportedDetector:
    """With the flag ``small``, the detector has one branch and no refiner."""

    def __init__(self, detector: Detector, flags: Mapping[str, Any]) -> None:
        model, small = detector.model, flags.get("small", False)
        model.precision, model.backbone.extractor.int8 = "float32", False
        flags = {**flags, "tile": 0} if small else flags
        self.predictor = Predictor(detector, torch.device("cpu"), flags)
        cfg = self.predictor.cfg
        self.module: nn.Module = (Plain if small else InTiles)(copy.deepcopy(model), cfg)
        self.metadata: Mapping[str, object] = self.predictor.metadata()
        sides, objects = {1: "height", 2: "width"}, {0: "objects"}
        axes = {INPUT: sides, **dict.fromkeys(("boxes", "scores", "labels"), objects)}
        if model.gives_masks and not small:
            axes["masks"] = {**objects, **sides}
        if cfg.MODEL.KEYPOINT_ON:
            axes["keypoints"] = objects
        if model.gives_masks:
            axes["box_masks"] = objects
        marks = {} if small else {name: {0: name} for name in MARKS}
        self.axes: Mapping[str, Mapping[int, str]] = axes | marks

    def agrees(self, image: Image.Image, outputs: Outputs) -> bool:
        (wanted,) = self.predictor([image])
        ours, theirs = (
            np.pad(x, (0, _COMPARED))[:_COMPARED] for x in (outputs["scores"], wanted.scores)
        )
        return bool(np.median(np.abs(ours - theirs)) <= _TOLERANCE)

    def read(self, data: object, truth: GroundTruth) -> Image.Image:
        return read_image(truth.image, self.predictor.bands)

    def score(self, data: object, truths: Sequence[GroundTruth], each: Iterable[Outputs]) -> float:
        found = [detections_of(outputs) for outputs in each]
        classes = len(self.predictor.legend.classes)
        return float(Ranking(found, truths, classes, self.predictor.cfg.QD4V.DATA.RULE).means()[0])
