"""Class folders."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from qd4v_core.data.finding.files import IMAGES, find_images, subfolders, walk
from qd4v_core.data.finding.looks import Look, look_of
from qd4v_core.data.finding.readings import flag_for
from qd4v_core.data.finding.tree import Tree, unwrap
from qd4v_core.data.finding.words import is_unlabelled, meaning, split_named
from qd4v_core.data.labels.unread import foreign_labels, no_labels
from qd4v_core.data.lists import find_lists
from qd4v_core.data.pairing import pair_files
from qd4v_core.data.splits import assign_splits, leave_out, settle
from qd4v_core.errors import InputError
from qd4v_core.progress import log
from qd4v_tools.readout.data.dataset import Data, ImageRef

_Row = tuple[ImageRef, str, str]


def read_class_folders(tree: Tree) -> Data:
    """``<class>/...``, with a level of split folders above or below, or with split lists."""
    root = tree.root
    _require_masks_beside_images(tree)
    files = {file.path: file for file in tree.sides.images}
    paths = list(files)
    inside = _classes_in(tree, root)
    splits = [(x, split) for x in subfolders(inside) if (split := tree.split_of(x))]
    # One such folder among others, with no folders inside, is a class, as in bus/, car/ and train/.
    if len(splits) >= min(2, len(subfolders(inside))) or any(subfolders(x) for x, _ in splits):
        rows = [
            row for x, split in splits for row in in_classes(_classes_in(tree, x), split, paths)
        ]
        others = [x for x in subfolders(inside) if not tree.split_of(x)]
        leave_out([path for folder in others for path in _below(folder, paths)], "no split")
    else:
        rows = list(in_classes(inside, "", paths))
        if all(below := [split_named(image.name.split("/")[1]) for image, _, _ in rows]):
            rows = [(x, name, str(split)) for (x, name, _), split in zip(rows, below, strict=True)]
    leave_out([Path(str(x.source)) for x, name, _ in rows if is_unlabelled(name)], "no class")
    rows = [row for row in rows if not is_unlabelled(row[1])]

    # In another tool's export, the folders above ``img/`` are its batches.
    batches = len({name for _, name, _ in rows}) < 2 or _are_batches(rows)
    if batches and (foreign := foreign_labels(tree)):
        raise foreign
    if len({name for _, name, _ in rows}) < 2 and all(meaning(x).role for _, x, _ in rows):
        raise no_labels(
            tree,
            f"{root} holds no labelled images. Expected a folder for each class, a CSV file of "
            "file names and labels, tags from a labelling tool, COCO keypoints, or joints.mat.",
        )
    log.info(f"Reading {inside} as a folder for each class.")
    placed = [files[Path(str(x.source))].in_split(split or None) for x, _, split in rows]
    found = settle(assign_splits(root, placed, find_lists(tree)))
    pairs = zip(rows, (found.get(file.path) for file in placed), strict=True)
    return Data.of_classes((x, name, split) for (x, name, _), split in pairs if split)


def _require_masks_beside_images(tree: Tree) -> None:
    """Those are left out. A folder of them may as well be a class."""
    images, masks, _ = tree.sides
    if tree.patterns.images or not masks:
        return
    folders = {file.path.parent for file in images}
    if not (apart := [file for file in masks if file.path.parent not in folders]):
        log.info(f"Left out the masks in {tree.root}, such as {masks[0].path}.")
        return
    ways = []
    in_labels = tree.place_of(apart[0].path.parent).role == "labels"
    if not (in_labels and pair_files(images, apart).labels and look_of(apart) == Look.FLAT):
        flag = flag_for(tree, "--images", images + apart)
        ways.append(f"If they are images of a class, add {flag}")
    if len({file.place.rest for file in images}) > 1:
        ways.append(f"To classify the other files, add {flag_for(tree, '--images', images)}")
    cause = f"{tree.root} holds masks, such as {apart[0].path}. To learn them, use train-seg."
    raise InputError("\n  ".join([cause, *ways]))


def _are_batches(rows: Sequence[_Row]) -> bool:
    return all(meaning(folder).role for folder in {x.name.split("/")[-2] for x, _, _ in rows})


def _classes_in(tree: Tree, folder: Path) -> Path:
    """Below a lone ``images/``, or a lone folder of its parent's name, as archives leave."""
    if tree.patterns.images:  # the deepest folder whose subfolders hold all of those
        named = _below(folder, [file.path for file in tree.sides.images])
        above = {path.parent.parent for path in named if path.parent != folder}
        return Path(os.path.commonpath(above)) if above else folder
    inner = [x for x in subfolders(folder) if any(names for _, names in walk(x, IMAGES))]
    lone = inner[0] if len(inner) == 1 and subfolders(inner[0]) else None
    if lone and (lone.name == folder.name or meaning(lone.name).role == "images"):
        return _classes_in(tree, lone)
    # Within a split, a lone folder may be its only class.
    if tree.split_of(folder) or (inside := unwrap(folder)) == folder:
        return folder
    return _classes_in(tree, inside)


def _below(folder: Path, paths: Sequence[Path]) -> list[Path]:
    return [path for path in paths if path.parts[: len(folder.parts)] == folder.parts]


def in_classes(folder: Path, split: str, among: Sequence[Path] | None = None) -> Iterator[_Row]:
    """`among` has the folder's images and others, if they have been listed already."""
    loose = 0
    for path in find_images(folder) if among is None else _below(folder, among):
        parts = path.parts[len(folder.parts) :]
        if len(parts) > 1:
            yield ImageRef("/".join(parts), path), parts[0], split
        else:
            loose += 1
    if loose:
        log.warning(f"Left out {loose} images in {folder} that are in no class's folder.")
