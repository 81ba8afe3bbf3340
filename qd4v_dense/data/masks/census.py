"""One pass over a data set's images and masks, which counts what the masks hold."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qd4v_core.data.decoding.bands import Bands
from qd4v_core.data.decoding.survey import Seen, check_each, look_at, within_memory
from qd4v_core.data.finding.looks import HANDFUL, is_smooth
from qd4v_core.errors import InputError
from qd4v_dense.data.masks.files import read_mask
from qd4v_dense.data.masks.layouts import Layout, Pair
from qd4v_dense.data.masks.objects import OBJECTS
from qd4v_dense.data.masks.values import NO_DATA

BLURRED = "Were they resized smoothly, antialiased, or once JPEGs? Export them with hard edges."
_MOST_VALUES = 1000
_EXAMPLES = 5


class Count(NamedTuple):
    """Of one mask. `solid` values fill a patch somewhere, as those of a blurred edge do not.

    A `smooth` one has many values, each next to nearly the same ones, as a depth map has.
    """

    pixels: dict[Any, int]
    solid: set[Any]
    colours: np.ndarray | None
    smooth: bool = False
    remarks: Mapping[str, int] = {}


class Tally:
    """By value: the pixels in each part, the number of masks, and the first of them."""

    def __init__(self) -> None:
        self.pixels: dict[str, Counter[Any]] = defaultdict(Counter)
        self.each: dict[Path, Mapping[Any, int]] = {}
        self.masks: Counter[Any] = Counter()
        self.examples: dict[Any, list[Path]] = defaultdict(list)
        self.solid: set[Any] = set()
        self.one_beside_255 = False

    def add(self, part: str, pair: Pair, pixels: Mapping[Any, int], solid: set[Any]) -> None:
        self.each[pair.image] = pixels
        self.pixels[part].update(pixels)
        values = [key for key in pixels if key != NO_DATA]
        self.masks.update(values)
        self.solid |= solid
        self.one_beside_255 |= 1 in pixels and 255 in pixels
        for key in values:
            if len(self.examples[key]) < _EXAMPLES:
                self.examples[key].append(pair.mask)
        if len(self.masks) > 20 * _MOST_VALUES:
            raise InputError(
                f"The masks up to {pair.mask} have {len(self.masks)} values. {BLURRED} {OBJECTS}"
            )


class Census:
    """`numbers` reads a file with a palette by its indices, and `colours` by what it shows.

    `recoloured` is a mask that shows an index in another colour than an earlier one did, and
    `renumbered` says that one colour has had two indices.
    """

    def __init__(self) -> None:
        self.numbers, self.colours = Tally(), Tally()
        self.seen: dict[str, list[Seen]] = defaultdict(list)
        self.passed: dict[str, list[Pair]] = defaultdict(list)
        self.renumbered = self.has_palettes = self.painted = False
        self.recoloured: Path | None = None
        self.smooth: list[Path] = []
        self.remarks: dict[str, list[Path]] = defaultdict(list)
        self._palette: dict[int, int] = {}
        self._indices: dict[int, int] = {}
        self._counts: dict[tuple[Path, Path], Count] = {}

    def add(self, part: str, pair: Pair, count: Count) -> None:
        self._counts[pair.image, pair.mask] = count
        self.passed[part].append(pair)
        self.painted |= pair.shapes is not None
        pixels, solid, colours, smooth, remarks = count
        if smooth:
            self.smooth.append(pair.mask)
        for remark, times in remarks.items():
            self.remarks[remark] += [pair.image] * times
        self.numbers.add(part, pair, pixels, solid)
        if colours is not None:
            self.has_palettes = True
            shown: Counter[int] = Counter()
            shows = {**dict(enumerate(colours.tolist())), NO_DATA: NO_DATA}
            for index, number in pixels.items():
                colour = shows[index]
                if self._palette.setdefault(index, colour) != colour:
                    self.recoloured = self.recoloured or pair.mask
                self.renumbered |= self._indices.setdefault(colour, index) != index
                shown[colour] += number
            self.colours.add(part, pair, shown, {shows[index] for index in solid})
        else:
            self.colours.add(part, pair, pixels, solid)

    def first_mask(self) -> Path:
        return next(iter(self.passed.values()))[0].mask

    def tally(self, by_colour: bool) -> Tally:
        return self.colours if by_colour else self.numbers

    def regrouped(self, parts: Mapping[str, Sequence[Pair]]) -> Census:
        """Of the masks in other `parts`, which are not read again."""
        other = Census()
        for part, pairs in parts.items():
            for pair in pairs:
                if (count := self._counts.get((pair.image, pair.mask))) is not None:
                    other.add(part, pair, count)
        return other


def take_census(
    parts: Mapping[str, Sequence[Pair]], layout: Layout, images: bool, bands: Bands | None = None
) -> Census:
    """With `images`, those are decoded too. All the files that fail are reported together."""

    def examine(item: tuple[str, Pair]) -> tuple[Seen | None, Count]:
        seen = look_at(item[1].image, bands) if images else None
        with within_memory(item[1].image):
            return seen, _count(item[1], layout.drawn_on, layout.numbers == "objects")

    census = Census()
    items = [(part, pair) for part, pairs in parts.items() for pair in pairs]
    for (part, pair), (seen, count) in check_each(items, examine, "Checking images and masks"):
        census.add(part, pair, count)
        if seen is not None:
            census.seen[part].append(seen)
    return census


def _count(pair: Pair, drawn_on: str, objects: bool) -> Count:
    if pair.shapes is not None:
        painted, names, remarks = pair.by_name(drawn_on)
        pixels: Counter[str] = Counter()
        for index, number in _histogram(painted).items():
            pixels[names[index]] += number
        return Count(pixels, set(pixels), None, remarks=remarks)
    codes, colours = read_mask(pair.mask, pair.image, drawn_on, objects)
    counts = _histogram(codes)
    if len(counts) > _MOST_VALUES:
        raise InputError(f"{pair.mask}: has {len(counts)} values or colours. {BLURRED} {OBJECTS}")
    corner = codes[:-2, :-2]
    others = (codes[2:, :-2], codes[:-2, 2:], codes[2:, 2:], codes[1:-1, 1:-1])
    patches = corner[np.logical_and.reduce([corner == other for other in others])]
    smooth = len(counts) > HANDFUL and is_smooth(codes)
    return Count(counts, set(_histogram(patches)), colours, smooth)


def _histogram(codes: np.ndarray) -> dict[int, int]:
    """By runs of equal neighbours, of which a mask has few."""
    flat = codes.ravel()
    if not len(flat):
        return {}
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    values, which = np.unique(flat[starts], return_inverse=True)
    counts = np.bincount(which, np.diff(starts, append=len(flat))).astype(np.int64)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))
