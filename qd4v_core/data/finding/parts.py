"""Divides a data folder whose subfolders are labelled in different formats, to read them all."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from qd4v_core.data.decoding.texts import mentions
from qd4v_core.data.finding.files import IMAGES
from qd4v_core.data.finding.results import is_prelabel, is_unedited
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.finding.words import SPLITS

T = TypeVar("T")

MASKS = "masks"
ONE_FILE_FOR_EACH = (MASKS, "voc", "labelme", "yolo")


def kinds_of_labels(tree: Tree, keys: Collection[str]) -> dict[Path, str]:
    """The label files that are in one of these formats, of which `MASKS` may be one."""
    found = {x.path: "coco" if key == "keypoints" else key for x, key in tree.label_files.items()}
    if MASKS in keys:
        found.update(dict.fromkeys((file.path for file in tree.sides.masks), MASKS))
    return {path: key for path, key in found.items() if key in keys}


def parts_of(tree: Tree, keys: Sequence[str]) -> list[Tree]:
    """A tree for each format that has images of its own. Most data sets are one part.

    Where a folder is labelled in several formats, the first of `keys` is for its reader to take.
    But pre-labels give way to a corrected export, so they are left out of its tree.
    """
    kinds = kinds_of_labels(tree, keys) if len(keys) > 1 else {}
    if len(set(kinds.values())) < 2:
        return [tree]
    images = {file.path for file in tree.files(*IMAGES)} - kinds.keys()
    folders = _labelled_folders(tree.root, images, kinds)
    chosen = {folder: _first_format(files, keys) for folder, files in folders.items()}
    superseded = {
        path
        for folder, files in folders.items()
        for path, key in files.items()
        if key != chosen[folder] and is_prelabel(path)
    }

    def part(key: str, is_first: bool) -> Tree:
        def keep(path: Path) -> bool:
            if (folder := _nearest(path, folders)) is None:
                return is_first or path not in images
            return chosen[folder] == key and path not in superseded

        return tree.keeping(keep)

    found = [key for key in keys if key in chosen.values()]
    parts = [part(key, key == found[0]) for key in found]
    return [own for index, own in enumerate(parts) if not _repeats(own, parts[:index], images)]


def joined_splits(parts: Sequence[Mapping[str, Sequence[T]]]) -> dict[str, list[T]]:
    """What was read from each part, as one data set."""
    joined = {name: [item for own in parts for item in own.get(name, ())] for name in SPLITS}
    return {name: items for name, items in joined.items() if items}


def _nearest(path: Path, folders: Collection[Path]) -> Path | None:
    return next((folder for folder in path.parents if folder in folders), None)


def _labelled_folders(
    root: Path, images: Collection[Path], kinds: Mapping[Path, str]
) -> dict[Path, dict[Path, str]]:
    """The folders that hold both images and their labels, each with those labels."""
    with_images = {above for folder in {x.parent for x in images} for above in folder.parents}
    with_images |= {root, *(path.parent for path in images)}
    folders: dict[Path, dict[Path, str]] = defaultdict(dict)
    for path, key in kinds.items():
        folders[_nearest(path, with_images) or root][path] = key
    stems: dict[Path | None, set[str]] = defaultdict(set)
    for path in images:
        stems[_nearest(path, folders)].add(path.stem)
    for folder in sorted(folders, reverse=True):
        if (outer := _nearest(folder, folders)) is None:
            continue
        own = sorted(stems[folder] - stems[outer])
        if not stems[outer] or (own and _names_image(folders[outer], own[0])):
            folders[outer].update(folders.pop(folder))
            stems[outer] |= stems[folder]
    return dict(folders)


def _names_image(files: Mapping[Path, str], stem: str) -> bool:
    pattern = re.escape(stem.encode(errors="replace").decode()) + r"\."
    return any(
        path.stem == stem if key in ONE_FILE_FOR_EACH else mentions(path, pattern)
        for path, key in files.items()
    )


def _first_format(files: Mapping[Path, str], keys: Sequence[str]) -> str:
    """Of the user's own files, or else of corrected pre-labels, or else of any."""
    found = set(files.values())
    if len(found) == 1:
        return found.pop()
    for is_ours in (is_prelabel, is_unedited):
        if others := {key for path, key in files.items() if not is_ours(path)}:
            return min(others, key=keys.index)
    return min(found, key=keys.index)


def _repeats(part: Tree, earlier: Sequence[Tree], images: Collection[Path]) -> bool:
    """Whether it is another export of the images that an earlier part has."""

    def signs(tree: Tree) -> set[tuple[str, int]]:
        paths = (file.path for file in tree.files(*IMAGES) if file.path in images)
        return {(path.name, path.stat().st_size) for path in paths if path.exists()}

    own = signs(part) if earlier else set()
    return any(2 * len(own & signs(other)) > len(own) for other in earlier)
