"""Paints one shape's outline, be it polygons, run lengths or a brushed patch."""

from typing import Any

import numpy as np

from qd4v_core.data.decoding.frames import Frame, Size
from qd4v_dense.data.boxes.records import Box, Joined
from qd4v_dense.data.boxes.run_lengths import EMPTY, Bitmap, coco_bitmap, rings_to_coco

FAULTS = (ValueError, TypeError, KeyError, OverflowError)  # what a broken outline raises


def is_outlined(box: Box) -> bool:
    """A labelling tool's upright rectangle says no more than a box does."""
    return bool(box.outline) and box.drawn != "rectangle"


def paint_outline(outline: Any, size: Size, relative: bool = False) -> Bitmap:
    """The part within the image. No more than the shape's own surroundings is ever painted."""
    if isinstance(outline, Joined):
        return Bitmap.union([paint_outline(part, size, relative) for part in outline])
    if isinstance(outline, Bitmap):
        return outline.within(size)
    if isinstance(outline, dict):
        return coco_bitmap(outline, size)
    return _from_polygons(outline, size, relative)


def upright(bitmap: Bitmap, frame: Frame) -> Bitmap:
    if frame.turn == 1 or not bitmap.width:
        return bitmap
    left, top = frame.points(np.reshape(bitmap.corners, (2, 2))).min(axis=0).tolist()
    return Bitmap.of(frame.pixels(bitmap.patch()), left, top)


def _from_polygons(polygons: Any, size: Size, relative: bool) -> Bitmap:
    if not isinstance(polygons[0], list):
        polygons = [polygons]
    if any(len(ring) % 2 and np.ndim(ring) == 1 for ring in polygons):
        raise ValueError("a polygon has an x with no y")
    rings = [np.array(x, dtype=float).reshape(-1, 2) * (size if relative else 1) for x in polygons]
    if not all((np.abs(ring) < 10 * max(size)).all() for ring in rings):
        raise ValueError("a corner is far outside the image, or not a number")
    if not (rings := [ring.round(2) for ring in rings if len(ring) > 2]):
        return EMPTY  # fewer than three corners enclose nothing
    # As run lengths, even the whole image's mask takes little memory.
    return coco_bitmap(rings_to_coco(rings, size), size)
