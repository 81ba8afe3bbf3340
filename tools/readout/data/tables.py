"""Finds a data set's CSV files of labels, and gives each row its image and its split."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from qd4v_core.data.finding.files import IMAGES, is_hidden, subfolders
from qd4v_core.data.finding.finder import Finder
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.finding.words import (
    CLASS_LISTS,
    SPLIT_FILES,
    split_in,
    split_named,
)
from qd4v_core.data.labels.formats import SHEETS
from qd4v_core.data.labels.tables import read_table
from qd4v_core.data.lists import find_lists
from qd4v_core.data.splits import assign_splits, leave_out, settle_labelled
from qd4v_core.errors import InputError, report_problems
from qd4v_core.progress import log
from qd4v_tools.readout.data.dataset import ImageRef


class Row(NamedTuple):
    """`cells` are by the title of their column, less those of the image and its split."""

    image: ImageRef
    split: str
    cells: dict[str, str]


class Rows(NamedTuple):
    """Those of all files, and each file's titles."""

    rows: list[Row]
    titles: dict[Path, list[str]]


def find_tables(tree: Tree, root: Path) -> list[Path]:
    """``labels.csv``, or else the files named after splits, or else the only one. Failing those in
    `root`, the tables in its folders.

    Beside split folders of classes, a table with any other name is taken for notes.
    """
    ours = {file.path for file in tree.in_format("table", "csv")}
    found = [
        path
        for path, _ in tree.files(".csv", ".tsv")
        if path.parent == root
        and not path.name.startswith("predictions")
        and (path in ours or not _is_for_others(tree, path))
    ]
    if not found and len(subfolders(root)) <= 1:
        found = [x for x in sorted(root.iterdir()) if x.suffix in SHEETS and not is_hidden(x.name)]
    usual = [x for x in found if x.stem == "labels"] or [x for x in found if split_named(x.stem)]
    if usual:
        return usual
    if sum(path.is_dir() for path in (root / "train").glob("[!.]*")) > 1 and found:
        log.info(f"Reading class folders. To read {found[0]} in their place, pass it as --data.")
        return []
    if not found:
        return _in_folders(tree)
    by_split = [path for path in found if split_in(path.stem)]
    if not by_split and len(found) > 1:
        raise InputError(f"{found[0]} and {found[1]} could both be the labels. Pass one as --data.")
    return by_split or found


def _is_for_others(tree: Tree, path: Path) -> bool:
    """A list of classes, a foreign format, or a table of nothing but splits."""
    if re.fullmatch(SPLIT_FILES, path.name, re.I):
        return len(read_table(path, Finder(tree.root, tree.files(*IMAGES))).header) <= 2
    foreign = any(file.path == path for file in tree.label_files)
    return foreign or bool(re.fullmatch(CLASS_LISTS, path.name, re.I))


def _in_folders(tree: Tree) -> list[Path]:
    """One in each split's folder, beside its images, or those in a folder of labels."""
    holders = {file.path.parent for file in tree.files(*IMAGES)}
    found = [
        file
        for file in tree.in_format("table")
        if file.place.home == file.path.parent
        and (file.place.role or file.place.split)
        and {file.path.parent, file.path.parent / "images", file.path.parent.parent / "images"}
        & holders
    ]
    splits = [split_in(path.stem) or place.split for path, place in found]
    return [file.path for file in found] if len(set(splits)) == len(splits) else []


def read_rows(tree: Tree, paths: Sequence[Path], alone: bool = False) -> Rows:
    """A split column comes first, then the file's name, then lists, and then folders.

    A file that the user named, `alone`, is all train unless it has a train split.
    """
    finder = Finder(tree.root, tree.files(*IMAGES))
    places = {file.path: file.place for file in tree.files(".csv", ".tsv")}
    found: list[tuple[ImageRef, str | None, dict[str, str]]] = []
    titles, around = {}, {}
    for path in paths:
        table = read_table(path, finder)
        folder = places[path].split if path in places else None
        kept = [i for i, x in enumerate(table.header) if x and i not in (table.key, table.split_at)]
        titles[path] = [table.header[index] for index in kept]
        for cells in table.rows:
            try:
                split = table.split_of(cells) or split_in(path.stem)
            except ValueError as error:
                finder.problems.append(str(error))
                continue
            if file := finder(cells[table.key], split or folder, path.parent):
                own = {table.header[index]: cells[index] for index in kept}
                found.append((ImageRef(cells[table.key], file), split, own))
                around[file] = finder.files[file].place.split or folder
        report_problems(f"{path} has rows that cannot be used. Correct or remove:", finder.problems)
        finder.problems = []

    splits: dict[Path, str] = {}
    if not all(split for _, split, _ in found):
        images = [x.in_split(around.get(x.path, x.place.split)) for x in finder.files.values()]
        assigned = assign_splits(tree.root, images, find_lists(tree))
        splits = settle_labelled(assigned, around, alone)
    if not alone:
        leave_out([x.path for x in tree.images() if x.path not in around], "no row in a table")
    divided = ((x, split or splits.get(Path(str(x.source))), own) for x, split, own in found)
    return Rows([Row(x, split, own) for x, split, own in divided if split], titles)
