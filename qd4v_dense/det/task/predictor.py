"""Runs a stored detector on decoded images."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from PIL import Image

from qd4v_core.devices import images_at_once
from qd4v_core.settings import checked
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.det.config import bands_of, tiling_of
from qd4v_dense.det.task.crowding import CAP
from qd4v_dense.det.task.inference import detect_in_tiles, detect_whole, working_size
from qd4v_dense.det.task.scale import override_scale
from qd4v_dense.det.task.store import Detector
from qd4v_dense.inference.results import DetectionResult, Legend


class Predictor:
    """With no `min_score` it gives every box that AP counts. `best` is the score of the best F1."""

    def __init__(
        self,
        detector: Detector,
        tile: int | None = None,
        min_score: float | None = None,
        whole_scenes: bool | None = None,
    ) -> None:
        self.model, self.cfg, self.tile = detector.model.eval(), detector.cfg.clone(), tile
        self.least = checked("--min-score", min_score or 0, float, ge=0, le=1)
        self.best, self.bands = detector.record["fit"]["threshold"], bands_of(cfg := self.cfg)
        override_scale(cfg, detector.record, tile, whole_scenes)
        self.legend = Legend(
            detector.classes,
            keypoints=list(cfg.QD4V.DATA.KEYPOINTS) if cfg.MODEL.KEYPOINT_ON else [],
            masks=cfg.MODEL.MASK_ON,
            threshold=self.best if min_score is None else self.least,
        )

    def batch_size(self, size: tuple[int, int]) -> int:
        width, height = working_size(self.cfg, size)
        tiled = tiling_of(self.cfg).cuts(size)
        return images_at_once(
            max(width * height, size[0] * size[1]) if tiled else width * height, self.model.device
        )

    def __call__(self, images: Sequence[Image.Image]) -> list[DetectionResult]:
        """Only images of one size share a pass, as padding would change what is found."""
        alike = (list(own) for _, own in groupby(images, key=lambda image: image.size))
        found = (x for own in alike for x in self._detect(own))
        return [self._result(*pair) for pair in zip(images, found, strict=True)]

    def _detect(self, alike: list[Image.Image]) -> Iterator[Detections]:
        model, cfg, size = self.model, self.cfg, alike[0].size
        if tiling_of(cfg).cuts(size):
            yield from (detect_in_tiles(model, cfg, image, False).fused for image in alike)
            return
        for start in range(0, len(alike), count := self.batch_size(size)):
            yield from (
                x.fused for x in detect_whole(model, cfg, alike[start : start + count], False)
            )

    def _result(self, image: Image.Image, found: Detections) -> DetectionResult:
        shown = found.select(found.scores >= self.least)
        return DetectionResult(image, self.legend, shown, self._remark(image.size, found))

    def _remark(self, size: tuple[int, int], found: Detections) -> str:
        cap, tiles = self.cfg.TEST.DETECTIONS_PER_IMAGE, self.cfg.QD4V.TILES
        if tiling_of(self.cfg).cuts(size):
            if self.tile is not None:
                return ""
            return "are large, and were predicted in tiles. --tile 0 shrinks them instead."
        if int((found.scores >= max(self.best, self.least)).sum()) >= cap:
            return (
                f"have as many boxes as the detector gives for one, {cap}, so some may be missing. "
                f"Pass --tile, or train with a higher {CAP}."
            )
        if tiles.WHOLE_SCENES and max(size) > tiles.ABOVE > 0:
            return (
                "are much larger than the training images, and were resized as whole scenes. If "
                "they are mosaics at the training images' scale, pass --no-whole-scenes."
            )
        return ""
