"""Chooses the images that pre-training may learn from: none that a command reports on."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from qd4v_pretrain.core.errors import apart
from qd4v_pretrain.core.progress import log, quietly
from qd4v_pretrain.data.carving import at_random
from qd4v_pretrain.data.copies import without_copies
from qd4v_pretrain.data.finding.places import File
from qd4v_pretrain.data.finding.tree import Tree
from qd4v_pretrain.data.finding.words import bare, meaning
from qd4v_pretrain.data.lists import find_lists
from qd4v_pretrain.data.pairing import pair_files
from qd4v_pretrain.data.roles import CARVED
from qd4v_pretrain.data.splits import Assigned, assign_splits

_FRACTION, _FEWEST, _MOST = 0.15, 4, 512  # of the images that are set aside for the report


class Division(NamedTuple):
    """How a training `command` divides the images that it has labels for."""

    command: str
    splits: Mapping[Path, str]
    reported: Sequence[Path]
    report_split: str


FindDivisions = Callable[[Tree], Sequence[Division]]


class Selection(NamedTuple):
    """`others` has the images of val and test, and those of train that a command reports on."""

    train: list[File]
    others: dict[str, list[File]]
    unsplit: set[Path]  # those of train that lie beside the splits, and not in one


def plain_images(tree: Tree) -> list[File]:
    """Less masks and previews. A folder that is only called ``mask`` may be a class."""
    images, masks, _ = tree.sides
    if not masks:
        return images
    top = len(tree.root.parts)
    among_images = any(meaning(x).role == "images" for x in masks[0].path.parts[top:-1])
    apart_from_them = any(x.place.role == "images" for x in images) and not among_images
    if apart_from_them or pair_files(images, masks).labels:
        log.info(f"Left out the masks in {tree.root}, such as {masks[0].path}.")
        return images
    return sorted(images + masks, key=lambda file: file.path.parts)


def select(tree: Tree, divisions: Sequence[Division] = ()) -> Selection:
    """Where `divisions` disagree, as VOC's do, none's reported image is trained on."""
    images = plain_images(tree)
    if derived := tree.sides.derived:
        log.info(f"Left out {len(derived)} previews or the like, such as {derived[0].path}.")
    assigned = _assigned(tree, images, bool(divisions))
    for division in divisions:
        assigned.update(division.splits)
    assigned.update((x, k) for own in divisions for x, k in own.splits.items() if k == "train")
    for division in divisions:
        assigned.update(dict.fromkeys(division.reported, division.report_split))
        if division.report_split == CARVED:
            log.info(
                f"With this seed {division.command} reports on {len(division.reported)} of the "
                "training images, so they are not trained on."
            )
    train, others = list[File](), dict[str, list[File]]()
    for file in (x for x in images if x.path in assigned):
        split = assigned[file.path] or "train"
        (train if split == "train" else others.setdefault(split, [])).append(file)
    has_train = "train" in assigned.values()
    unsplit = {x.path for x in train if has_train and assigned[x.path] is None}
    return Selection(train, others, unsplit)


def _assigned(tree: Tree, images: Sequence[File], again: bool) -> Assigned:
    """An image in no list is left out only if it was passed over: if it lies among listed ones,
    and has a label file as they do.
    """
    if again:  # each command's own reading counts, and has said what there is to say
        with quietly(), apart() as problems:
            assigned = assign_splits(tree.root, images, find_lists(tree))
            problems.clear()
    else:
        assigned = assign_splits(tree.root, images, find_lists(tree))
    if len(assigned) < len(images):
        listed = {path.parent for path in assigned}
        labels = {bare(file.path.stem) for file in (*tree.sides.masks, *tree.label_files)}
        by_files = any(bare(path.stem) in labels for path in assigned)
        for path, place in images:
            unlabelled = by_files and bare(path.stem) not in labels
            if path not in assigned and (unlabelled or path.parent not in listed):
                assigned[path] = place.split
    return assigned


def set_aside(train: Sequence[File], seed: int) -> tuple[list[File], list[File]]:
    """The rest, and a seeded part to report on, where the data has no other."""
    count = min(max(_FEWEST, min(int(_FRACTION * len(train)), _MOST)), len(train) // 2)
    rest, chosen = at_random((count + 0.5) / len(train), seed)(train, 1)
    return rest, chosen


def less_copies(train: Sequence[File], reported: Sequence[File]) -> list[File]:
    return without_copies(train, [file.path for file in reported], lambda file: file.path)


def class_folders(root: Path, files: Sequence[File]) -> dict[Path, str]:
    """Each image's class folder, or "" if it is in none."""
    splits = Counter(file.place.split for file in files)
    # A lone `train` or `test` among other folders, with none inside, is a class of that name.
    lone = (
        len(splits) == 2 and splits[None] and not any(x.place.split and x.place.rest for x in files)
    )
    rests = {file.place.rest for file in files}
    shared = 0  # folders that all lie in, as archives leave them
    levels = zip(*(rest.split("/") for rest in rests), strict=False)
    while len(rests) > 1 and len(set(next(levels, ()))) == 1:
        shared += 1
    return {
        path: place.home.name
        if lone and place.split and place.home.parent == root
        else [*place.rest.split("/"), ""][shared]
        for path, place in files
    }
