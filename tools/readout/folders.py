"""Class folders."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from qd4v_pretrain.errors import InputError, NoLabelsError
from qd4v_pretrain.progress import log
from qd4v_pretrain.reading.files import PICTURES, find_pictures, subfolders
from qd4v_pretrain.reading.lists import apply_lists, find_lists
from qd4v_pretrain.reading.pairing import pair_files
from qd4v_pretrain.reading.tree import Tree, unwrap
from qd4v_pretrain.reading.words import meaning, split_named
from qd4v_tools.readout.data import Data, Picture

_Row = tuple[Picture, str, str]


def read_class_folders(root: Path) -> Data:
    """``<class>/...``, with a level of split folders above or below, or with split lists."""
    tree = Tree(root)
    if masks := pair_files(*tree.pictures_and_masks()).labels:
        raise InputError(
            f"{root} holds pictures and masks, such as {next(iter(masks.values())).path}. Use "
            "train-seg, or if that is a class's folder, give it another name."
        )
    inside = _classes_in(root)
    splits = [(x, split) for x in subfolders(inside) if (split := meaning(x.name).split)]
    # One among other folders, with no classes inside, is a class itself: a train.
    if len(splits) >= min(2, len(subfolders(inside))) or any(subfolders(x) for x, _ in splits):
        rows = [row for x, split in splits for row in in_classes(_classes_in(x), split)]
    else:
        rows = _divided(list(in_classes(inside, "train")), tree)
    if len({name for _, name, _ in rows}) < 2 and all(meaning(x).role for _, x, _ in rows):
        raise NoLabelsError(
            f"{root} holds no labelled pictures. Expected a folder for each class, a CSV file of "
            "file names and labels, COCO keypoints, or joints.mat."
        )
    log.info(f"Reading {inside} as a folder for each class.")
    return Data.of_classes(rows)


def _classes_in(folder: Path) -> Path:
    """Below a lone ``images/``, or a lone folder of its parent's name, as archives leave."""
    inner = subfolders(folder)
    lone = inner[0] if len(inner) == 1 and subfolders(inner[0]) else None
    if lone and (lone.name == folder.name or meaning(lone.name).role == "pictures"):
        return _classes_in(lone)
    # Within a split, a lone folder may be its only class.
    return folder if meaning(folder.name).split else unwrap(folder)


def _divided(rows: list[_Row], tree: Tree) -> list[_Row]:
    below = [split_named(picture.name.split("/")[1]) for picture, _, _ in rows]
    if not all(below):
        listed = apply_lists(tree.root, tree.files(*PICTURES), find_lists(tree))
        below = [listed.get(Path(str(x.source))) if listed else "train" for x, _, _ in rows]
    return [(x, name, split) for (x, name, _), split in zip(rows, below, strict=True) if split]


def in_classes(folder: Path, split: str) -> Iterator[_Row]:
    loose = 0
    for path in find_pictures(folder):
        parts = path.relative_to(folder).parts
        if len(parts) > 1:
            yield Picture("/".join(parts), path), parts[0], split
        else:
            loose += 1
    if loose:
        log.warning(f"Left out {loose} pictures in {folder} that are in no class's folder.")
