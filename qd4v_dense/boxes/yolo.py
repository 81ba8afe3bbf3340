"""Reads YOLO's labels: a text file for each picture, and ``data.yaml`` or a list of names."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from qd4v_dense.boxes.records import Box, Labelled, class_name, corners_around
from qd4v_dense.boxes.sidecars import read_each
from qd4v_pretrain.errors import InputError
from qd4v_pretrain.progress import log
from qd4v_pretrain.reading import limits
from qd4v_pretrain.reading.lists import Lists, find_lists
from qd4v_pretrain.reading.pairing import pair_files, split_pairs
from qd4v_pretrain.reading.texts import mentions, read_lines, read_yaml
from qd4v_pretrain.reading.tree import File, Tree
from qd4v_pretrain.reading.words import SPLITS

_NAME_FILES = r"(_?classes|labels|obj)\.txt|.*\.names"


def read_yolo(tree: Tree, wanted: Sequence[str]) -> dict[str, list[Labelled]] | None:
    pairing = pair_files(tree.pictures(), tree.files(".txt"))
    first = (read_lines(x.path, limits.SMALL_FILE_MB)[:1] for x in pairing.labels.values())
    if not any(re.match(r"\S+[\s,]+[-\d.]", line) for lines in first for line in lines):
        return None  # such as captions
    path, settings = _settings(tree)
    names = _names(tree, path, settings)
    folders, lists = _places(path, settings) if path else ({}, {})
    pairing = replace(pairing, pictures=[_in_split(file, folders) for file in pairing.pictures])

    def find() -> Mapping[Path, Lists]:
        return {tree.root: lists} if lists else find_lists(tree)

    splits = split_pairs(tree.root, pairing, find, wanted, "text file", optional=True)
    posed = "kpt_shape" in settings
    return read_each(splits, lambda file, picture: read_labels(file, picture, names, posed))


def read_labels(
    path: Path, picture: Path, names: Mapping[int, str] | None, posed: bool = False
) -> Labelled:
    """A line is a class's number, and then a box's centre and size, or a polygon's corners."""
    boxes = []
    for line in read_lines(path, limits.SMALL_FILE_MB):
        # Between spaces, a comma is a decimal one.
        words = (
            line.replace(",", ".").split()
            if re.search(r"[^,\s]\s+[^,\s]", line)
            else line.split(",")
        )
        try:
            boxes.append(_box([float(word) for word in words[: 5 if posed else None]], names))
        except (ValueError, OverflowError) as error:
            raise InputError(f"{path}: in `{line:.60}`, {error}. Correct it.") from None
    return Labelled(picture, path, None, boxes, relative=True)


def _box(numbers: Sequence[float], names: Mapping[int, str] | None) -> Box:
    label, *values = numbers
    if not all(map(math.isfinite, numbers)) or label < 0 or label % 1:
        raise ValueError("the class is not a whole number from 0, or a number is not finite")
    if names is not None and label not in names:
        raise ValueError(f"the class has no name: there are {len(names)}, counted from 0")
    if len(values) < 4:
        raise ValueError("there are fewer than five numbers")
    if max(values) > 2:
        raise ValueError("the coordinates are not shares of the picture's size, from 0 to 1")
    name = str(int(label)) if names is None else names[int(label)]
    if len(values) < 6:  # a fifth is a model's confidence
        x, y, width, height = values[:4]
        return Box(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
    polygon = values[: len(values) // 2 * 2]
    return Box(name, corners_around(polygon), outline=[polygon])


def _settings(tree: Tree) -> tuple[Path | None, dict[str, Any]]:
    found = [path for path in tree.named(r".*\.ya?ml") if mentions(path, "names")]
    found = [path for path in found if path.stem.lower() in ("data", "dataset")][:1] or found
    if len(found) > 1:
        raise InputError(f"{found[0]} and {found[1]} both name classes. Call one data.yaml.")
    settings = read_yaml(found[0]) if found else {}
    if not isinstance(settings, dict):
        raise InputError(f"{found[0]}: has no keys. Write `names: [first, second]` in it.")
    return (found[0] if found else None), settings


def _names(tree: Tree, path: Path | None, settings: Mapping[str, Any]) -> dict[int, str] | None:
    listed = settings.get("names")
    if listed is None:
        if not (files := tree.named(_NAME_FILES)):
            log.warning("No data.yaml or classes.txt names the classes, so they go by number.")
            return None
        path, listed = files[0], read_lines(files[0], limits.SMALL_FILE_MB)
    try:
        pairs = enumerate(listed) if isinstance(listed, list) else listed.items()
        return {int(number): class_name(name) for number, name in pairs}
    except (ValueError, AttributeError):
        raise InputError(f"{path}: write its names like `names: [first, second]`.") from None


def _places(path: Path, settings: Mapping[str, Any]) -> tuple[dict[Path, str], Lists]:
    """The splits' folders and lists. Their paths are often another machine's, so the ends count."""
    folders: dict[Path, str] = {}
    lists: Lists = {}
    for split in SPLITS:
        entries = settings.get(split) or []
        for entry in entries if isinstance(entries, list) else [entries]:
            parts = [x for x in re.split(r"[\\/\0]", str(entry)[:200]) if x not in ("", ".", "..")]
            ends = (path.parent.joinpath(*parts[start:]) for start in range(len(parts)))
            found = next((end for end in ends if end.exists()), None)
            if found is not None and found.is_dir():
                folders.setdefault(found, split)
            elif found is not None and found not in lists.values():
                lists[split] = found
    # One folder for both train and val is no division.
    return (folders if len(set(folders.values())) > 1 else {}), lists


def _in_split(file: File, folders: Mapping[Path, str]) -> File:
    split = next((folders[x] for x in file.path.parents if x in folders), file.place.split)
    return File(file.path, file.place._replace(split=split))
