"""The one place where image files are sorted into images, masks, and what was derived from either.

A file's pixels decide whether it is a mask. Its name counts only if the mask is blurred, damaged or
without an image, so that this is reported.
"""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from qd4v_core.data.finding.looks import Look, have_one_size, kinds_of, look_of
from qd4v_core.data.finding.patterns import passed_over
from qd4v_core.data.finding.places import File, Place, place_of
from qd4v_core.data.finding.twins import find_twins
from qd4v_core.data.finding.words import meaning

_MASK_NAME = re.compile(r"(^|[-_. ])(mask|label|gt|seg|segmentation)$|^(mask|label|gt)[-_]", re.I)
_SHOWN = "viz|vis|visuali[sz](?:ed|ations?)|previews?|overlays?|thumbnails?"
_PREVIEW = re.compile(rf"(^|[-_. ])({_SHOWN})($|[-_ ])|visuali[sz]", re.I)
_DERIVED_FOLDER = re.compile(
    rf"{_PREVIEW.pattern}|(^|[-_ ])normals|depth|disparit|instance|panoptic|segmentationobject",
    re.I,
)
_DERIVED_NAME = re.compile(rf"(.+?)[-_. ](?:{_SHOWN}|depth|disparity|(colou?r(?:ed)?))", re.I)
_TRAILING_WORDS = re.compile(r"([-_. ][^\W\d_][^\W_]*)+$")
_FLAT = (Look.FLAT, Look.BLANK)


class Sides(NamedTuple):
    """`derived` are previews, depth maps and the like: named after an image, but neither one to
    train on nor its mask.
    """

    images: list[File]
    masks: list[File]
    derived: list[File]


def sort_images(root: Path, files: Sequence[File]) -> Sides:
    """What `Patterns.mark` has marked is as the user says. The other side is found."""
    said = [file for file in files if file.place.name is not None]
    images = [file for file in said if file.place.role == "images"]
    masks = [file for file in said if file.place.role == "labels"]
    if images and masks:
        found = Sides(images, masks, [])
    else:
        found = _sort(root, files, _less_plain_masks(root, images))
    taken = {file.path for file in masks}
    images = [file for file in found.images if file.path not in taken]
    derived = [file for file in found.derived if file.path not in taken]
    kept = masks or found.masks
    if left_out := passed_over(files):
        others = left_out - {file.path for file in kept}
        kept = _less_those_of([file for file in files if file.path in others], images, kept)
    return Sides(images, _placed(images, kept, trusted=bool(masks)), derived)


def _less_plain_masks(root: Path, files: list[File]) -> list[File]:
    """A wide pattern, such as a whole batch's folder, takes in masks too. Only those in a folder of
    their own, which is not called one of labels, may be meant as images.
    """
    places = {folder: place_of(root, folder, {}) for folder in {x.path.parent for x in files}}
    unmarked = [File(path, places[path.parent]) for path, _ in files]
    looks = [(kind, look_of(kind)) for kind in kinds_of(unmarked)]
    flat = [file for kind, look in looks if look in _FLAT for file in kind]
    shaded = [file for kind, look in looks if look not in _FLAT for file in kind]
    if not flat:
        return files
    masks = set()
    for mask, images, _, sure in find_twins(shaded, flat):
        if sure and (mask.place.role == "labels" or mask.path.parent == images[0].path.parent):
            masks.add(mask.path)
    return [file for file in files if file.path not in masks]


def _less_those_of(others: Sequence[File], images: Sequence[File], masks: list[File]) -> list[File]:
    """An image that ``--images`` leaves out takes its mask with it."""
    ours = {file.path for file in images}
    twins = find_twins([*images, *others], masks)
    theirs = {x.mask.path for x in twins if x.sure and ours.isdisjoint(y.path for y in x.images)}
    return [file for file in masks if file.path not in theirs]


def _sort(root: Path, files: Sequence[File], given: Sequence[File]) -> Sides:
    """`given` are the images, if the user has said which those are."""
    derived = _in_derived_folders(root, files) | _beside_originals(files)
    derived -= {file.path for file in given}
    plain = [file for file in files if file.path not in derived]
    masks = _find_masks(root, plain, given)
    images = list(given) or [x for x in plain if x.path not in masks]
    if masks and not given and _are_further_masks(images):
        derived.update(file.path for file in images)
        images = []
    return Sides(
        [_as_image(file) for file in images],
        [file for file in plain if file.path in masks],
        [file for file in files if file.path in derived],
    )


