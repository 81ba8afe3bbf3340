"""Runs a stored detector on decoded images."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from PIL import Image

from qd4v_core.devices import images_at_once
from qd4v_core.prediction.results import Legend
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.prelabels.origin import origin_of
from qd4v_dense.det.config import bands_of, tiling_of
from qd4v_dense.det.task.inference import detect_in_tiles, detect_whole, working_size
from qd4v_dense.det.task.scale import at_scale
from qd4v_dense.det.task.store import Detector
from qd4v_dense.inference.detectors import Detecting, Limits


class Predictor(Detecting):
    def __init__(self, detector: Detector, device: torch.device, flags: Mapping[str, Any]) -> None:
        self.model = detector.model.to(device).eval()
        cfg = at_scale(detector.cfg, detector.record, flags.get("tile"), flags.get("whole_scenes"))
        self.cfg = cfg
        legend = Legend(
            detector.classes,
            keypoints=list(cfg.QD4V.DATA.KEYPOINTS) if cfg.MODEL.KEYPOINT_ON else [],
            masks=cfg.MODEL.MASK_ON,
            threshold=detector.record["fit"]["threshold"],
        )
        tiling = tiling_of(cfg)
        limits = Limits(
            most_objects=cfg.TEST.DETECTIONS_PER_IMAGE,
            tiled_above=max(tiling.side, tiling.above),
            shrunk_above=cfg.QD4V.TILES.ABOVE if cfg.QD4V.TILES.WHOLE_SCENES else 0,
        )
        origin = origin_of(cfg.QD4V.DATA.ROOT, detector.record)
        super().__init__(legend, bands_of(cfg), origin, limits, flags)

    def batch_size(self, size: tuple[int, int]) -> int:
        width, height = working_size(self.cfg, size)
        tiled = tiling_of(self.cfg).cuts(size)
        return images_at_once(
            max(width * height, size[0] * size[1]) if tiled else width * height, self.model.device
        )

    def detect(self, images: Sequence[Image.Image]) -> Iterator[Detections]:
        """Only images of one size share a pass, as padding would change what is found."""
        for size, group in groupby(images, key=lambda image: image.size):
            alike = list(group)
            if tiling_of(self.cfg).cuts(size):
                for image in alike:
                    yield detect_in_tiles(self.model, self.cfg, image, False).fused
                continue
            count = self.batch_size(size)
            for start in range(0, len(alike), count):
                batch = alike[start : start + count]
                yield from (x.fused for x in detect_whole(self.model, self.cfg, batch, False))
