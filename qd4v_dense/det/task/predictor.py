"""Runs a stored detector on decoded images."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from PIL import Image

from qd4v_core.devices import images_at_once
from qd4v_core.parallel.lanes import images_per_turn, side_by_side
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
            masks=self.model.gives_masks,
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
        return images_per_turn(self._pixels(size), self.model.device)

    def _pixels(self, size: tuple[int, int]) -> int:
        seen = math.prod(working_size(self.cfg, size))
        return max(seen, math.prod(size)) if tiling_of(self.cfg).cuts(size) else seen

    def detect(self, images: Sequence[Image.Image]) -> Iterator[Detections]:
        passes, device = self._passes(images), self.model.device
        with side_by_side(self._find, passes, device, lambda x: self._pixels(x[0].size)) as found:
            return iter([own for batch in found for own in batch])

    def _passes(self, images: Sequence[Image.Image]) -> Iterator[list[Image.Image]]:
        """Only images of one size share a pass, as padding would change what is found."""
        for size, group in groupby(images, key=lambda image: image.size):
            alike, count = list(group), 1
            if not tiling_of(self.cfg).cuts(size):
                count = images_at_once(self._pixels(size), self.model.device)
            yield from (alike[start : start + count] for start in range(0, len(alike), count))

    def _find(self, images: Sequence[Image.Image]) -> list[Detections]:
        if tiling_of(self.cfg).cuts(images[0].size):
            return [detect_in_tiles(self.model, self.cfg, images[0], False).fused]
        return [own.fused for own in detect_whole(self.model, self.cfg, images, False)]
