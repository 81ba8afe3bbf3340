"""Pipeline steps that read images and masks through QD4V's own readers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS
from PIL import Image

from qd4v_core.data.decoding.bands import Bands, ValueRange, in_range, require_bands
from qd4v_core.data.decoding.images import read_image
from qd4v_core.settings import checked
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.data.sizing import Sizing
from qd4v_dense.pixels.views import SizeLimit


@TRANSFORMS.register_module()
class QDLoadImage(BaseTransform):
    """In place of ``LoadImageFromFile``: upright, and BGR as mmsegmentation's transforms expect.

    Args:
        bands: The three bands to take as red, green and blue, counted from 1.
        value_range: The values of black and white in images of more than 8 bits.
    """

    def __init__(self, bands: Bands | None = None, value_range: ValueRange | None = None) -> None:
        require_bands("bands", bands)
        self.bands = in_range(bands, value_range)

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        return {**results, **as_loaded(read_image(results["img_path"], self.bands))}


def as_loaded(image: Image.Image) -> dict[str, Any]:
    """An RGB image, as a pipeline has it after its first step."""
    shape = (image.height, image.width)
    pixels = np.frombuffer(bytearray(image.tobytes("raw", "BGR")), np.uint8)
    return {"img": pixels.reshape(*shape, 3), "img_shape": shape, "ori_shape": shape}


@TRANSFORMS.register_module()
class QDLoadMask(BaseTransform):
    """In place of ``LoadAnnotations``, for a `QDSegDataset`. Passes on an image with no mask."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        if "seg_map_path" not in results:
            return results
        pair = Pair(Path(results["img_path"]), Path(results["seg_map_path"]), results["shapes"])
        return {**results, "gt_seg_map": results["labels"].read(pair), "seg_fields": ["gt_seg_map"]}


@TRANSFORMS.register_module()
class QDLimitSize(BaseTransform):
    """Resizes an image, and its mask if loaded, to the scale that a run learns.

    Args:
        max_side: The most that the usual training image's longer side is seen at.
        learnt: The fields of `Sizing`, which ``qd4v train-seg`` fills in from the training images.
            Without them, each image is shrunk to `max_side` if it is larger.
    """

    def __init__(self, max_side: int, learnt: Mapping[str, Any] | None = None) -> None:
        max_side = checked("max_side", max_side, int, gt=0)
        self.limit = SizeLimit(max_side, Sizing(**learnt) if learnt else None)

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        height, width = results["img"].shape[:2]
        if (size := self.limit.size_for((width, height))) == (width, height):
            return results
        filters = {"img": Image.Resampling.BILINEAR, "gt_seg_map": Image.Resampling.NEAREST}
        for key in filters.keys() & results.keys():
            results[key] = np.array(Image.fromarray(results[key]).resize(size, filters[key]))
        return {**results, "img_shape": size[::-1]}
