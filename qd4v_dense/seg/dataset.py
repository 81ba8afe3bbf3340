"""Pictures and masks as an mmsegmentation data set, read through QD4V's own readers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmengine.dataset import BaseDataset
from mmseg.registry import DATASETS, TRANSFORMS
from PIL import Image

from qd4v_dense.labels import Labels
from qd4v_dense.layouts import Layout, Pair
from qd4v_dense.masks import default_palette
from qd4v_dense.splits import SPLITS
from qd4v_pretrain.errors import InputError, require
from qd4v_pretrain.images import read_picture
from qd4v_pretrain.text_files import read_lines

PARTS = ("fit", "held_out", "report")
SETTINGS = [entry.name for entry in (*fields(Layout), *fields(Labels))]


def describe(settings: Mapping[str, Any]) -> tuple[Layout, Labels]:
    """What a config's ``dataset`` section says, with the classes and palette filled in."""
    given = {key: value for key, value in settings.items() if value is not None}
    if "root" not in given:
        raise InputError("No data set is named. Pass --data, or set dataset.root.")
    layout = Layout(**{f.name: given[f.name] for f in fields(Layout) if f.name in given})
    if "classes" not in given:
        layout.folders()
        listing = Path(layout.root) / "classes.txt"
        if not listing.is_file():
            raise InputError(
                f"{listing} does not exist. Write one class name on each line, in the order of "
                "the values in the masks, or pass a config that sets dataset.classes."
            )
        given["classes"] = read_lines(listing)
    for key in ("classes", "palette", "mask_values"):
        value = given.get(key, [])
        require(isinstance(value, list | tuple), f"dataset.{key}", value, "a list")
    given.setdefault("palette", default_palette(len(given["classes"])))
    return layout, Labels(**{f.name: given[f.name] for f in fields(Labels) if f.name in given})


@DATASETS.register_module()
class QDSegDataset(BaseDataset):
    """One part of a data set.

    Args:
        part: ``'fit'``, ``'held_out'`` or ``'report'``, or a whole split by its name.
        settings: The keys of a config's ``dataset`` section.
    """

    def __init__(
        self,
        part: str,
        pipeline: Sequence[Mapping[str, Any]] = (),
        lazy_init: bool = False,
        **settings: Any,
    ) -> None:
        require(part in PARTS + SPLITS, "dataset.part", part, f"one of {PARTS + SPLITS}")
        for key in settings:
            require(key in SETTINGS, "dataset", key, f"a key among {SETTINGS}")
        self.part = part
        self.layout, self.labels = describe(settings)
        super().__init__(
            metainfo={"classes": list(self.labels.classes), "palette": list(self.labels.palette)},
            pipeline=list(pipeline),
            test_mode=part != "fit",
            lazy_init=lazy_init,
        )

    def load_data_list(self) -> list[dict[str, Any]]:
        whole = self.part in SPLITS
        pairs = self.layout.pairs(self.part) if whole else getattr(self.layout.parts(), self.part)
        return [{"img_path": str(pair.picture), "seg_map_path": str(pair.mask)} for pair in pairs]

    def prepare_data(self, idx: int) -> Any:
        return self.pipeline({**self.get_data_info(idx), "labels": self.labels, "seg_fields": []})


@TRANSFORMS.register_module()
class QDLoadPicture(BaseTransform):
    """In place of ``LoadImageFromFile``: upright, and BGR as mmsegmentation's transforms expect."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        picture = read_picture(results["img_path"])
        shape = (picture.height, picture.width)
        pixels = np.frombuffer(bytearray(picture.tobytes("raw", "BGR")), np.uint8)
        return {**results, "img": pixels.reshape(*shape, 3), "img_shape": shape, "ori_shape": shape}


@TRANSFORMS.register_module()
class QDLoadMask(BaseTransform):
    """In place of ``LoadAnnotations``, for a `QDSegDataset`. Passes on a picture with no mask."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        if "seg_map_path" not in results:
            return results
        pair = Pair(Path(results["img_path"]), Path(results["seg_map_path"]))
        return {**results, "gt_seg_map": results["labels"].read(pair), "seg_fields": ["gt_seg_map"]}


@TRANSFORMS.register_module()
class QDLimitSize(BaseTransform):
    """Shrinks a picture, and its mask if loaded, whose longer side is above `max_side`."""

    def __init__(self, max_side: int) -> None:
        require(isinstance(max_side, int) and max_side > 0, "max_side", max_side, "above zero")
        self.max_side = max_side

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        height, width = results["img"].shape[:2]
        scale = self.max_side / max(height, width)
        if scale >= 1:
            return results
        size = (max(1, round(width * scale)), max(1, round(height * scale)))
        filters = {"img": Image.Resampling.BILINEAR, "gt_seg_map": Image.Resampling.NEAREST}
        for key in filters.keys() & results.keys():
            results[key] = np.array(Image.fromarray(results[key]).resize(size, filters[key]))
        return {**results, "img_shape": size[::-1]}
