"""Masks whose folders each number the classes in their own way."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qd4v_core.data.finding.nearest import Nearest
from qd4v_core.data.finding.results import is_prelabel
from qd4v_core.data.finding.tree import Tree
from qd4v_core.errors import InputError
from qd4v_dense.data.boxes.records import NO_LABEL
from qd4v_dense.data.masks.class_lists import find_rivals, list_files, read_class_list
from qd4v_dense.data.masks.files import IGNORE, read_mask
from qd4v_dense.data.masks.polygons import class_of
from qd4v_dense.data.masks.values import NO_DATA, VOC_VOID, Value, code_of

_BLANKS = (IGNORE, NO_DATA, VOC_VOID)


class Legend(NamedTuple):
    """A list that numbers the classes for some masks only, as each of LabelMe's exports has.

    Without `values`, a class's number is its position.
    """

    source: Path
    names: tuple[str, ...]
    values: tuple[Value, ...] | None = None

    def read(self, mask: Path, image: Path, drawn_on: str) -> tuple[np.ndarray, list[str]]:
        """As positions in the names that come with it."""
        stored = read_mask(mask, image, drawn_on)
        count = len(self.names)
        readings: list[tuple[np.ndarray, Sequence[int | None]]] = []
        if self.values is not None:
            in_colour = isinstance(self.values[0], str)
            codes = [code_of(value) for value in self.values]
            readings.append((stored.in_colours() if in_colour else stored.codes, codes))
        if self.values is None or isinstance(self.values[0], str):
            readings.append((stored.codes, range(count)))
        for pixels, listed in readings:
            found, indices = np.unique(pixels, return_inverse=True)
            table = {code: count for code in found.tolist() if code in _BLANKS or code < 0}
            table.update({code: at for at, code in enumerate(listed) if code is not None})
            if table.keys() >= set(found.tolist()):
                positions = np.array([table[code] for code in found.tolist()], np.int32)
                names = [*map(class_of, self.names), NO_LABEL]
                return positions[indices].reshape(pixels.shape), names
        raise InputError(
            f"{mask}: holds values that {self.source} does not name. Correct either, or keep "
            "one list of classes for all masks."
        )


def find_legends(tree: Tree, folders: Collection[Path], alone: bool = True) -> dict[Path, Legend]:
    """By the folder of masks. The list that came with pre-labels is theirs only, unless they are
    `alone` in the data set. Other lists are, if each folder has one above it and these disagree.
    """
    nearest = Nearest(list_files(tree))
    read = cache(read_class_list)
    sources = {folder: nearest.to(folder)[:1] for folder in folders}
    legends = {}
    if not alone or len({tuple(own) for own in sources.values()}) > 1:
        for folder in [x for x, own in sources.items() if own and is_prelabel(own[0])]:
            (source,) = sources.pop(folder)
            _, names, values = read(source)
            legends[folder] = Legend(source, tuple(names), tuple(values) if values else None)
    above = all(own and own[0].parent in (x, *x.parents) for x, own in sources.items())
    if above and len({own[0] for own in sources.values()}) > 1:
        with suppress(InputError):  # which is reported, unless the classes are given another way
            lists = {folder: read(own[0]) for folder, own in sources.items()}
            if all(x.values is None for x in lists.values()) and find_rivals(lists.values()):
                for folder, own in lists.items():
                    named = tuple(name for name in own.names if name != NO_LABEL)
                    legends[folder] = Legend(sources[folder][0], named)
    return legends
