"""Runs a QDRCNN over images: whole or, if they are large, in tiles."""

import math
from collections.abc import Sequence
from functools import partial

from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from PIL import Image

from qd4v_core.data.decoding.images import read_image
from qd4v_core.models.features import Compute
from qd4v_core.parallel.lanes import side_by_side
from qd4v_core.parallel.prefetching import ahead
from qd4v_core.pipeline.task import Resources
from qd4v_core.progress import progress
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.config import bands_of, tiling_of
from qd4v_dense.det.data.schedule import resized
from qd4v_dense.det.data.views import model_input
from qd4v_dense.det.rcnn import PLAINLY, QDRCNN, Detected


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
    compute: Compute = PLAINLY,
) -> list[Detected]:
    """In one pass, with results on the CPU. The detector sees the images at this `size`."""
    inputs = [model_input(x, size or working_size(cfg, x.size), cfg.INPUT.FORMAT) for x in images]
    found = model.detect(inputs, each, compute)
    return [Detected(x.fused.cpu(), [own.cpu() for own in x.branches]) for x in found]


def detect_in_tiles(
    model: QDRCNN, cfg: CfgNode, image: Image.Image, each: bool, compute: Compute = PLAINLY
) -> Detected:
    tiling = tiling_of(cfg)
    tiles = tiling.tiles(image.size)
    parts = []
    for tile in progress(tiles, "Tiles"):
        (found,) = detect_whole(model, cfg, [image.crop(tile.box)], each, tile.seen_at, compute)
        parts.append([found.fused, *found.branches])
    fused, *branches = (tiling.merge(x, tiles, image.size) for x in zip(*parts, strict=True))
    return Detected(fused, branches)


def detect(
    model: QDRCNN, cfg: CfgNode, image: Image.Image, each: bool = True, compute: Compute = PLAINLY
) -> Detected:
    """`each` is as in `QDRCNN.detect`, and the model is in evaluation mode."""
    if tiling_of(cfg).cuts(image.size):
        return detect_in_tiles(model, cfg, image, each, compute)
    return detect_whole(model, cfg, [image], each, compute=compute)[0]


def detect_all(
    model: QDRCNN,
    cfg: CfgNode,
    truths: Sequence[GroundTruth],
    resources: Resources[Detected],
    each: bool = True,
) -> list[Detected]:
    """The processes share the images, and the first gets all that is found."""
    processes = resources.processes
    share = processes.share_of(truths)
    images = ahead(read_image(truth.image, bands_of(cfg)) for truth in share)
    work = partial(detect, model, cfg, each=each, compute=resources.bank.exact)
    with (
        processes.together(),
        inference_context(model),
        side_by_side(work, images, model.device, lambda x: math.prod(x.size)) as results,
    ):
        found = list(progress(results, "Detecting", len(share)))
    return [one for own in processes.send_to_first(found) for one in own]
