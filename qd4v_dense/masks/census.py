"""One pass over a data set's pictures and masks, which counts what the masks hold."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qd4v_dense.masks.files import read_mask
from qd4v_dense.masks.layouts import Pair
from qd4v_dense.masks.polygons import paint
from qd4v_pretrain.errors import InputError
from qd4v_pretrain.reading.survey import Seen, check_each, look_at, within_memory

BLURRED = "Were they resized smoothly, antialiased, or once JPEGs? Export them with hard edges."
_MOST_VALUES = 1000
_EXAMPLES = 5


class Count(NamedTuple):
    """Of one mask. `solid` values fill a patch somewhere, as those of a blurred edge do not."""

    pixels: dict[Any, int]
    solid: set[Any]
    colours: np.ndarray | None


class Tally:
    """By value: the pixels in each part, the number of masks, and the first of them."""

    def __init__(self) -> None:
        self.pixels: dict[str, Counter[Any]] = defaultdict(Counter)
        self.masks: Counter[Any] = Counter()
        self.examples: dict[Any, list[Path]] = defaultdict(list)
        self.solid: set[Any] = set()
        self.one_beside_255 = False

    def add(self, part: str, path: Path, pixels: Mapping[Any, int], solid: set[Any]) -> None:
        self.pixels[part].update(pixels)
        self.masks.update(pixels.keys())
        self.solid |= solid
        self.one_beside_255 |= 1 in pixels and 255 in pixels
        for key in pixels:
            if len(self.examples[key]) < _EXAMPLES:
                self.examples[key].append(path)
        if len(self.masks) > 20 * _MOST_VALUES:
            raise InputError(f"The masks up to {path} have {len(self.masks)} values. {BLURRED}")


class Census:
    """`numbers` reads a file with a palette by its indices, and `colours` by what it shows."""

    def __init__(self) -> None:
        self.numbers, self.colours = Tally(), Tally()
        self.seen: dict[str, list[Seen]] = defaultdict(list)
        self.passed: dict[str, list[Pair]] = defaultdict(list)
        self.palettes_differ = self.has_palettes = self.painted = False
        self._palette: dict[int, int] = {}

    def add(self, part: str, pair: Pair, count: Count) -> None:
        self.passed[part].append(pair)
        self.painted |= pair.shapes is not None
        pixels, solid, colours = count
        self.numbers.add(part, pair.mask, pixels, solid)
        if colours is not None:
            self.has_palettes, shown = True, Counter[Any]()
            for index, number in pixels.items():
                colour = int(colours[index])
                self.palettes_differ |= self._palette.setdefault(index, colour) != colour
                shown[colour] += number
            pixels, solid = shown, {int(colours[index]) for index in solid}
        self.colours.add(part, pair.mask, pixels, solid)


def take_census(parts: Mapping[str, Sequence[Pair]], drawn_on: str, pictures: bool) -> Census:
    """With `pictures`, those are decoded too. All the files that fail are reported together."""

    def examine(item: tuple[str, Pair]) -> tuple[Seen | None, Count]:
        seen = look_at(item[1].picture) if pictures else None
        with within_memory(item[1].picture):
            return seen, _count(item[1], drawn_on)

    census = Census()
    items = [(part, pair) for part, pairs in parts.items() for pair in pairs]
    for (part, pair), (seen, count) in check_each(items, examine, "Checking pictures and masks"):
        census.add(part, pair, count)
        if seen is not None:
            census.seen[part].append(seen)
    return census


def _count(pair: Pair, drawn_on: str) -> Count:
    if pair.shapes is not None:
        painted, names = paint(pair.shapes, drawn_on)
        pixels = {names[index]: number for index, number in _histogram(painted).items()}
        return Count(pixels, set(pixels), None)
    codes, colours = read_mask(pair.mask, pair.picture, drawn_on)
    counts = _histogram(codes)
    if len(counts) > _MOST_VALUES:
        raise InputError(f"{pair.mask}: has {len(counts)} values or colours. {BLURRED}")
    corner = codes[:-2, :-2]
    others = (codes[2:, :-2], codes[:-2, 2:], codes[2:, 2:], codes[1:-1, 1:-1])
    patches = corner[np.logical_and.reduce([corner == other for other in others])]
    return Count(counts, set(_histogram(patches)), colours)


def _histogram(codes: np.ndarray) -> dict[Any, int]:
    """By runs of equal neighbours, of which a mask has few."""
    flat = codes.ravel()
    if not len(flat):
        return {}
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    values, which = np.unique(flat[starts], return_inverse=True)
    counts = np.bincount(which, np.diff(starts, append=len(flat))).astype(np.int64)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))
