"""A segmentation data set's classes, and how the values in its masks map to them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from threading import Lock

import numpy as np
from PIL import Image

from qd4v_dense.layouts import Pair
from qd4v_dense.masks import IGNORE, Palette, read_mask
from qd4v_pretrain.errors import InputError, require
from qd4v_pretrain.images import check_each, read_picture

_UNKNOWN = -1


@dataclass(frozen=True)
class Labels:
    """Class i is the mask value i, `ignore_index` is ignored, and any other value is an error.

    With `mask_values`, class i is the value ``mask_values[i]`` and every other is ignored.
    """

    classes: Sequence[str]
    palette: Palette
    ignore_index: int = IGNORE
    mask_values: Sequence[int] | None = None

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
        ignore = self.ignore_index
        require(ignore in range(65536), "dataset.ignore_index", ignore, "from 0 to 65535")
        if self.mask_values is not None:
            values = self.mask_values
            fits = len(values) == len(set(values) & set(range(65536))) == count
            require(fits, "dataset.mask_values", values, f"{count} different values, one per class")

    @cached_property
    def _table(self) -> np.ndarray:
        count = len(self.classes)
        if self.mask_values is None:
            table = np.full(65536, _UNKNOWN, dtype=np.int16)
            table[:count] = np.arange(count)
            table[self.ignore_index] = IGNORE
        else:
            table = np.full(65536, IGNORE, dtype=np.int16)
            table[list(self.mask_values)] = np.arange(count)
        return table

    def read(self, pair: Pair) -> np.ndarray:
        """A mask as positions in `classes`, with 255 where it is ignored."""
        values = read_mask(pair.mask, pair.picture)
        mask = self._table[values]
        if mask.min() == _UNKNOWN:
            strays = np.unique(values[mask == _UNKNOWN])[:5].tolist()
            raise InputError(
                f"{pair.mask}: holds {strays}, but the classes are 0 to {len(self.classes) - 1} "
                f"and {self.ignore_index} is ignored. Pass --ignore-index, or list more classes."
            )
        return mask.astype(np.uint8)

    def check(self, parts: Mapping[str, Sequence[Pair]]) -> dict[str, np.ndarray]:
        """Decode every picture and mask, naming all that fail. Gives each part's class pixels."""
        count, lock = len(self.classes), Lock()
        pixels = {part: np.zeros(count, dtype=np.int64) for part in parts}

        def check_pair(item: tuple[str, Pair]) -> None:
            part, pair = item
            read_picture(pair.picture)
            histogram = Image.fromarray(self.read(pair)).histogram()
            with lock:
                pixels[part] += histogram[:count]

        items = [(part, pair) for part, pairs in parts.items() for pair in pairs]
        check_each(items, check_pair, "Checking pictures and masks")
        for part, pairs in parts.items():
            if not pixels[part].any():
                raise InputError(
                    f"Every pixel of the {part} pictures is ignored, as in {pairs[0].mask}. "
                    "Check --ignore-index and dataset.mask_values."
                )
        return pixels
