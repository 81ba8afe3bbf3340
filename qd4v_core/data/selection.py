"""Finds the splits of a folder's images without their labels, or as other commands make them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from qd4v_core.data.finding.places import File
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.finding.words import SPLITS, bare
from qd4v_core.data.lists import find_lists
from qd4v_core.data.splits import Assigned, assign_splits
from qd4v_core.errors import apart
from qd4v_core.progress import log, quietly
from qd4v_core.reporting.reports import CARVED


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
    """Less masks and previews."""
    images, masks, _ = tree.sides
    if masks:
        log.info(f"Left out the masks in {tree.root}, such as {masks[0].path}.")
    return images


def select(tree: Tree, divisions: Sequence[Division] = ()) -> Selection:
    """Where `divisions` disagree, as VOC's do, none's reported image is trained on."""
    images = plain_images(tree)
    if derived := tree.sides.derived:
        log.info(f"Left out {len(derived)} previews or the like, such as {derived[0].path}.")
    assigned = _assigned(tree, images, bool(divisions))
    for division in divisions:
        assigned.update(division.splits)
    for division in divisions:
        assigned.update({x: split for x, split in division.splits.items() if split == "train"})
    for division in divisions:
        assigned.update(dict.fromkeys(division.reported, division.report_split))
        if division.report_split == CARVED:
            log.info(
                f"With this seed {division.command} reports on {len(division.reported)} of the "
                "training images, so they are not trained on."
            )
    others: dict[str, list[File]] = {}
    for file in images:
        if file.path in assigned:
            others.setdefault(assigned[file.path] or "train", []).append(file)
    train = others.pop("train", [])
    has_train = "train" in assigned.values()
    unsplit = {x.path for x in train if has_train and assigned[x.path] is None}
    return Selection(train, others, unsplit)


def find_splits(root: Path) -> dict[str, list[Path]]:
    """Every image that is no mask or preview, by the split that its folders or lists give it."""
    train, others, _ = select(Tree(root))
    found = {"train": train, **others}
    return {name: [file.path for file in found.get(name, [])] for name in SPLITS}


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
