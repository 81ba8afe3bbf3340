"""Runs a QDRCNN over images: whole or, if they are large, in tiles."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from PIL import Image

from qd4v_dense.data.boxes.records import Detections
from qd4v_dense.det.config import bands_of, tiling_of
from qd4v_dense.det.data.schedule import resized
from qd4v_dense.det.data.views import model_input
from qd4v_dense.det.rcnn import QDRCNN, Found
from qd4v_pretrain.core.progress import progress
from qd4v_pretrain.data.decoding.images import read_image


def detect(model: QDRCNN, cfg: CfgNode, image: Image.Image, each: bool = True) -> Found:
    """On the CPU. Without `each`, the branches' own objects have no masks or keypoints."""

    def once(seen: Image.Image, size: tuple[int, int]) -> list[Detections]:
        (found,) = model.detect([model_input(seen, size, cfg.INPUT.FORMAT)], each)
        return [x.cpu() for x in (found.fused, *found.outputs)]

    with inference_context(model), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.meshgrid")
        if (tiling := tiling_of(cfg)).cuts(image.size):
            tiles = tiling.tiles(image.size)
            parts = [once(image.crop(x.box), x.seen_at) for x in progress(tiles, "Tiles")]
            fused, *outputs = (tiling.merge(x, tiles, image.size) for x in zip(*parts, strict=True))
        else:
            size = resized(image.size, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)
            fused, *outputs = once(image, size)
    return Found(fused, outputs)


def detect_all(
    model: QDRCNN, cfg: CfgNode, images: Sequence[Path], each: bool = True
) -> tuple[list[Detections], list[list[Detections]]]:
    read = (read_image(path, bands_of(cfg)) for path in progress(images, "Detecting"))
    results = [detect(model, cfg, image, each) for image in read]
    return [fused for fused, _ in results], [outputs for _, outputs in results]
