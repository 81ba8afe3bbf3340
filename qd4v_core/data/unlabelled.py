"""Finds the images with no labels that a run may learn from."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from qd4v_core.data.decoding.bands import Bands
from qd4v_core.data.decoding.survey import Seen, check_each, look_at
from qd4v_core.data.finding.files import IMAGES
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.lists import find_lists
from qd4v_core.data.relations import related_files
from qd4v_core.data.selection import plain_images
from qd4v_core.data.splits import assign_splits, set_aside
from qd4v_core.errors import InputError, apart
from qd4v_core.progress import log, quietly

T = TypeVar("T")
MOST_LEARNT, MOST_OPENED = 200, 400  # images


class Unlabelled(NamedTuple):
    """`images` are related to no reported one. Those that are `familiar` are related to a labelled
    one, which a fold may score.
    """

    images: Sequence[Seen] = ()
    familiar: Collection[Path] = ()

    def for_fit(self, in_a_fold: bool) -> list[Seen]:
        return [x for x in self.images if not (in_a_fold and x.path in self.familiar)]


def evenly_spaced(items: Sequence[T], most: int) -> list[T]:
    return [items[i] for i in np.linspace(0, len(items) - 1, min(most, len(items)), dtype=int)]


def images_in(folder: Path) -> list[Path]:
    if not (paths := [file.path for file in plain_images(Tree(folder))]):
        raise InputError(f"{folder} holds no images. Pass the folder of unlabelled ones.")
    return paths


def in_data_folder(tree: Tree, learnt: Collection[Path], labelled: Collection[Path]) -> list[Path]:
    """Those that are not `labelled`, and are set aside or lie among the images to be `learnt`.
    A folder or a list may still give one to val or test. Other folders may hold anything.
    """
    homes, files = {path.parent for path in learnt}, tree.sides.images
    others = [x for x in files if x.path.parent in homes]
    others += [x for x in tree.files(*IMAGES) if set_aside(x.path, tree.root)]
    found = [x.path for x in others if x.path not in labelled and x.place.split in (None, "train")]
    if not found:
        return []
    splits = {}
    with quietly(), apart() as problems, suppress(InputError):  # its reader has had its say
        splits = assign_splits(tree.root, files, find_lists(tree))
        problems.clear()
    return [path for path in found if splits.get(path) in (None, "train")]


def usable(
    paths: Sequence[Path], learnt: Sequence[Seen], reported: Sequence[Seen], bands: Bands | None
) -> Unlabelled:
    """Each once, and evenly spaced among the `paths` if those are too many."""
    problems: list[str] = []

    def look(path: Path) -> Seen | None:
        try:
            return look_at(path, bands)
        except InputError as error:
            problems.append(str(error))
            return None

    known = {x.digest for x in (*learnt, *reported)}
    new: dict[bytes, Seen] = {}
    opened = evenly_spaced(list(dict.fromkeys(paths)), MOST_OPENED)
    for _, seen in check_each(opened, look, "Checking unlabelled images"):
        if seen is not None and seen.digest not in known:
            new.setdefault(seen.digest, seen)
    if problems:
        log.warning(f"Left out {len(problems)} unlabelled images. For example, {min(problems)}")
    barred = related_files([x.path for x in new.values()], [x.path for x in reported])
    allowed = [x for x in new.values() if x.path not in barred]
    if copies := len(opened) - len(problems) - len(allowed):
        log.info(f"Left out {copies} unlabelled images that are copies, or like reported ones.")
    images = evenly_spaced(allowed, MOST_LEARNT)
    familiar = related_files([x.path for x in images], [x.path for x in learnt])
    return Unlabelled(images, frozenset(familiar))
