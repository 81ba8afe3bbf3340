"""Chooses the images that pre-training may learn from: none that a command reports on."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from qd4v_core.data.finding.places import File
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.finding.words import SPLITS, bare
from qd4v_core.data.groups import find_groups
from qd4v_core.data.lists import find_lists
from qd4v_core.data.relations import Relations
from qd4v_core.data.roles import CARVED, names_under
from qd4v_core.data.split_records import AS_PUBLISHED, BY_CONTENT
from qd4v_core.data.splits import Assigned, assign_splits
from qd4v_core.errors import apart, some
from qd4v_core.progress import log, quietly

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


def set_aside(
    train: Sequence[File], seed: int, root: Path, by: str
) -> tuple[list[File], list[File]]:
    """The rest, and a seeded part to report on, where the data has no other."""
    groups = [[file] for file in train]
    if by == BY_CONTENT:
        relations = _relations(train, root, by)
        keys, members = relations.keys(list(relations.files)), defaultdict(list)
        for name, file in zip(relations.files, train, strict=True):
            members[keys[name]].append(file)
        groups = list(members.values()) if len(members) > 1 else groups
    count = min(max(_FEWEST, min(int(_FRACTION * len(train)), _MOST)), len(train) // 2)
    chosen = set[Path]()
    random.Random(seed).shuffle(groups)
    for group in sorted(groups, key=lambda group: len(group) > 2 * count):
        if len(chosen) < count:
            chosen.update(file.path for file in group)
    return [x for x in train if x.path not in chosen], [x for x in train if x.path in chosen]


def less_copies(train: Sequence[File], reported: Sequence[File], root: Path, by: str) -> list[File]:
    """Less the images that are related to `reported` ones."""
    if by == AS_PUBLISHED or not reported:
        return list(train)
    relations = _relations([*train, *reported], root, by)
    own, others = (_names(files, root) for files in (train, reported))
    twins = relations.twins(own, others)
    kept = [file for file, name in zip(train, own, strict=True) if name not in twins]
    if not twins:
        return kept
    what = f"related to reported ones, such as {some(list(twins), 3)}"
    if 2 * len(kept) < len(train) and by != BY_CONTENT:
        log.warning(f"Most of the training images are {what}, so the score means little.")
        return list(train)
    if len(kept) >= 2:  # with fewer, all are trained on, and give no score
        log.warning(f"Not training on {len(twins)} images that are {what}.")
    return kept


def _relations(files: Sequence[File], root: Path, by: str) -> Relations:
    names = _names(files, root)
    groups = find_groups(None, root, names) if by == BY_CONTENT else None
    paths = {name: file.path for name, file in zip(names, files, strict=True)}
    return Relations(paths, groups, by == BY_CONTENT)


def _names(files: Sequence[File], root: Path) -> list[str]:
    return names_under(root, (file.path for file in files))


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
