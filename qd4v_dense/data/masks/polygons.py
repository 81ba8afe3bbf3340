"""Paints masks from outlines: polygons, run lengths and brushed patches."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_masks

from qd4v_dense.data.boxes.records import NO_LABEL, NO_OBJECT, Box, Labelled
from qd4v_dense.data.boxes.run_lengths import Bitmap, from_coco
from qd4v_pretrain.core.errors import InputError
from qd4v_pretrain.data.decoding.frames import Size, find_frame

BACKGROUND = "background"
LIFTED = "Shapes that a larger one would have hidden are painted on top of it"
HIDDEN = "Shapes that are mostly hidden under later ones of other classes"


class Painting(NamedTuple):
    """`mask` is upright, and holds positions in `names`. `remarks` counts `LIFTED` and `HIDDEN`."""

    mask: np.ndarray
    names: list[str]
    remarks: Counter[str]


def class_of(name: str) -> str:
    return BACKGROUND if name == NO_OBJECT else name


def paint(item: Labelled, drawn_on: str) -> Painting:
    """Later shapes lie on top, but for a small one that a larger one would hide."""
    frame, boxes = find_frame(item.image, item.source, item.size, drawn_on), item.boxes
    names = list(dict.fromkeys([BACKGROUND, *(class_of(box.name) for box in boxes)]))
    classes = np.array([0, *(names.index(class_of(box.name)) for box in boxes)], np.int32)
    shapes, areas = np.zeros(frame.size[::-1], np.int32), np.zeros(len(classes), np.int64)
    for number, box in enumerate(boxes, 1):
        inside = _inside(item, box, frame.size)
        shapes[inside], areas[number] = number, np.count_nonzero(inside)

    # To paint over a shape with the background, or with no label, is to rub it out on purpose.
    rubs_out = np.array([name in (BACKGROUND, NO_LABEL) for name in names])[classes]
    visible, remarks = np.bincount(shapes.ravel(), minlength=len(classes)), Counter[str]()
    for number in sorted(np.flatnonzero(2 * visible < areas).tolist(), key=lambda x: -areas[x]):
        inside = _inside(item, boxes[number - 1], frame.size)
        above = shapes[inside]
        hiding = (classes[above] != classes[number]) & ~rubs_out[above] & ~rubs_out[number]
        if (hiding & (areas[above] > 1.2 * areas[number])).mean() >= 0.9:
            shapes[inside] = np.where(rubs_out[above], above, number)
            remarks[LIFTED] += 1
        elif hiding.mean() > 0.5:
            remarks[HIDDEN] += 1
    return Painting(frame.pixels(classes[shapes]), names, remarks)


def _inside(item: Labelled, box: Box, size: Size) -> np.ndarray:
    try:
        if not box.outline:
            raise ValueError("it has no outline; boxes are for train-det and --task detection")
        if isinstance(box.outline, Bitmap):
            return box.outline.on(size)
        if isinstance(box.outline, dict):
            return from_coco(box.outline, size)
        return _from_polygons(box.outline, size, item.relative)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise InputError(
            f"{item.source}: a '{box.name}' of {item.image.name} cannot be painted "
            f"({error}). Correct or remove it."
        ) from None


def _from_polygons(polygons: Any, size: Size, relative: bool) -> np.ndarray:
    if not isinstance(polygons[0], list):
        polygons = [polygons]
    rings = [np.array(x, dtype=float).reshape(-1, 2) * (size if relative else 1) for x in polygons]
    if not all((np.abs(ring) < 10 * max(size)).all() for ring in rings):
        raise ValueError("a corner is far outside the image, or not a number")
    # Fewer than three corners enclose nothing.
    flat = [ring.round(2).ravel().tolist() for ring in rings if len(ring) > 2]
    if not flat:
        return np.zeros(size[::-1], bool)
    return from_coco(coco_masks.merge(coco_masks.frPyObjects(flat, *size[::-1])), size)
