"""Finds split lists: such as ``train.txt``, with an image on each line, or ``splits.json``."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from qd4v_core.data.decoding.texts import read_json, read_lines, read_yaml
from qd4v_core.data.finding.files import IMAGES
from qd4v_core.data.finding.finder import Finder
from qd4v_core.data.finding.places import File
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.finding.words import SPLIT_FILES, SPLITS, meaning, split_named
from qd4v_core.data.labels.tables import read_table
from qd4v_core.errors import InputError

_FOLDERS = ("imagesets/main", "imagesets/segmentation", "imagesets", "splits", "split", ".")
_ELSEWHERE = len(_FOLDERS) + 1


class Lists(NamedTuple):
    """Each of `files` lists the split beside it or, beside None, all of them.

    Lists that are `certain` were meant for these images. If one has `rivals`, nothing says which
    of them is meant.
    """

    files: Sequence[tuple[Path, str | None]]
    certain: bool = True
    rivals: Sequence[Path] = ()
    passed_over: Sequence[File] = ()  # by --images. A list may name them

    def read(self, finder: Finder) -> list[tuple[Path, str, list[str]]]:
        """Each file's lines for each split, train first."""
        found = []
        for path, split in self.files:
            own = {split: read_lines(path)} if split else _all_splits(path, finder)
            found += [(path, name, lines) for name, lines in own.items()]
        return sorted(found, key=lambda entry: SPLITS.index(entry[1]))


def find_lists(tree: Tree, masks: bool = False) -> dict[Path, Lists]:
    """By the folder whose images they divide. With `masks`, VOC's lists for those come first."""
    order = ["imagesets/segmentation", *_FOLDERS] if masks else list(_FOLDERS)
    paths = [
        path
        for path in tree.named(rf".*(train|val|test).*\.txt|{SPLIT_FILES}")
        if _is_for_all(path) or (meaning(path.stem).split and meaning(path.stem).role != "labels")
    ]
    folders = {file.path.parent for file in tree.files(*IMAGES)} if paths else set()
    above_images = {above for folder in folders for above in (folder, *folder.parents)}
    found: dict[Path, dict[tuple[int, bool], list[Path]]] = {}
    for path in paths:
        inside = path.parent.relative_to(tree.root).as_posix().lower()
        rank, folder = next(
            (rank, folder)
            for rank, folder in enumerate(order)
            if folder == "." or f"/{inside}".endswith(f"/{folder}")
        )
        top = path.parents[len(Path(folder).parts)]
        while top not in above_images and top != tree.root:  # as in meta/train.txt
            top, rank = top.parent, _ELSEWHERE
        found.setdefault(top, {}).setdefault((rank, _is_for_all(path)), []).append(path)
    others = [file for file in tree.files(*IMAGES) if file.path in tree.passed_over]
    return {
        top: _by_split(ranked[min(ranked)], min(ranked)[0] != _ELSEWHERE)._replace(
            passed_over=others
        )
        for top, ranked in found.items()
    }


def _is_for_all(path: Path) -> bool:
    return bool(re.fullmatch(SPLIT_FILES, path.name, re.I))


def _by_split(paths: Sequence[Path], certain: bool) -> Lists:
    if _is_for_all(paths[0]):
        return Lists([(paths[0], None)], False, paths[:2] if len(paths) > 1 else ())
    # VOC has a list <class>_<split>.txt for each class, and one of its classes is the train.
    plain = {path.stem.lower() for path in paths if split_named(path.stem)}
    in_voc = paths[0].parent.parent.name.lower() == "imagesets"
    parts = {path: path.stem.lower().rpartition("_") for path in paths}
    paths = [x for x in paths if not (parts[x][0] and parts[x][2] in plain and in_voc)]
    paths = [x for x in paths if not (parts[x][0] == "train" and split_named(parts[x][2]))]
    both = [path for path in paths if "trainval" in path.stem.lower()]
    lists: dict[str | None, Path] = {}
    for path in paths:
        if path not in both and lists.setdefault(split := meaning(path.stem).split, path) != path:
            return Lists([], certain, (lists[split], path))
    if both and "train" not in lists:
        lists = {**{k: path for k, path in lists.items() if k == "test"}, "train": both[0]}
    return Lists([(path, split) for split, path in lists.items()], certain)


def _all_splits(path: Path, finder: Finder) -> Mapping[str, list[str]]:
    """From a table with a column of splits, or from JSON or YAML with a list under each split."""
    found: dict[str, list[str]] = {}
    if path.suffix.lower() in (".csv", ".tsv"):
        table = read_table(path, finder)
        try:
            for row in table.rows:
                if split := table.split_of(row):
                    found.setdefault(split, []).append(row[table.key])
        except ValueError as error:
            raise InputError(f"{path}: in the row of {error}. Correct it.") from None
    else:
        document = read_json(path) if path.suffix.lower() == ".json" else read_yaml(path)
        for key, names in document.items() if isinstance(document, dict) else ():
            if (split := split_named(key)) and isinstance(names, list):
                found.setdefault(split, []).extend(map(str, names))
    if not found:
        raise InputError(
            f"{path} does not say which images are train, val and test. Write a list of file "
            "names under each of those keys, or a column called split, or rename the file."
        )
    return found
