"""Reads COCO's JSON."""

import math
from pathlib import Path
from typing import Any

from qd4v_core.data.decoding.texts import read_json
from qd4v_core.data.finding.finder import Finder
from qd4v_core.data.finding.places import File
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.finding.words import split_in
from qd4v_core.errors import InputError
from qd4v_core.progress import log
from qd4v_dense.data.boxes import shapes
from qd4v_dense.data.boxes.records import (
    Box,
    Pose,
    class_name,
    corners_around,
    parsing,
    stated_size,
)
from qd4v_dense.data.boxes.run_lengths import coco_bitmap
from qd4v_dense.data.formats.documents import Entry


def find_files(tree: Tree, keypoints: bool = False) -> list[File]:
    """COCO's own download has files for other tasks beside the instances, which come first unless
    `keypoints` are wanted.
    """
    files = [x for x in tree.in_format("coco") if not x.path.name.startswith("image_info")]
    posed = tree.in_format("keypoints")
    instances = [x for x in files if not x.path.name.startswith(("stuff", "person_keypoints"))]
    # A split with no visible keypoint looks like plain COCO.
    first, others = (posed, instances) if keypoints else (instances, posed)
    covered = {split_in(x.path.stem) or x.place.split for x in first}
    more = [x for x in others if (split_in(x.path.stem) or x.place.split) not in covered]
    return sorted(first + more) or files


def parse(path: Path, finder: Finder) -> list[Entry]:
    document = read_json(path)
    is_test = "test" in (split_in(path.stem), split_in(path.parent.name))
    if is_test and isinstance(document, dict) and "annotations" not in document:
        log.warning(f"Left out {path}, which has no annotations.")
        return []
    with parsing(path, "Export it again as COCO"):
        entries = _entries(document)
    if not entries:
        raise InputError(f"{path} lists no images. Add some, or remove the file.")
    return entries


def _entries(data: object) -> list[Entry]:
    if not isinstance(data, dict):
        raise ValueError("it is a list, as a model's results are")
    images, categories = data["images"], data["categories"]
    # VIA lists the categories again for each image.
    named = {(_id(entry["id"]), class_name(entry["name"])) for entry in categories}
    classes = dict(named)
    skeletons = {_id(entry["id"]): entry.get("keypoints") for entry in categories}
    boxes: dict[str, list[Box]] = {_id(image["id"]): [] for image in images}
    if len(boxes) < len(images) or len(classes) < len(named):
        raise ValueError("two images or two categories share an id")
    for entry in data["annotations"]:
        image, category = _id(entry["image_id"]), _id(entry["category_id"])
        if image not in boxes or category not in classes:
            unknown = f"image {image}" if image not in boxes else f"category {category}"
            raise ValueError(f"an annotation names {unknown}, which is not listed")
        box = box_of(classes[category], entry)
        boxes[image].append(with_keypoints(box, entry, skeletons[category]))
    return [
        Entry(_text(image["file_name"]), stated_size(image.get("width"), image.get("height")), own)
        for image, own in zip(images, boxes.values(), strict=True)
    ]


def _id(written: object) -> str:
    """One file may write the same id as 3, 3.0 and "3"."""
    return str(written).removesuffix(".0")


def _text(name: object) -> str:
    if not isinstance(name, str):
        raise ValueError("an image's file_name is not text")
    return name


def with_keypoints(box: Box, entry: dict[str, Any], names: object) -> Box:
    """They are checked only when they are used. Those with no names are numbered from 1."""
    if not (values := entry.get("keypoints")):
        return box
    if not (names and isinstance(names, list | tuple)):
        count = math.ceil(len(values) / 3) if isinstance(values, list) else 0
        names = range(1, count + 1)
    area = entry.get("area")
    area = area if isinstance(area, int | float) and 0 < area < 1e18 else 0
    return box._replace(keypoints=Pose([str(name) for name in names], values), area=area)


def box_of(name: str, entry: dict[str, Any]) -> Box:
    outline = entry.get("segmentation")
    crowd = entry.get("iscrowd") in (1, "1")
    attributes = entry.get("attributes")
    attributes = attributes if isinstance(attributes, dict) else {}
    # CVAT gives every shape this attribute.
    drawn = "brushed" if isinstance(outline, dict) and "occluded" in attributes else "area"
    numbers = [float(value) for value in entry.get("bbox") or []]
    if outline and not any(numbers):
        return Box(name, _around(outline), crowd=crowd, outline=outline, drawn=drawn)
    if len(numbers) == 5:
        raise ValueError("a bbox has five numbers, and tools disagree on how such a box is rotated")
    if len(numbers) != 4:
        raise ValueError("an annotation has neither a bbox of four numbers nor a segmentation")
    corners = shapes.spanning(*numbers)
    # CVAT writes the box as it was before it was turned about its centre.
    degrees = float(attributes.get("rotation") or 0)
    if degrees and not outline:
        return shapes.rectangle(name, corners, degrees)._replace(crowd=crowd, outline=None)
    return Box(name, corners, crowd=crowd, outline=outline, drawn=drawn)


def _around(outline: dict[str, Any] | list[Any]) -> tuple[float, ...]:
    if isinstance(outline, dict):
        height, width = outline["size"]
        return coco_bitmap(outline, (width, height)).corners
    polygons = outline if isinstance(outline[0], list) else [outline]
    return corners_around([value for polygon in polygons for value in polygon])
