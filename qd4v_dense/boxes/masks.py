"""Masks of single objects, which are kept within their boxes however large the image is."""

from collections.abc import Sequence

import numpy as np
import torch
from pycocotools import mask as coco_masks
from torch import Tensor

from qd4v_core.data.decoding.frames import Size
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.run_lengths import Bitmap, to_coco

MOST_PIXELS = 500_000_000  # in all the masks of an image, for them to be given at its size at once


def paste(found: Detections, size: Size) -> list[Bitmap]:
    """Each mask, stretched over its box and cut at a probability of a half, as Detectron2 does."""
    assert found.masks is not None
    pasted = []
    for chances, (x0, y0, x1, y1) in zip(found.masks.float(), found.boxes.tolist(), strict=True):
        left, across = _stretching(x0, x1, size[0], len(chances))
        top, down = _stretching(y0, y1, size[1], len(chances))
        pasted.append(Bitmap.of((down @ chances @ across.T >= 255 / 2).numpy(), left, top))
    return pasted


def ious(
    found: Sequence[Bitmap], labelled: Sequence[Bitmap], crowd: np.ndarray, size: Size
) -> np.ndarray:
    """Intersection over union or, with a crowd, over the detection's own area."""
    if not (found and labelled):
        return np.zeros((len(found), len(labelled)))
    encoded = ([to_coco(x, size) for x in masks] for masks in (found, labelled))
    return coco_masks.iou(*encoded, crowd.astype(np.uint8))


def _stretching(start: float, end: float, pixels: int, side: int) -> tuple[int, Tensor]:
    """Along one axis: the first pixel, and the bilinear weights (pixels from there, side)."""
    first, last = max(0, int(start) - 1), min(pixels, int(end) + 2)
    centres = torch.arange(first, max(first, last)) + 0.5
    places = (centres - start) * (side / max(end - start, 1e-6)) - 0.5
    return first, (1 - (places[:, None] - torch.arange(side)).abs()).clamp(min=0)
