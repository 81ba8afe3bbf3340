"""Runs a QDRCNN over images: whole or, if they are large, in tiles."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from PIL import Image

from qd4v_core.data.decoding.images import read_image
from qd4v_core.models.caching import MapCache
from qd4v_core.parallel.prefetching import ahead
from qd4v_core.progress import progress
from qd4v_dense.boxes.shape_votes import Vote
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.det.config import bands_of, tiling_of
from qd4v_dense.det.data.schedule import resized
from qd4v_dense.det.data.views import model_input
from qd4v_dense.det.rcnn import QDRCNN, Found


class Detected(NamedTuple):
    """For each image, the fused objects, and each branch's own. Images that a fusion is fitted
    on also have `votes` on some of their objects.
    """

    fused: list[Detections]
    outputs: list[list[Detections]]
    votes: Sequence[Vote] = ()

    def by_name(self, branches: Sequence[str]) -> dict[str, Sequence[Detections]]:
        each = zip(branches, zip(*self.outputs, strict=True), strict=True)
        return {**dict(each), "fused": self.fused}


def working_size(cfg: CfgNode, size: tuple[int, int]) -> tuple[int, int]:
    """At which an image that is not cut into tiles is seen."""
    usual = resized(size, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)
    return tiling_of(cfg).at_learnt_scale(size, usual)


def detect_whole(
    model: QDRCNN,
    cfg: CfgNode,
    images: Sequence[Image.Image],
    each: bool,
    size: tuple[int, int] | None = None,
) -> list[Found]:
    """In one pass, with results on the CPU. The detector sees the images at this `size`."""
    inputs = [model_input(x, size or working_size(cfg, x.size), cfg.INPUT.FORMAT) for x in images]
    return [Found(x.cpu(), [one.cpu() for one in own]) for x, own in model.detect(inputs, each)]


def detect_in_tiles(model: QDRCNN, cfg: CfgNode, image: Image.Image, each: bool) -> Found:
    tiles, parts = (tiling := tiling_of(cfg)).tiles(image.size), []
    for tile in progress(tiles, "Tiles"):
        ((fused, outputs),) = detect_whole(model, cfg, [image.crop(tile.box)], each, tile.seen_at)
        parts.append([fused, *outputs])
    fused, *outputs = (tiling.merge(x, tiles, image.size) for x in zip(*parts, strict=True))
    return Found(fused, outputs)


def detect(model: QDRCNN, cfg: CfgNode, image: Image.Image, each: bool = True) -> Found:
    """Without `each`, the branches' own objects have no masks or keypoints."""
    with inference_context(model):
        if tiling_of(cfg).cuts(image.size):
            return detect_in_tiles(model, cfg, image, each)
        return detect_whole(model, cfg, [image], each)[0]


def detect_all(model: QDRCNN, cfg: CfgNode, images: Sequence[Path], each: bool = True) -> Detected:
    """For images that may be seen again, whose frozen maps the cache keeps."""
    read = ahead(read_image(path, bands_of(cfg)) for path in images)
    with MapCache(model.backbone).in_use(exact=True):
        results = [
            detect(model, cfg, image, each) for image in progress(read, "Detecting", len(images))
        ]
    return Detected([fused for fused, _ in results], [outputs for _, outputs in results])
