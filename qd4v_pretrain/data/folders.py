"""Finds the images to pre-train on, and their labels if they have any."""

from __future__ import annotations

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from qd4v_core.data.decoding.bands import Bands
from qd4v_core.data.decoding.texts import read_lines
from qd4v_core.data.finding.patterns import NO_PATTERNS, Patterns
from qd4v_core.data.finding.places import File
from qd4v_core.data.finding.tree import Tree, unwrap
from qd4v_core.data.finding.words import is_unlabelled
from qd4v_core.data.groups import find_groups
from qd4v_core.data.learnt import names_under
from qd4v_core.data.relations import Relations
from qd4v_core.data.selection import Division, FindDivisions, select
from qd4v_core.data.split_records import AS_PUBLISHED, BY_CONTENT
from qd4v_core.data.splits import leave_out
from qd4v_core.errors import InputError, some
from qd4v_core.progress import log
from qd4v_core.reporting.reports import CARVED, split_title

_Owners = dict[Path, str]  # each image's class folder, or "" if it is in none
_FRACTION, _FEWEST, _MOST = 0.15, 4, 512  # of the images that are set aside for the report


@dataclass(frozen=True)
class ImageFiles:
    paths: list[Path]
    labels: list[int] | None = None
    bands: Bands | None = None


@dataclass(frozen=True)
class ImageFolder:
    """`report` is the split named `report_split`. `why_unlabelled` says why it has no labels."""

    train: ImageFiles
    report: ImageFiles
    report_split: str
    classes: list[str]
    why_unlabelled: str | None
    name: str
    why_train_unlabelled: str | None = None
    root: Path = Path()
    report_is_learnt: bool = False  # and then it gives no score

    def with_bands(self, bands: Bands | None) -> ImageFolder:
        train, report = (replace(own, bands=bands) for own in (self.train, self.report))
        return replace(self, train=train, report=report)


def read_folder(
    root: Path,
    num_classes: int,
    *,
    classes: int | None = None,
    class_list: Path | None = None,
    need_train: bool = True,
    need_labels: bool = False,
    seed: int = 0,
    find_divisions: FindDivisions | None = None,
    split_by: str = BY_CONTENT,
    patterns: Patterns = NO_PATTERNS,
) -> ImageFolder:
    """Labels are kept only if they are those of a classifier with `num_classes` classes.

    `class_list` names the only class folders to read, and `classes` is how many there must be.
    With `need_labels`, the images of a folder such as ``unlabelled/`` are left out.
    """
    tree = Tree(root, patterns=patterns)
    if tree.sides.masks and not tree.sides.images:
        raise InputError(
            f"{root} holds masks, such as {tree.sides.masks[0].path}, but no images. Pass the "
            "folder of the images as --data. If these are the images, add --images '**'."
        )
    divisions = () if find_divisions is None else find_divisions(tree)
    train, others, unsplit = select(tree, divisions)
    if not train and need_train and len(others) == 1:
        log.warning(f"{root} has no train split, so its {next(iter(others))} split is trained on.")
        _, train = others.popitem()
    owners = _class_folders(unwrap(root), [*train, *(x for own in others.values() for x in own)])
    spare = {x.path for x in train if x.path in unsplit or is_unlabelled(owners[x.path])}
    if need_labels or classes is not None or class_list is not None:
        leave_out(sorted(spare), "no class")
        train = [file for file in train if file.path not in spare]
    if classes is not None or class_list is not None:
        kept = _subset(sorted({owners[x.path] for x in train}), root, classes, class_list)
        train = [file for file in train if owners[file.path] in kept]
        others = {
            k: [x for x in own if owners[x.path] in kept or not owners[x.path]]
            for k, own in others.items()
        }
    if unsplit and not need_labels:
        log.info(f"{len(unsplit)} images in no split are trained on too, as {min(unsplit)}.")

    reported = _reported(others, owners, divisions)
    kept_apart = train
    if need_train:
        kept_apart = _less_copies(train, list(chain(*others.values())), root, split_by)
    if reported is None and need_train and len(kept_apart) >= 4:
        train, others[CARVED] = _set_aside(kept_apart, seed, root, split_by)
        kept_apart = _less_copies(train, others[CARVED], root, split_by)
        reported = CARVED
    all_related = len(kept_apart) < min(2, len(train))
    if all_related:
        log.warning(f"Nearly all of {root} is related to its reported images, and is trained on.")
    else:
        train = kept_apart
    report = train if reported is None else others[reported]
    needed = {"train": train} if need_train else {}
    needed[reported or "train"] = report
    for name, own in needed.items():
        if len(own) < 2:
            raise InputError(
                f"{root} holds {len(own)} images for {name}. "
                "Pass a folder with at least two as --data."
            )
    if reported is None and need_train:
        log.warning(f"{root} has too few images to set any aside, so the report is on train.")
    sizes = {"train": train, **others}
    counts = ", ".join(f"{len(own)} for {split_title(name)}" for name, own in sizes.items() if own)
    log.info(f"Images in {root}: {counts}.")
    folder = _with_labels(root, num_classes, owners, train, report, reported or "train", spare)
    return replace(folder, report_is_learnt=need_train and (all_related or reported is None))


