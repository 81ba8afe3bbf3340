"""Runs a stored detector on decoded images."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from detectron2.config import CfgNode
from PIL import Image

from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.det.commands.crowding import CAP
from qd4v_dense.det.commands.inference import detect_in_tiles, detect_whole, working_size
from qd4v_dense.det.commands.store import Detector
from qd4v_dense.det.config import bands_of, tiling_of
from qd4v_dense.inference.results import DetectionResult, Legend
from qd4v_pretrain.core.devices import images_at_once
from qd4v_pretrain.core.errors import require
from qd4v_pretrain.core.settings import checked

_LEAST_TILE = 64


class Predictor:
    """With no `min_score` it gives every box that AP counts. `best` is the score of the best F1."""

    def __init__(
        self, detector: Detector, tile: int | None = None, min_score: float | None = None
    ) -> None:
        self.model, self.cfg, self.tile = detector.model.eval(), detector.cfg.clone(), tile
        self.least = checked("--min-score", min_score or 0, float, ge=0, le=1)
        self.best, self.bands = detector.record["fit"]["threshold"], bands_of(cfg := self.cfg)
        if tile is not None:
            _use_tiles(cfg, tile)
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
        cap, remark = self.cfg.TEST.DETECTIONS_PER_IMAGE, ""
        if tiling_of(self.cfg).cuts(image.size):
            if self.tile is None:
                remark = "are large, and were predicted in tiles. --tile 0 shrinks them instead."
        elif int((found.scores >= max(self.best, self.least)).sum()) >= cap:
            remark = (
                f"have as many boxes as the detector gives for one, {cap}, so some may be missing. "
                f"Pass --tile, or train with a higher {CAP}."
            )
        return DetectionResult(image, self.legend, found.select(found.scores >= self.least), remark)


def _use_tiles(cfg: CfgNode, side: int) -> None:
    """A run that knows how large its objects were sees them so. Others see a tile as an image."""
    valid = type(side) is int and (side == 0 or side >= _LEAST_TILE)
    require(valid, "--tile", side, f"{_LEAST_TILE} or more, or 0 for no tiles")
    tiles = cfg.QD4V.TILES
    if side and not tiles.SIDE:
        tiles.ZOOM = min(cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST) / side
    tiles.SIDE, tiles.ABOVE = side, 0
