"""Split lists: text files such as ``train.txt``, with a picture on each line."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from qd4v_pretrain.errors import InputError, report_problems
from qd4v_pretrain.progress import log
from qd4v_pretrain.reading.finder import Finder
from qd4v_pretrain.reading.texts import read_lines
from qd4v_pretrain.reading.tree import File, Tree
from qd4v_pretrain.reading.words import SPLITS, meaning

Lists = dict[str, Path]

_FOLDERS = ("imagesets/main", "imagesets/segmentation", "imagesets", "splits", "split", ".")


def find_lists(tree: Tree, masks: bool = False) -> dict[Path, Lists]:
    """By the folder whose pictures they divide. With `masks`, VOC's lists for those come first."""
    order = [_FOLDERS[1], *_FOLDERS] if masks else list(_FOLDERS)
    found: dict[Path, dict[int, list[Path]]] = {}
    for path in tree.named(r".*(train|val|test).*\.txt"):
        if meaning(path.stem).split and meaning(path.stem).role != "labels":
            inside = path.parent.relative_to(tree.root).as_posix().lower()
            rank, folder = next(
                x for x in enumerate(order) if x[1] == "." or f"/{inside}".endswith(f"/{x[1]}")
            )
            top = path.parents[len(Path(folder).parts)]
            found.setdefault(top, {}).setdefault(rank, []).append(path)
    return {top: _by_split(ranked[min(ranked)]) for top, ranked in found.items()}


def _by_split(paths: Sequence[Path]) -> Lists:
    both = [path for path in paths if "trainval" in path.stem.lower()]
    lists: Lists = {}
    for path in paths:
        if path not in both and lists.setdefault(str(meaning(path.stem).split), path) != path:
            rival = lists[str(meaning(path.stem).split)]
            raise InputError(f"{rival} and {path} list the same split. Move one away.")
    if both and "train" not in lists:
        lists = {**{k: path for k, path in lists.items() if k == "test"}, "train": both[0]}
    return lists


def apply_lists(
    root: Path, pictures: Sequence[File], lists: Mapping[Path, Lists]
) -> dict[Path, str]:
    """The listed pictures' splits. A picture answers to the lists that are nearest above it."""
    owned: dict[Path, list[File]] = {}
    for file in pictures:
        owned.setdefault(next((x for x in file.path.parents if x in lists), root), []).append(file)
    splits: dict[Path, str] = {}
    problems = []
    for top, files in owned.items():
        finder = Finder(top, files)
        for split, path in sorted(lists.get(top, {}).items(), key=lambda x: SPLITS.index(x[0])):
            if not (lines := read_lines(path)):
                log.warning(f"{path} lists no pictures, so there is no {split} split.")
            for line in lines:
                picture = finder(_name_in(line, finder))
                if picture is not None and splits.setdefault(picture, split) != split:
                    problems.append(f"{picture}: in {splits[picture]} and again in {split}")
            problems += [f"{path.name}: {problem}" for problem in finder.problems]
            finder.problems.clear()
    report_problems(f"The split lists of {root} do not fit its pictures. Correct them:", problems)
    if splits:
        paths = [path for top in owned for path in lists.get(top, {}).values()]
        rest = f" The {len(pictures) - len(splits)} pictures in none of them are left out."
        names = ", ".join(path.relative_to(root).as_posix() for path in paths)
        log.info(f"The splits are those of {names}.{rest * (len(pictures) > len(splits))}")
    return splits


def _name_in(line: str, finder: Finder) -> str:
    """A line may name the annotation in the picture's place, or go on to its mask or class."""
    names = (line, re.sub(r"\.\w{1,4}$", "", line), re.split(r"[\s,;]", line)[0])
    return next((name for name in names if finder.knows(name)), line)