def _reported(
    others: Mapping[str, list[File]], owners: _Owners, divisions: Sequence[Division]
) -> str | None:
    """The split that the other commands report on, or else test, or else val."""
    usable = [name for name in ("test", "val", CARVED) if len(others.get(name, ())) >= 2]
    # ImageNet's test images come without labels, so beside val they are passed over.
    in_classes = any(owners.values()) and not divisions
    labelled = [name for name in usable if all(owners[x.path] for x in others[name])]
    first = [*labelled, "val"] if in_classes else [own.report_split for own in divisions]
    return next((name for name in (*first, *usable) if name in usable), None)


def _with_labels(
    root: Path,
    num_classes: int,
    owners: _Owners,
    train: Sequence[File],
    report: Sequence[File],
    report_split: str,
    spare: Collection[Path],
) -> ImageFolder:
    """Each part keeps its labels if all of it has them, whatever the other has."""
    found = {owners[file.path] for file in train or report if file.path not in spare}
    names = class_names(root, found, num_classes)
    index = {name: position for position, name in enumerate(names)}

    def labelled(files: Sequence[File]) -> tuple[ImageFiles, str | None]:
        own = {file.path: owners[file.path] for file in files}
        why_not = _why_unlabelled(root, own, index, num_classes)
        return ImageFiles(list(own), None if why_not else [index[x] for x in own.values()]), why_not

    train_files, why_train = labelled(train)
    report_files, why_report = labelled(report)
    if why_report and not why_train and train:
        log.warning(f"{report_split} has no labels, so no top-1 is reported: {why_report}.")
    return ImageFolder(
        train_files,
        report_files,
        report_split,
        classes=[] if why_train and why_report else names,
        why_unlabelled=(why_train or why_report) if why_report else None,
        name=root.resolve().name,
        why_train_unlabelled=why_train,
        root=root,
    )


def _listed(path: Path, folders: set[str]) -> list[str]:
    """A line is a folder's name, which may be followed by a description."""
    return [line if line in folders else line.split()[0] for line in read_lines(path)]


def _subset(found: list[str], root: Path, count: int | None, class_list: Path | None) -> set[str]:
    if class_list is not None:
        listed = set(_listed(class_list, set(found)))
        if absent := sorted(listed - set(found)):
            raise InputError(
                f"{class_list} names {len(absent)} classes that have no training images in "
                f"{root}, such as {absent[0]}. Correct the list or the folder."
            )
        found = sorted(listed)
    if count is None or len(found) == count:
        return set(found)
    if len(found) < count or class_list is not None:
        raise InputError(
            f"{class_list or root} has {len(found)} classes, and the setting classes is {count}. "
            "Pass other data, or set classes=null."
        )
    log.warning(
        f"Taking {count} evenly spaced classes of the {len(found)} in {root}. "
        "For a published subset, set class_list to a file that names its folders."
    )
    return {found[position * len(found) // count] for position in range(count)}


def class_names(root: Path, folders: set[str], num_classes: int) -> list[str]:
    names = sorted(folders)
    if (root / "classes.txt").is_file():
        names = _listed(root / "classes.txt", folders)
    if num_classes == 1000 and len(names) != 1000:  # part of ImageNet keeps ImageNet's numbers
        from timm.data import ImageNetInfo

        wordnet_ids = list(ImageNetInfo().label_names())
        if folders <= set(wordnet_ids):
            return wordnet_ids
    return names


def _why_unlabelled(
    root: Path, owners: _Owners, index: Mapping[str, int], num_classes: int
) -> str | None:
    if not num_classes:
        return "the backbone has no classifier"
    for path, owner in owners.items():
        if not owner:
            return f"{path} is not in a class folder"
        if owner not in index:
            return f"the folder {owner}, of {path}, is not one of the classes"
    if len(index) != num_classes:
        return f"{root} has {len(index)} classes and the backbone has {num_classes}"
    return None


def _class_folders(root: Path, files: Sequence[File]) -> dict[Path, str]:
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


def _set_aside(
    train: Sequence[File], seed: int, root: Path, by: str
) -> tuple[list[File], list[File]]:
    """The rest, and a seeded part to report on, where the data has no other."""
    groups = [[file] for file in train]
    if by == BY_CONTENT:
        relations = _relations(train, root, by)
        keys = relations.keys(list(relations.files))
        members = defaultdict(list)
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


def _less_copies(
    train: Sequence[File], reported: Sequence[File], root: Path, by: str
) -> list[File]:
    """Less the images that are related to `reported` ones."""
    if by == AS_PUBLISHED or not reported:
        return list(train)
    relations = _relations([*train, *reported], root, by)
    own = _names(train, root)
    twins = relations.twins(own, _names(reported, root))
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
