"""Finds the image that a mask is named after."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from qd4v_core.data.finding.files import same_spelling
from qd4v_core.data.finding.places import File
from qd4v_core.data.finding.words import LETTER, SEPARATOR, bare, shared_ends

_FIRST_WORD = re.compile(r"[^\W\d_]+[-_. ]?")
_NUMBER = re.compile(r".\d+([-_. ]|$)")
_MOST_WORDS = 3  # in an affix
_MOST_IMAGES = 3  # of one mask. More are files that each of many classes numbers alike


class Twin(NamedTuple):
    """`affix` is the mask's name with a star for the part that its `images` have too.

    It is not `sure` if each name has a part that the other lacks, as ``1_left`` and ``1_right``.
    """

    mask: File
    images: list[File]
    affix: str
    sure: bool


def find_twins(images: Sequence[File], masks: Sequence[File]) -> list[Twin]:
    """A twin is in the same split, and in the same of those folders that both sides have."""
    shared = _folders(images) & _folders(masks)
    by_split = all(any(file.place.split for file in side) for side in (images, masks))

    @cache
    def where(split: str | None, rest: str) -> object:
        return split if by_split else None, tuple(x for x in rest.split("/") if x in shared)

    names = _Names([(where(x.place.split, x.place.rest), x) for x in images])
    found = [names.twin_of(mask, where(mask.place.split, mask.place.rest)) for mask in masks]
    twins = [twin for twin in found if twin is not None and len(twin.images) <= _MOST_IMAGES]
    # A part that one name alone has is its own, and no affix: its image is missing.
    counts = Counter(twin.affix for twin in twins)
    return [x for x in twins if x.affix == "*" or counts[x.affix] > 1 or _has_usual_affix(x.mask)]


def _folders(files: Sequence[File]) -> set[str]:
    return {name for rest in {x.place.rest for x in files} for name in rest.split("/") if name}


def _name(file: File) -> str:
    return same_spelling(file.path.stem if file.place.name is None else file.place.name)


def _has_usual_affix(file: File) -> bool:
    return bare(_name(file)) != _name(file).casefold()


class _Names:
    """Images by where they are and what they are called. Most masks need only the first index."""

    def __init__(self, images: Sequence[tuple[object, File]]) -> None:
        self._images = images
        self._stems: dict[object, list[File]] = defaultdict(list)
        self._names: dict[object, list[File]] = defaultdict(list)
        for where, file in images:
            self._stems[where, same_spelling(file.path.stem).casefold()].append(file)
            if file.place.name is not None:
                self._names[where, _name(file).casefold()].append(file)

    def _called(self, where: object, name: str) -> list[File] | None:
        key = (where, name.casefold())
        return self._stems.get(key) or self._names.get(key)

    @cached_property
    def _bare(self) -> dict[object, list[File]]:
        index: dict[object, list[File]] = defaultdict(list)
        for where, file in self._images:
            index[where, bare(_name(file))].append(file)
        return index

    @cached_property
    def _cut(self) -> dict[object, list[File]]:
        """Less the first or last words, if all the images in a folder have them."""
        folders = defaultdict(list)
        index: dict[object, list[File]] = defaultdict(list)
        for where, file in self._images:
            folders[where, file.path.parts[:-1]].append(file)
        for (where, _), files in folders.items():
            names = [_name(file).casefold() for file in files]
            start, end = shared_ends(names)
            for file, name in zip(files, names, strict=True):
                for core, before, after in _cuts(name):
                    if start.startswith(before) and end.endswith(after):
                        index[where, core].append(file)
        return index

    def twin_of(self, mask: File, where: object) -> Twin | None:
        stem, name = same_spelling(mask.path.stem), _name(mask)
        if images := self._stems.get((where, stem.casefold())):
            return Twin(mask, _likeliest(images, stem), "*", True)
        if images := self._called(where, name):
            return Twin(mask, _likeliest(images, name), "*", True)
        cuts = list(_cuts(name))
        for core, before, after in cuts:
            if images := self._called(where, core):
                # A first word or a number, as in "cat_1" or "a_2", may tell two images apart.
                sure = _has_usual_affix(mask) if before else not _NUMBER.match(after)
                return Twin(mask, _likeliest(images, core), f"{before}*{after}", sure)
        if images := self._bare.get((where, core := bare(name))):
            affix = name.casefold().replace(core, "*", 1) if core else name
            return Twin(mask, _likeliest(images, core), affix, True)
        for core, before, after in [(name, "", ""), *cuts]:
            if images := self._cut.get((where, core.casefold())):
                affix = f"{before}*{after}" if core else name
                return Twin(mask, _likeliest(images, core), affix, False)
        return None


def _cuts(name: str) -> Iterator[tuple[str, str, str]]:
    """What is left without its last words, its first, or all. Each comes with what was before and
    after it.
    """
    for gap in reversed(list(SEPARATOR.finditer(name))[-_MOST_WORDS:]):
        if gap.start():
            yield name[: gap.start()], "", name[gap.start() :]
    if (first := _FIRST_WORD.match(name)) and first.end() < len(name):
        yield name[first.end() :], first[0], ""
    if LETTER.search(name):
        yield "", name, ""


def _likeliest(images: list[File], name: str) -> list[File]:
    """Those in a folder of images, and then those with the same capitals."""
    if not 1 < len(images) <= _MOST_IMAGES:
        return images
    images = [file for file in images if file.place.role == "images"] or images
    return [file for file in images if name in (file.path.stem, file.place.name)] or images
