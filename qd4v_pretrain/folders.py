"""Finds the pictures to pre-train on, and their labels if they have any."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from timm.data import ImageNetInfo

from qd4v_pretrain.errors import InputError
from qd4v_pretrain.progress import log
from qd4v_pretrain.reading.files import PICTURES
from qd4v_pretrain.reading.lists import apply_lists, find_lists
from qd4v_pretrain.reading.pairing import pair_files
from qd4v_pretrain.reading.texts import read_lines
from qd4v_pretrain.reading.tree import Tree, unwrap
from qd4v_pretrain.reading.words import SPLITS

_Owners = dict[Path, str]  # each picture's class folder, or "" if it is in none


@dataclass(frozen=True)
class Pictures:
    paths: list[Path]
    labels: list[int] | None = None


@dataclass(frozen=True)
class PictureFolder:
    """`report` is the split named `report_split`: test, else val, else train itself."""

    train: Pictures
    report: Pictures
    report_split: str
    classes: list[str]
    why_unlabelled: str | None
    name: str


def read_folder(
    root: Path,
    num_classes: int,
    *,
    classes: int | None = None,
    class_list: Path | None = None,
    need_train: bool = True,
) -> PictureFolder:
    """Labels are kept only if they are those of a classifier with `num_classes` classes.

    `class_list` names the only class folders to read, and `classes` is how many there must be.
    """
    splits = find_splits(root, need_train)
    if classes is not None or class_list is not None:
        kept = _subset(sorted(set(splits["train"].values())), root, classes, class_list)
        splits = {n: {p: o for p, o in owners.items() if o in kept} for n, owners in splits.items()}

    # ImageNet's test pictures come without labels, so beside a labelled val they are passed over.
    held_out = [name for name in ("test", "val") if splits.get(name)]
    labelled = [name for name in held_out if all(splits[name].values())]
    reported = [*labelled, *held_out, "train"][0]
    for name in ("train", reported) if need_train else (reported,):
        if len(splits[name]) < 2:
            raise InputError(
                f"{root} holds {len(splits[name])} pictures for {name}. "
                "Pass a folder with at least two as --data."
            )
    used = {**splits["train"], **splits[reported]}
    names = _class_names(root, set((splits["train"] or used).values()), num_classes)
    index = {name: position for position, name in enumerate(names)}
    why = _why_unlabelled(root, used, index, num_classes)
    train, report = (
        Pictures(list(splits[name]), None if why else [index[o] for o in splits[name].values()])
        for name in ("train", reported)
    )
    return PictureFolder(train, report, reported, [] if why else names, why, root.resolve().name)


def find_splits(root: Path, need_train: bool) -> dict[str, _Owners]:
    """In any of the other commands' layouts. Masks are image files too, but not pictures."""
    tree = Tree(unwrap(root) if root.is_dir() else root)
    pictures, masks = tree.pictures_and_masks()
    pairing = pair_files(pictures, masks) if masks else None
    if pairing is not None and pairing.labels:
        homes = pairing.labelled_homes()
        pictures = [x for x in pictures if x.place.home in homes or x.place.role or x.place.split]
        splits_of_masks = {path: mask.place.split for path, mask in pairing.labels.items()}
        log.info(f"Left out the masks in {root}, such as {masks[0].path}.")
    else:
        pictures, splits_of_masks = tree.files(*PICTURES), {}
    named = {x: own for x, place in pictures if (own := place.split or splits_of_masks.get(x))}
    if not named:
        named = apply_lists(tree.root, pictures, find_lists(tree, bool(masks)))
    # A lone `train` or `test` among other folders is only a class of that name.
    used = set(named.values())
    if (len(used) < 2 and len(named) < len(pictures)) or (need_train and "train" not in used):
        named = {}
    splits: dict[str, _Owners] = {name: {} for name in SPLITS}
    for path, place in pictures:
        if not named or path in named:
            splits[named.get(path, "train")][path] = place.rest.partition("/")[0]
    counts = ", ".join(f"{len(own)} for {name}" for name, own in splits.items() if own)
    log.info(f"Pictures in {root}: {counts or 'none'}.")
    return splits


def _listed(path: Path, folders: set[str]) -> list[str]:
    """A line is a folder's name, which may be followed by a description."""
    return [line if line in folders else line.split()[0] for line in read_lines(path)]


def _subset(found: list[str], root: Path, count: int | None, class_list: Path | None) -> set[str]:
    if class_list is not None:
        listed = set(_listed(class_list, set(found)))
        if absent := sorted(listed - set(found)):
            raise InputError(
                f"{class_list} names {len(absent)} classes that have no training pictures in "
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


def _class_names(root: Path, folders: set[str], num_classes: int) -> list[str]:
    names = sorted(folders)
    if (root / "classes.txt").is_file():
        names = _listed(root / "classes.txt", folders)
    if len(names) != num_classes == 1000:  # part of ImageNet keeps ImageNet's numbers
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
