"""Masks whose folders each number the classes in their own way."""

from collections.abc import Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qd4v_dense.data.boxes.records import NO_LABEL
from qd4v_dense.data.masks.class_lists import find_rivals, list_files, read_class_list
from qd4v_dense.data.masks.files import IGNORE, read_mask
from qd4v_dense.data.masks.polygons import class_of
from qd4v_pretrain.core.errors import InputError
from qd4v_pretrain.data.finding.nearest import Nearest
from qd4v_pretrain.data.finding.tree import Tree


class Legend(NamedTuple):
    """A list that numbers the classes for some masks only, as each of LabelMe's exports has."""

    source: Path
    names: tuple[str, ...]

    def read(self, mask: Path, image: Path, drawn_on: str) -> tuple[np.ndarray, list[str]]:
        """As positions in the names that come with it."""
        codes, count = read_mask(mask, image, drawn_on).codes.astype(np.int32), len(self.names)
        blank = (codes == IGNORE) | (codes < 0)
        if (codes[~blank] >= count).any():
            raise InputError(
                f"{mask}: holds values that {self.source} does not name. Correct either, or keep "
                "one list of classes for all masks."
            )
        return np.where(blank, count, codes), [*map(class_of, self.names), NO_LABEL]


def find_legends(tree: Tree, folders: Collection[Path]) -> dict[Path, Legend]:
    """By the folder of masks, if each has a list of names above it and these disagree."""
    nearest, read = Nearest(list_files(tree)), cache(read_class_list)
    sources = {folder: nearest.to(folder)[:1] for folder in folders}
    above = all(own and own[0].parent in (x, *x.parents) for x, own in sources.items())
    if above and len({own[0] for own in sources.values()}) > 1:
        with suppress(InputError):  # which is reported, unless the classes are given another way
            lists = {folder: read(own[0]) for folder, own in sources.items()}
            if all(x.values is None for x in lists.values()) and find_rivals(lists.values()):
                return {
                    folder: Legend(sources[folder][0], tuple(x for x in own.names if x != NO_LABEL))
                    for folder, own in lists.items()
                }
    return {}