def _find_masks(root: Path, files: Sequence[File], given: Sequence[File]) -> set[Path]:
    """Flat files that are named after other images, and files that are called masks and may be."""
    taken = {file.path for file in given}
    others, called = ([x for x in own if x.path not in taken] for own in by_name(files))
    named = called if _lie_apart(root, [*given, *others], called) else _less_photos(called)
    masks = {file.path for file in named}
    kinds = kinds_of([x for x in files if x.path not in masks and x.path not in taken])
    if len(kinds) == 1 and not given and kinds[0][0].place.role != "labels":
        shaded, flat = kinds[0], []  # with no others beside them, these are the images
    else:
        looks = [(kind, look_of(kind)) for kind in kinds]
        shaded = list(given) or [x for kind, look in looks if look not in _FLAT for x in kind]
        flat = [(kind, look) for kind, look in looks if look in _FLAT]
    if not shaded and not named and all(file.place.role == "labels" for file in files):
        return {file.path for file in files}

    adopted = _named_after(shaded, flat)
    if named or any(look == Look.FLAT for _, look in adopted):  # blank files alone prove nothing
        masks.update(file.path for kind, _ in adopted for file in kind)
    images = list(given) or [file for file in files if file.path not in masks]
    if named and not _lie_apart(root, images, named) and not _are_masks(named, images):
        masks -= {file.path for file in named}
    return masks


def _less_photos(called: Sequence[File]) -> list[File]:
    """A folder ``mask`` may be a class, and ``labelled`` may hold images beside their masks. Other
    grey files may be blurred masks.
    """
    looks = [(kind, look_of(kind)) for kind in kinds_of(called)]
    flat = [file for kind, look in looks if look in _FLAT for file in kind]
    grey = [file for kind, look in looks if look == Look.GREY for file in kind]
    photos = {Look.COLOUR, Look.GREY} if grey and find_twins(grey, flat) else {Look.COLOUR}
    return [file for kind, look in looks if look not in photos for file in kind]


def _lie_apart(root: Path, images: Sequence[File], masks: Sequence[File]) -> bool:
    """As ``images/`` and ``masks/`` do. ``images/mask/`` is more likely a class."""
    if not masks or masks[0].place.role != "labels":
        return False
    above = masks[0].path.parts[len(root.parts) : -1]
    among_images = any(meaning(name).role == "images" for name in above)
    return not among_images and any(file.place.role == "images" for file in images)


def _named_after(
    images: Sequence[File], kinds: Sequence[tuple[list[File], Look]]
) -> list[tuple[list[File], Look]]:
    """The kinds in which most files have an image of their name and size."""
    files = [file for kind, _ in kinds for file in kind]
    twins = {twin.mask.path: twin for twin in find_twins(images, files)} if files else {}
    adopted = []
    for kind, look in kinds:
        own = [twins[file.path] for file in kind if file.path in twins]
        sizes = (have_one_size(twin.mask.path, twin.images[0].path) for twin in own[:3])
        if 2 * len(own) >= len(kind) and any(sizes):
            adopted.append((kind, look))
    return adopted


def _are_masks(called: Sequence[File], images: Sequence[File]) -> bool:
    """With no image of their names they must look it, as the other files must not."""
    if any(twin.sure for twin in find_twins(images, called)):
        return True
    return look_of(called) != Look.GREY and not (images and look_of(images) in _FLAT)


def _are_further_masks(images: Sequence[File]) -> bool:
    """As a tool's export without images has. Drawings in a folder of images or a split are not."""
    for file in images:
        if file.place.role == "images" or (file.place.split and not file.place.rest):
            return False
    return bool(images) and look_of(images) in _FLAT


def _as_image(file: File) -> File:
    return File(file.path, file.place._replace(role=None)) if file.place.role == "labels" else file


def _placed(images: Sequence[File], masks: Sequence[File], trusted: bool) -> list[File]:
    """Each with its image's name and subfolders, by which it is paired. For masks that the user
    has named, any likeness of the names is `trusted`.
    """
    twins = find_twins(images, masks) if masks else []
    owners = {x.mask.path: x.images[0] for x in twins if len(x.images) == 1 and (x.sure or trusted)}
    placed = []
    for path, place in masks:
        if (image := owners.get(path)) is not None:
            place = Place(place.home, image.place.rest, place.split, "labels", image.path.stem)
        placed.append(File(path, place))
    return placed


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
