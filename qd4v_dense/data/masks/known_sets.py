"""Published data sets whose classes are known, and how each is recognised."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qd4v_core.data.decoding.texts import read_lines
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.finding.words import SPLITS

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
# Of each class's synonyms in objectInfo150.txt, the one that mmsegmentation calls it by.
_ADE20K = (
    *("wall", "building", "sky", "floor", "tree", "ceiling", "road", "bed", "windowpane", "grass"),
    *("cabinet", "sidewalk", "person", "earth", "door", "table", "mountain", "plant", "curtain"),
    *("chair", "car", "water", "painting", "sofa", "shelf", "house", "sea", "mirror", "rug"),
    *("field", "armchair", "seat", "fence", "desk", "rock", "wardrobe", "lamp", "bathtub"),
    *("railing", "cushion", "base", "box", "column", "signboard", "chest of drawers", "counter"),
    *("sand", "sink", "skyscraper", "fireplace", "refrigerator", "grandstand", "path", "stairs"),
    *("runway", "case", "pool table", "pillow", "screen door", "stairway", "river", "bridge"),
    *("bookcase", "blind", "coffee table", "toilet", "flower", "book", "hill", "bench"),
    *("countertop", "stove", "palm", "kitchen island", "computer", "swivel chair", "boat", "bar"),
    *("arcade machine", "hovel", "bus", "towel", "light", "truck", "tower", "chandelier", "awning"),
    *("streetlight", "booth", "television receiver", "airplane", "dirt track", "apparel", "pole"),
    *("land", "bannister", "escalator", "ottoman", "bottle", "buffet", "poster", "stage", "van"),
    *("ship", "fountain", "conveyer belt", "canopy", "washer", "plaything", "swimming pool"),
    *("stool", "barrel", "basket", "waterfall", "tent", "bag", "minibike", "cradle", "oven"),
    *("ball", "food", "step", "tank", "trade name", "microwave", "pot", "animal", "bicycle"),
    *("lake", "dishwasher", "screen", "blanket", "sculpture", "hood", "sconce", "vase"),
    *("traffic light", "tray", "ashcan", "fan", "pier", "crt screen", "plate", "monitor"),
    *("bulletin board", "shower", "radiator", "glass", "clock", "flag"),
)


@dataclass(frozen=True)
class Known:
    """`classes` is by mask value. People copy these layouts for data of their own, so the classes
    apply only to masks that they `fit`.

    `sign` is a value that the masks must hold. `certain` says that the data set's own files name
    the classes, so that masks which show only a few of them fit too.
    """

    name: str
    classes: Mapping[int, str]
    ignore_index: int | str
    sign: int | None = None
    splits: Sequence[str] = SPLITS
    layout: Mapping[str, Any] = field(default_factory=dict)
    certain: bool = False

    def fits(self, found_values: set[int]) -> bool:
        """Whether masks that hold these values are this data set's, or a part of it."""
        if self.ignore_index != "others" and found_values - {*self.classes, self.ignore_index}:
            return False
        if self.certain or self.sign is not None:
            return self.certain or self.sign in found_values
        # A few street scenes or rooms show classes from all over the list. A user's own classes
        # are its first numbers, with no gap, or are stretched to 255 to be seen.
        last = max(self.classes)
        numbers = found_values - {255}
        shown = numbers & set(self.classes)
        if len(shown) < 2 or 2 * max(shown) < last or max(numbers) > 2 * last:
            return False
        return max(shown) == last or not numbers >= set(range(1, max(numbers)))


def recognise(tree: Tree) -> Known | None:
    images, masks = tree.images_and_masks()
    labelled = ("train", "val")  # their test splits' labels are not public
    for suffix in ("_gtFine_labelIds", "_gtFine_labelTrainIds"):
        if any(file.path.stem.endswith(suffix) for file in masks):
            classes = dict(enumerate(_CITYSCAPES.values())) if "Train" in suffix else _CITYSCAPES
            layout = {"image_suffix": "_leftImg8bit", "mask_suffix": suffix}
            return Known("Cityscapes", classes, "others", None, labelled, layout)
    if any(file.path.name.startswith(("ADE_train_", "ADE_val_")) for file in images):
        listed = next(map(_read_object_info, tree.named(r"objectInfo150\.txt")), None)
        classes = listed or dict(enumerate(_ADE20K, 1))
        return Known("ADE20k", classes, 0, None, labelled, certain=bool(listed))
    homes = {file.place.home.resolve() for file in {x.place.home: x for x in masks}.values()}
    if any(home.name == "trainannot" for home in homes):
        return Known("CamVid", dict(enumerate(_CAMVID)), 11, sign=11)
    if any(home.parent.name in ("VOC2007", "VOC2012") for home in homes):
        return Known("Pascal VOC", dict(enumerate(_VOC)), 255, sign=20)
    return None


def _read_object_info(path: Path) -> dict[int, str]:
    """A row is a class's value, three statistics and its synonyms. The class takes its usual name
    if that is among them, and otherwise the first.
    """
    usual = dict(enumerate(_ADE20K, 1))
    classes = dict[int, str]()
    for line in read_lines(path):
        if row := re.fullmatch(r"(\d{1,3})\s+(?:[\d.]+\s+){3}(.+)", line.strip()):
            value = int(row[1])
            synonyms = [x.strip() for x in re.split("[,;]", row[2])]
            name = usual[value] if usual.get(value) in synonyms else synonyms[0]
            classes[value] = f"{name} ({value})" if name in classes.values() else name
    return classes
