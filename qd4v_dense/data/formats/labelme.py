"""Reads LabelMe's JSON, which has a file for each image."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from qd4v_core.data.decoding.texts import read_json
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.lists import find_lists
from qd4v_core.data.pairing import split_pairs
from qd4v_core.errors import InputError
from qd4v_dense.data.boxes import shapes
from qd4v_dense.data.boxes.read_as import ReadAs
from qd4v_dense.data.boxes.records import (
    Box,
    Labelled,
    Pose,
    class_name,
    corners_around,
    parsing,
    stated_size,
)
from qd4v_dense.data.boxes.scribbles import stroke_width
from qd4v_dense.data.formats.sidecars import Sidecars, pair_format, pair_strays

_STROKE = 10  # pixels: the width at which LabelMe's own converters paint a line or a point
_STROKES = ("line", "linestrip", "point")
_FEWEST_POINTS = {"line": 2, "linestrip": 2, "rectangle": 2, "circle": 2, "mask": 2}


def find(tree: Tree, wanted: Sequence[str], read_as: ReadAs) -> Sidecars | None:
    if not (files := tree.in_format("labelme")):
        return None
    pairing = pair_strays(tree, pair_format(tree, "labelme", ".json"), _image_path)
    if not pairing.labels:
        if not pairing.images:
            raise InputError(
                f"{files[0].path} is LabelMe's JSON, but no image file is there. A copy inside "
                "the JSON is not read: put the images beside their files."
            )
        return None
    splits = split_pairs(tree.root, pairing, find_lists(tree), wanted, "JSON file", optional=True)
    return Sidecars(splits, pairing, read_shapes)


def _image_path(path: Path) -> str | None:
    """A file that was saved under another name than its image's still says which that is."""
    with suppress(InputError, LookupError, TypeError):  # it stays a stray
        return str(read_json(path)["imagePath"])
    return None


def read_shapes(path: Path, image: Path) -> Labelled:
    document = read_json(path)
    with parsing(path, "Correct it in LabelMe"):
        size = stated_size(document.get("imageWidth"), document.get("imageHeight"))
        drawn = document["shapes"]
        boxes = [_box(x)._replace(group=_group(x)) for x in drawn if not _is_unused(x)]
        tags = [class_name(flag) for flag, on in (document.get("flags") or {}).items() if on]
        unused = [str(shape["shape_type"]) for shape in drawn if _is_unused(shape)]
        poses = [_pose(shape) for shape in drawn if shape.get("shape_type") == "point"]
        lines = [x for x in drawn if x.get("shape_type") in _STROKES]
        width = stroke_width(size)
        strokes = [shapes.stroke(class_name(x["label"]), x["points"], width) for x in lines]
    # LabelMe saves a file only when it is asked to.
    return Labelled(image, path, size, boxes, False, tags, unused, poses, strokes, finished=True)


def _pose(shape: dict[str, Any]) -> Box:
    x, y = shapes.as_points(shape["points"])[0].tolist()
    keypoints = Pose([class_name(shape["label"])], [x, y, 2])
    return Box("", (x, y, x, y), group=_group(shape), keypoints=keypoints)


def _is_unused(shape: dict[str, Any]) -> bool:
    return shape.get("shape_type") == "points"  # prompts for a model


def _group(shape: dict[str, Any]) -> str | None:
    return None if shape.get("group_id") is None else str(shape["group_id"])


def _box(shape: dict[str, Any]) -> Box:
    name = class_name(shape["label"])
    kind = shape.get("shape_type") or "polygon"
    points = shapes.as_points(shape["points"])
    if len(points) < _FEWEST_POINTS.get(kind, 1):
        raise ValueError(f"it has a {kind} of one point")
    if kind == "polygon":
        return shapes.polygon(name, points)
    if kind == "rectangle":
        return shapes.rectangle(name, corners_around(points))
    if kind in ("oriented_rectangle", "rotation"):  # the second is X-AnyLabeling's name for it
        return shapes.polygon(name, points, "rotated")
    if kind == "circle":
        return shapes.ellipse(name, points[0], [np.linalg.norm(points[1] - points[0])] * 2)
    if kind in _STROKES:
        return shapes.stroke(name, points, _STROKE)
    if kind == "mask":
        left, top = points.min(axis=0).astype(int).tolist()
        return shapes.brushed(name, shapes.from_base64_png(shape["mask"]), left, top)
    raise ValueError(f"it has a {kind}, which is none of LabelMe's shapes")
