"""Runs a QDRCNN over image files."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from PIL import Image

from qd4v_dense.data.boxes.records import Detections
from qd4v_dense.det.commands.views import model_input
from qd4v_dense.det.config import bands_of
from qd4v_dense.det.rcnn import QDRCNN, as_detections
from qd4v_pretrain.core.progress import progress
from qd4v_pretrain.data.decoding.images import read_image


@torch.no_grad()
def detect(model: QDRCNN, cfg: CfgNode, image: Image.Image) -> tuple[Detections, list[Detections]]:
    """The fused boxes and each branch's, on the CPU."""
    entry = model_input(image, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST, cfg.INPUT.FORMAT)
    with inference_context(model), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.meshgrid")
        (result,) = model([entry])
    fused, *outputs = (as_detections(x).cpu() for x in (result["instances"], *result["outputs"]))
    return fused, outputs


def detect_all(
    model: QDRCNN, cfg: CfgNode, images: Sequence[Path]
) -> tuple[list[Detections], list[list[Detections]]]:
    read = (read_image(path, bands_of(cfg)) for path in progress(images, "Detecting"))
    results = [detect(model, cfg, image) for image in read]
    return [fused for fused, _ in results], [outputs for _, outputs in results]
