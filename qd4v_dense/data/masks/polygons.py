"""Paints masks from outlines: polygons, run lengths and brushed patches."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from qd4v_core.data.decoding.frames import Size, find_frame
from qd4v_core.errors import InputError
from qd4v_dense.data.boxes.outlines import FAULTS, paint_outline
from qd4v_dense.data.boxes.records import NO_LABEL, NO_OBJECT, Box, Labelled

BACKGROUND = "background"
LIFTED = "Shapes that a larger one would have hidden are painted on top of it"
HIDDEN = "Shapes that are mostly hidden under later ones of other classes"
NO_PIXEL = "Shapes that enclose no pixel"


class Painting(NamedTuple):
    """`mask` is upright, and holds positions in `names`. `remarks` counts what is odd."""

    mask: np.ndarray
    names: list[str]
    remarks: Counter[str]


def class_of(name: str) -> str:
    return BACKGROUND if name == NO_OBJECT else name


def paint(item: Labelled, drawn_on: str) -> Painting:
    """Later shapes lie on top, but for a small one that a larger one would hide."""
    boxes = item.boxes
    # With no shape, it does not matter which way up the image was shown.
    frame = find_frame(
        item.image, item.source, item.size, drawn_on if boxes or item.size else "upright"
    )
    uncovered = NO_LABEL if item.sparse else BACKGROUND
    names = list(dict.fromkeys([uncovered, *(class_of(box.name) for box in boxes)]))
    classes = np.array([0, *(names.index(class_of(box.name)) for box in boxes)], np.int32)
    shapes = np.zeros(frame.size[::-1], np.int32)
    areas = np.zeros(len(classes), np.int64)
    for number, box in enumerate(boxes, 1):
        inside = _inside(item, box, frame.size)
        shapes[inside] = number
        areas[number] = np.count_nonzero(inside)

    # To paint over a shape with the background, or with no label, is to rub it out on purpose.
    rubs_out = np.array([name in (BACKGROUND, NO_LABEL) for name in names])[classes]
    visible = np.bincount(shapes.ravel(), minlength=len(classes))
    remarks = Counter(NO_PIXEL for area in areas[1:] if area == 0)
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
        if not box.outline and box.drawn == "stroke":
            raise ValueError("its points are not pairs of numbers")
        if not box.outline:
            raise ValueError("it has no outline; boxes are for train-det and --task detection")
        return paint_outline(box.outline, size, item.relative).on(size)
    except FAULTS as error:
        raise InputError(
            f"{item.source}: a '{box.name}' of {item.image.name} cannot be painted "
            f"({error}). Correct or remove it."
        ) from None
