"""Sorts a data set's image files into images, masks, and what was derived from either."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qd4v_pretrain.core.errors import InputError
from qd4v_pretrain.data.decoding.images import read_image
from qd4v_pretrain.data.finding.places import File

_MASK_NAME = re.compile(r"(^|[-_. ])(mask|label|gt|seg|segmentation)$|^(mask|label|gt)[-_]", re.I)
_SHOWN = "viz|vis|visuali[sz](?:ed|ations?)|previews?|overlays?|thumbnails?"
_PREVIEW = re.compile(rf"(^|[-_. ])({_SHOWN})($|[-_ ])|visuali[sz]", re.I)
_DERIVED_FOLDER = re.compile(
    rf"{_PREVIEW.pattern}|(^|[-_ ])normals|depth|disparit|instance|panoptic|segmentationobject",
    re.I,
)
_DERIVED_NAME = re.compile(rf"(.+?)[-_. ](?:{_SHOWN}|depth|disparity|(colou?r(?:ed)?))", re.I)
_TRAILING_WORDS = re.compile(r"([-_. ][^\W\d_][^\W_]*)+$")
_LOSSY = (".jpg", ".jpeg", ".jpe", ".jfif")


class Sides(NamedTuple):
    """`masks` may be masks, by their folders or names. `derived` are previews, depth maps and the
    like: named after an image, but neither one to train on nor its mask.
    """

    images: list[File]
    masks: list[File]
    derived: list[File]


def sort_images(root: Path, files: Sequence[File]) -> Sides:
    derived = _in_derived_folders(root, files) | _beside_originals(files)
    images, named = by_name([file for file in files if file.path not in derived])
    flat, others = _folders_of_flat_twins(images)
    if flat:
        top = len(root.parts)
        drawn = [x for x in images if flat.intersection(x.path.parts[top:-1])]
        images = [x for x in images if not flat.intersection(x.path.parts[top:-1])]
        if len(flat) == 1 and not named:
            images = [_as(x, "images", others) for x in images]
            named = [_as(x, "labels", flat) for x in drawn]
        else:
            derived.update(file.path for file in drawn)
    return Sides(images, named, [file for file in files if file.path in derived])


def by_name(images: Sequence[File]) -> tuple[list[File], list[File]]:
    """The images, and what lies in a folder of labels or else has a name like ``a_mask.png``."""
    masks = [file.place.role == "labels" for file in images]
    if all(masks) or not any(masks):
        masks = [bool(_MASK_NAME.search(file.path.stem)) for file in images]
    sides = list(zip(images, masks, strict=True))
    return [x for x, mask in sides if not mask], [x for x, mask in sides if mask]


def is_preview(root: Path, path: Path) -> bool:
    """Whether a derived image was made to be looked at, and so holds no labels."""
    return any(map(_PREVIEW.search, path.relative_to(root).with_suffix("").parts))


def _core(stem: str) -> str:
    """What ``a_01_leftImg8bit`` and ``a_01_disparity`` have in common."""
    return _TRAILING_WORDS.sub("", stem).casefold()


def _in_derived_folders(root: Path, images: Sequence[File]) -> set[Path]:
    """A folder's name is not enough, as ``depth`` may be a class, or the very images."""

    @cache
    def says_so(folder: Path) -> bool:
        return any(map(_DERIVED_FOLDER.search, folder.relative_to(root).parts))

    suspects = [file for file in images if says_so(file.path.parent)]
    if not suspects or not any(file.place.role for file in images):
        return set()
    plain = [file for file in images if not says_so(file.path.parent)]
    originals = {_core(file.path.stem) for file in plain if file.place.role != "labels"}
    if not any(file.place.role == "labels" for file in plain):  # they may be the only masks
        suspects = [x for x in suspects if x.place.role != "labels" or "panoptic" in x.place.rest]
    return {file.path for file in suspects if _core(file.path.stem) in originals}


def _beside_originals(images: Sequence[File]) -> set[Path]:
    """Such as LabelMe's ``label_viz.png``. An ``a_color.png`` counts only beside a mask."""
    matches = [(x, found) for x in images if (found := _DERIVED_NAME.fullmatch(x.path.stem))]
    stems = {(x.path.parent, x.path.stem) for x in images} if matches else set()
    return {
        file.path
        for file, found in matches
        if (file.path.parent, found[1]) in stems
        and (not found[2] or file.place.role == "labels" or _MASK_NAME.search(found[1]))
    }


def _folders_of_flat_twins(images: Sequence[File]) -> tuple[set[str], set[str]]:
    """Where folders hold the same file names, those whose files are painted in flat colours, as
    masks are, and the others.
    """
    by_name: dict[object, list[Path]] = defaultdict(list)
    for path, place in images:
        by_name[place.split, path.stem].append(path)
    twins: dict[tuple[str, ...], list[list[Path]]] = defaultdict(list)
    for paths in (own for own in by_name.values() if 2 <= len(own) <= 4):
        if len({len(path.parts) for path in paths}) == 1:
            levels = zip(*(path.parts[:-1] for path in paths), strict=True)
            differing = [names for names in levels if len(set(names)) > 1]
            if len(differing) == 1 and len(set(differing[0])) == len(paths):
                twins[differing[0]].append(paths)
    if not twins:
        return set(), set()
    folders, groups = max(twins.items(), key=lambda item: len(item[1]))
    flat, sample = Counter[str](), groups[:: max(1, len(groups) // 3)][:3]
    for paths in sample:
        if all(path.suffix.lower() in _LOSSY for path in paths):
            return set(), set()
        try:
            arrays = [np.asarray(read_image(path)) for path in paths]
        except InputError:  # which is reported when the images are checked
            return set(), set()
        if len({array.shape for array in arrays}) == 1:
            flat.update(name for name, x in zip(folders, arrays, strict=True) if _is_flat(x))
    masks = {name for name, count in flat.items() if count == len(sample)}
    others = set(folders) - set(flat)
    return (masks, others) if others else (set(), set())


def _is_flat(pixels: np.ndarray) -> bool:
    rows = pixels[:: max(1, len(pixels) // 256)]
    same = (rows[:, 1:] == rows[:, :-1]).all(axis=-1)
    return same.size > 0 and same.mean() > 0.8 and len(np.unique(rows[..., 0])) <= 64


def _as(file: File, role: str, folders: set[str]) -> File:
    """As if those `folders` had the usual name for `role`."""
    if not folders.intersection(file.path.parts[:-1]):
        return file
    rest = "/".join(part for part in file.place.rest.split("/") if part not in folders)
    return File(file.path, file.place._replace(rest=rest, role=role))
