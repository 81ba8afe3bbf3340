"""Reads the data sets that ``DATASETS.TRAIN`` and ``DATASETS.TEST`` name, from the catalog."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from qd4v_core.errors import InputError, did_you_mean, require
from qd4v_core.progress import log
from qd4v_dense.data.boxes.layouts import BoxData
from qd4v_dense.data.boxes.objects import as_objects
from qd4v_dense.data.boxes.records import Box, Labelled, class_name, parsing, stated_size
from qd4v_dense.data.formats import coco

REGISTERED = "registered"


def read_registered(cfg: CfgNode) -> BoxData:
    """Of two names in ``DATASETS.TEST``, the first is held out and the second is reported on."""
    train, others = list(cfg.DATASETS.TRAIN), list(cfg.DATASETS.TEST)
    require(len(others) <= 2, "DATASETS.TEST", others, "one name, or two: val and then test")
    names = {"train": train, **dict(zip(("val", "test"), ([x] for x in others), strict=False))}
    splits = {
        split: [item for name in own for item in _read(name)]
        for split, own in names.items()
        if split in cfg.QD4V.DATA.SPLITS
    }
    log.info(f"Reading the registered data sets {', '.join([*train, *others])}.")
    rule = "voc07" if MetadataCatalog.get([*train, *others][-1]).get("year") == 2007 else "coco"
    return as_objects(BoxData(splits, REGISTERED, rule, set()), crowds=cfg.QD4V.DATA.CROWDS)


def registered_classes(cfg: CfgNode) -> list[str]:
    """In the metadata's order, which Detectron2's evaluators and visualiser number them by."""
    each = (MetadataCatalog.get(name).get("thing_classes", ()) for name in cfg.DATASETS.TRAIN)
    return list(dict.fromkeys(class_name(name) for names in each for name in names))


def _read(name: str) -> list[Labelled]:
    if name not in DatasetCatalog:
        raise InputError(
            f"No data set '{name}' is registered.{did_you_mean(name, DatasetCatalog.list())} "
            "Pass the module that registers it as --import, or a folder as --data."
        )
    try:
        records = DatasetCatalog.get(name)
    except Exception as error:  # the user's own function
        raise InputError(
            f"The registered data set '{name}' cannot be loaded: {error!r}. Correct its "
            "registration, or pass a folder as --data."
        ) from None
    if not records:
        raise InputError(f"The registered data set '{name}' has no images. Add some.")
    source, metadata = Path(f"the data set '{name}'"), MetadataCatalog.get(name)
    with parsing(source, "Give each image in Detectron2's standard format"):
        return [
            Labelled(
                Path(record["file_name"]).absolute(),
                source,
                stated_size(record.get("width"), record.get("height")),
                [_box(entry, metadata) for entry in record.get("annotations", ())],
            )
            for record in records
        ]


def _box(entry: Mapping[str, Any], metadata: Any) -> Box:
    number, classes = int(entry["category_id"]), metadata.get("thing_classes")
    if classes is not None and not 0 <= number < len(classes):
        raise ValueError(f"category_id {number} is not a position in thing_classes")
    written = [float(value) for value in entry["bbox"]]
    corners = BoxMode.convert(written, BoxMode(entry["bbox_mode"]), BoxMode.XYXY_ABS)
    name = str(number) if classes is None else class_name(classes[number])
    outline, crowd = entry.get("segmentation"), bool(entry.get("iscrowd"))
    if isinstance(outline, Sequence):  # of arrays, perhaps
        outline = [list(ring) for ring in outline]
    box = Box(name, tuple(corners), crowd=crowd, outline=outline)
    points = {**entry, "keypoints": list(entry.get("keypoints", ()))}
    box = coco.with_keypoints(box, points, metadata.get("keypoint_names"))
    if box.keypoints and (pairs := metadata.get("keypoint_flip_map")) is not None:
        partners = {a: b for pair in pairs for a, b in (pair, pair[::-1])}
        mirror = [partners.get(own, own) for own in box.keypoints.names]
        return box._replace(keypoints=box.keypoints._replace(mirror=mirror))
    return box
