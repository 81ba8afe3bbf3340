"""Paints masks from outlines: polygons, and COCO's run lengths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco_masks

from qd4v_dense.boxes.records import Labelled
from qd4v_pretrain.errors import InputError
from qd4v_pretrain.reading.frames import Size, find_frame

BACKGROUND = "background"


def paint(item: Labelled, drawn_on: str) -> tuple[np.ndarray, list[str]]:
    """The upright mask, as positions in the names that come with it. Later shapes lie on top."""
    frame = find_frame(item.picture, item.source, item.size, drawn_on)
    names = list(dict.fromkeys([BACKGROUND, *(box.name for box in item.boxes)]))
    mask = np.zeros(frame.size[::-1], np.int32)
    for box in item.boxes:
        try:
            if not box.outline:
                raise ValueError("it has no outline; boxes are for train-det and --task detection")
            if isinstance(box.outline, dict):
                inside = _from_runs(box.outline, frame.size)
            else:
                inside = _from_polygons(box.outline, frame.size, item.relative)
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise InputError(
                f"{item.source}: a '{box.name}' of {item.picture.name} cannot be painted "
                f"({error}). Correct or remove it."
            ) from None
        mask[inside] = names.index(box.name)
    return frame.pixels(mask), names


def _from_polygons(polygons: Any, size: Size, relative: bool) -> np.ndarray:
    if not isinstance(polygons[0], list):
        polygons = [polygons]
    rings = [np.array(x, dtype=float).reshape(-1, 2) * (size if relative else 1) for x in polygons]
    if not all((np.abs(ring) < 10 * max(size)).all() for ring in rings):
        raise ValueError("a corner is far outside the picture, or not a number")
    # Fewer than three corners enclose nothing.
    flat = [ring.round(2).ravel().tolist() for ring in rings if len(ring) > 2]
    if not flat:
        return np.zeros(size[::-1], bool)
    return _from_runs(coco_masks.merge(coco_masks.frPyObjects(flat, *size[::-1])), size)


def _from_runs(encoded: Any, size: Size) -> np.ndarray:
    """pycocotools' own decoder trusts the lengths, and reads memory that it should not."""
    counts = encoded["counts"]
    if isinstance(counts, str | bytes):
        counts = _unpacked(counts.encode() if isinstance(counts, str) else counts)
    whole = all(type(count) is int and count >= 0 for count in counts)
    if not whole or list(encoded["size"]) != [*size[::-1]] or sum(counts) != size[0] * size[1]:
        raise ValueError("its run lengths do not add up to the picture")
    return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(size).T


def _unpacked(text: Sequence[int]) -> list[int]:
    """Each letter, less 48, has five bits of a signed number and a sixth that says more follow.
    From the fourth on, a number is the difference from the one before last.
    """
    counts: list[int] = []
    number = bits = 0
    for letter in text:
        number, bits = number | ((letter - 48) & 31) << bits, bits + 5
        if bits > 40:
            raise ValueError("a run is too long")
        if not (letter - 48) & 32:
            signed = number - (number >> (bits - 1) << bits)
            counts.append(signed + (counts[-2] if len(counts) > 2 else 0))
            number = bits = 0
    return counts
