"""Reads LabelMe's JSON, which has a file for each picture."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qd4v_dense.boxes.records import Box, Labelled, class_name, corners_around
from qd4v_dense.boxes.sidecars import read_each
from qd4v_pretrain.errors import InputError
from qd4v_pretrain.reading.lists import find_lists
from qd4v_pretrain.reading.pairing import pair_files, split_pairs
from qd4v_pretrain.reading.texts import mentions, read_json
from qd4v_pretrain.reading.tree import Tree


def read_labelme(tree: Tree, wanted: Sequence[str]) -> dict[str, list[Labelled]] | None:
    pairing = pair_files(tree.pictures(), tree.files(".json"))
    if not any(mentions(file.path, '"shapes"') for file in list(pairing.labels.values())[:20]):
        return None
    splits = split_pairs(tree.root, pairing, lambda: find_lists(tree), wanted, "JSON file")
    return read_each(splits, read_shapes)


def read_shapes(path: Path, picture: Path) -> Labelled:
    document = read_json(path)
    try:
        width, height = (round(float(document.get(x) or 0)) for x in ("imageWidth", "imageHeight"))
        boxes = [_box(shape) for shape in document["shapes"]]
    except (KeyError, ValueError, TypeError, AttributeError, OverflowError) as error:
        cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: cannot be read ({cause}). Correct it in LabelMe.") from None
    return Labelled(picture, path, (width, height) if width and height else None, boxes)


def _box(shape: Any) -> Box:
    kind, points = shape.get("shape_type") or "polygon", np.array(shape["points"], dtype=float)
    if points.ndim != 2 or points.shape[1] != 2 or not (np.abs(points) < 1e9).all():
        raise ValueError("a shape's points are not pairs of finite numbers")
    if kind == "rectangle":
        x0, y0, x1, y1 = corners_around(points)
        points = np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]])
    elif kind == "circle":
        (centre, edge), angles = points, np.arange(64) * np.pi / 32
        points = centre + np.linalg.norm(edge - centre) * np.c_[np.cos(angles), np.sin(angles)]
    elif kind != "polygon":
        raise ValueError(f"it has a {kind}, and only polygons, rectangles and circles are read")
    outline = [points.ravel().tolist()]
    return Box(class_name(shape["label"]), corners_around(points), outline=outline)
