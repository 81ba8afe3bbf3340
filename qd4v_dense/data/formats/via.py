"""Reads the JSON of the VGG Image Annotator, versions 1 and 2: an export, or a whole project."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from qd4v_core.data.decoding.texts import read_json
from qd4v_core.data.finding.finder import Finder
from qd4v_core.errors import some
from qd4v_core.progress import log
from qd4v_dense.data.boxes import shapes
from qd4v_dense.data.boxes.records import UNNAMED, Box, class_name, parsing
from qd4v_dense.data.formats.documents import Entry

_SHAPES = ("rect", "polygon", "circle", "ellipse")
# Attributes are the user's own. Of several, the class is the first that has one of these names.
_CLASS_NAMES = ("class(es)?(_?name)?", "labels?", "category", "type|kind", "names?|objects?")


def parse(path: Path, finder: Finder) -> list[Entry]:
    document = read_json(path)
    with parsing(path, "Correct it in VIA, and export it again"):
        listed = document.get("_via_img_metadata", document) if type(document) is dict else document
        images = _values(listed)
        regions = [_values(image["regions"]) for image in images]
        key = _class_key(path, (x.get("region_attributes") for own in regions for x in own))
        of_files = None
        if not any(regions):
            of_files = _class_key(path, (image.get("file_attributes") for image in images))
        return [_entry(*both, key, of_files) for both in zip(images, regions, strict=True)]


def _values(items: Any) -> list[Any]:
    return list(items.values() if isinstance(items, dict) else items)


def _chosen(value: object) -> list[str]:
    """Of a text, a drop-down list, a radio button, or check boxes."""
    if isinstance(value, dict):
        return [class_name(option) for option, ticked in value.items() if ticked]
    return [] if value is None or not str(value).strip() else [class_name(value)]


def _class_key(path: Path, attributes: Iterable[Any]) -> str | None:
    keys = sorted({key for own in attributes for key, x in (own or {}).items() if _chosen(x)})
    if len(keys) < 2:
        return keys[0] if keys else None
    named = (key for name in _CLASS_NAMES for key in keys if re.fullmatch(name, key.strip(), re.I))
    if (key := next(named, None)) is None:
        raise ValueError(f"any of the attributes {some(keys)} could be the class: call one 'class'")
    log.info(f"{path}: of the attributes {some(keys)}, '{key}' is taken for the class.")
    return key


def _entry(
    image: dict[str, Any], regions: list[Any], key: str | None, of_files: str | None
) -> Entry:
    name = str(image["filename"])
    boxes = []
    unused = []
    for region in regions:
        if (shape := region["shape_attributes"])["name"] not in _SHAPES:
            unused.append(str(shape["name"]))
            continue
        classes = _chosen(region["region_attributes"].get(key)) if key else [UNNAMED]
        if len(classes) != 1:
            raise ValueError(f"a region of {name} has {len(classes)} values of '{key}', not one")
        boxes.append(_shape(classes[0], shape))
    tags = _chosen(image["file_attributes"].get(of_files)) if of_files else []
    return Entry(name, None, boxes, tags=tags, unused=unused)


def _shape(name: str, shape: dict[str, Any]) -> Box:
    if shape["name"] == "rect":
        x, y, width, height = (float(shape[key]) for key in ("x", "y", "width", "height"))
        return shapes.rectangle(name, shapes.spanning(x, y, width, height))
    if shape["name"] == "polygon":
        points = zip(shape["all_points_x"], shape["all_points_y"], strict=True)
        return shapes.polygon(name, list(points))
    radii = [shape["r"]] * 2 if shape["name"] == "circle" else [shape["rx"], shape["ry"]]
    degrees = math.degrees(shape.get("theta") or 0)
    return shapes.ellipse(name, (shape["cx"], shape["cy"]), radii, degrees)
