"""Published data sets that come with no list of classes, and how each is recognised."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from qd4v_pretrain.reading.tree import Tree
from qd4v_pretrain.reading.words import SPLITS

_CITYSCAPES = {
    **{7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole"},
    **{19: "traffic light", 20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky"},
    **{24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train"},
    **{32: "motorcycle", 33: "bicycle"},
}
_CAMVID = (
    *("sky", "building", "pole", "road", "pavement", "tree", "sign", "fence", "car"),
    *("pedestrian", "bicyclist"),
)
_VOC = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair"),
    *("cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)


@dataclass(frozen=True)
class Known:
    """`classes` is by mask value. People copy some layouts for data of their own, so the classes
    are taken only if the masks hold the value `sign`.
    """

    name: str
    classes: Mapping[int, str]
    ignore_index: int | str
    sign: int | None = None
    splits: Sequence[str] = SPLITS
    layout: Mapping[str, Any] = field(default_factory=dict)


def recognise(tree: Tree) -> Known | None:
    pictures, masks = tree.pictures_and_masks()
    labelled = ("train", "val")  # their test splits' labels are not public
    for suffix in ("_gtFine_labelIds", "_gtFine_labelTrainIds"):
        if any(file.path.stem.endswith(suffix) for file in masks):
            classes = dict(enumerate(_CITYSCAPES.values())) if "Train" in suffix else _CITYSCAPES
            layout = {"picture_suffix": "_leftImg8bit", "mask_suffix": suffix}
            return Known("Cityscapes", classes, "others", None, labelled, layout)
    if any(file.path.name.startswith(("ADE_train_", "ADE_val_")) for file in pictures):
        return Known("ADE20k", {value: str(value) for value in range(1, 151)}, 0, None, labelled)
    homes = {file.place.home.resolve() for file in {x.place.home: x for x in masks}.values()}
    if any(home.name == "trainannot" for home in homes):
        return Known("CamVid", dict(enumerate(_CAMVID)), 11, sign=11)
    if any(home.parent.name in ("VOC2007", "VOC2012") for home in homes):
        return Known("Pascal VOC", dict(enumerate(_VOC)), 255, sign=20)
    return None
