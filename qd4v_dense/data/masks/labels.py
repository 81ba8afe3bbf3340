"""A segmentation data set's classes, and how the values in its masks map to them."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from qd4v_core.errors import InputError, did_you_mean, require
from qd4v_dense.data.boxes.records import NO_LABEL
from qd4v_dense.data.masks.drawing import Palette
from qd4v_dense.data.masks.files import IGNORE, read_mask
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.data.masks.polygons import BACKGROUND
from qd4v_dense.data.masks.values import NO_DATA, code_of, in_words, rgb_of, value_of

UNKNOWN = -1
BACKGROUNDS = (BACKGROUND, "_background_", "__background__", "bg")
_MOST_NAMED = 8


def ignored_codes(ignore_index: object) -> set[int]:
    """``others`` has none: it stands for every value that is not a class."""
    if ignore_index in ("none", "others"):
        return set()
    values = ignore_index if isinstance(ignore_index, list | tuple) else [ignore_index]
    codes = [code_of(value) for value in values]
    expected = "a number, a colour as '#rrggbb', a list of those, 'none' or 'others'"
    require(None not in codes, "dataset.ignore_index", ignore_index, expected)
    return {code for code in codes if code is not None}


@dataclass(frozen=True)
class Labels:
    """Class i is ``mask_values[i]`` in the files. A value that is neither a class nor in
    `ignore_index` is an error. Polygons go by their names.
    """

    classes: Sequence[str]
    palette: Palette
    mask_values: Sequence[Any]
    ignore_index: Any = "none"
    drawn_on: str = "auto"
    numbers: str = "auto"

    def __post_init__(self) -> None:
        count = len(self.classes)
        names = (
            all(isinstance(name, str) for name in self.classes) and len(set(self.classes)) == count
        )
        expected = f"a list of 2 to {IGNORE} different names"
        require(names and 2 <= count <= IGNORE, "dataset.classes", self.classes, expected)
        colours = len(self.palette) == count and all(
            isinstance(c, list | tuple) and len(c) == 3 and all(x in range(256) for x in c)
            for c in self.palette
        )
        require(colours, "dataset.palette", self.palette, f"{count} colours as [r, g, b]")
        codes = set(map(code_of, self.mask_values)) - {None} - ignored_codes(self.ignore_index)
        expected = f"{count} different numbers or colours, one for each class and none ignored"
        fits = len(self.mask_values) == len(codes) == count
        require(fits, "dataset.mask_values", self.mask_values, expected)

    @property
    def by_colour(self) -> bool:
        """Whether a file with a palette is read by its colours, and not by their indices."""
        return not all(isinstance(value, int) for value in self.mask_values)

    @cached_property
    def _table(self) -> dict[Any, int]:
        table: dict[Any, int] = dict.fromkeys(
            [*ignored_codes(self.ignore_index), NO_DATA, NO_LABEL], IGNORE
        )
        # What lies under no polygon is the background, however the masks' list spells that.
        backgrounds = [at for at, name in enumerate(self.classes) if name.lower() in BACKGROUNDS]
        table[BACKGROUND] = backgrounds[0] if backgrounds else IGNORE
        for position, (name, value) in enumerate(zip(self.classes, self.mask_values, strict=True)):
            table[name] = table[code_of(value)] = position
        return table

    def position(self, key: int | str) -> int:
        """Of a code or of a polygon's name: its class, `IGNORE` or `UNKNOWN`."""
        return self._table.get(key, IGNORE if self.ignore_index == "others" else UNKNOWN)

    def read(self, pair: Pair) -> np.ndarray:
        """A mask as positions in `classes`, with 255 where it is ignored."""
        keys: Sequence[Any]
        if pair.shapes is not None:
            indices, keys, _ = pair.by_name(self.drawn_on)
        else:
            stored = read_mask(pair.mask, pair.image, self.drawn_on, self.numbers == "objects")
            indices = stored.in_colours() if self.by_colour else stored.codes
            if indices.dtype == np.uint8:
                keys = range(256)
            else:
                codes = np.unique(indices)
                indices, keys = codes.searchsorted(indices), codes.tolist()
        mask = np.array([self.position(key) for key in keys], np.int16).take(indices)
        if mask.min() == UNKNOWN:
            strays = [keys[index] for index in np.unique(indices[mask == UNKNOWN])]
            raise InputError(f"{pair.mask}: holds {self.describe_strays(strays)}")
        return np.ascontiguousarray(mask, dtype=np.uint8)

    def describe_strays(self, keys: Sequence[Any]) -> str:
        if isinstance(name := keys[0], str):
            return f"'{name}', which is no class.{did_you_mean(name, self.classes)} Rename it."
        known = in_words(key for key in map(code_of, self.mask_values) if key is not None)
        strays = sorted({*keys, *ignored_codes(self.ignore_index)})
        flag = shlex.quote(",".join(str(value_of(x, self.by_colour)) for x in strays))
        flag = f"={flag}" if flag.startswith("-") else f" {flag}"  # or it would be read as a flag
        return (
            f"{in_words(keys, self.by_colour)}, but the classes are {known}. If that means no "
            f"label, add --ignore-index{flag if len(strays) <= _MOST_NAMED else ' others'} to the "
            "command. Otherwise list it as a class, or correct the mask."
        )

    def as_stored(self, mask: np.ndarray) -> Image.Image:
        """Positions in `classes`, mapped back to the numbers or colours of the data set's files."""
        codes = [code_of(value) or 0 for value in self.mask_values]
        if self.by_colour:
            return Image.fromarray(np.array([rgb_of(code) for code in codes], np.uint8)[mask])
        return Image.fromarray(np.array(codes).astype("u1" if max(codes) < 256 else "u2")[mask])
