"""A data set's files, each with what its folders say about it."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Collection
from functools import cached_property
from pathlib import Path

from qd4v_core.data.decoding.kinds import ANY_ENDING, sift
from qd4v_core.data.finding.files import IMAGES, require_folder, subfolders, walk
from qd4v_core.data.finding.patterns import NO_PATTERNS, Patterns, less_sidecars, passed_over
from qd4v_core.data.finding.places import File, Place, find_split_folders, place_of
from qd4v_core.data.finding.sides import Sides, sort_images
from qd4v_core.data.finding.words import Meaning, meaning
from qd4v_core.data.labels.formats import SUFFIXES
from qd4v_core.data.labels.label_files import identify_all

_DOCUMENTS = (*SUFFIXES, ".yaml", ".yml", ".names", ".labels")


class Tree:
    def __init__(
        self, root: Path, only: Collection[str] | None = None, patterns: Patterns = NO_PATTERNS
    ) -> None:
        """With `only`, the subfolders of `root` that have other names are not listed."""
        require_folder(root)
        self.root = root
        self.patterns = patterns
        self._images: list[File] = []
        self._documents: list[File] = []
        listing = sift(walk(root, ANY_ENDING, only), IMAGES + _DOCUMENTS)
        self._renamed = find_split_folders(listing, patterns.split_names)
        for folder, names in listing.items():
            place = self.place_of(folder)
            for name in names:
                own = self._images if name.lower().endswith(IMAGES) else self._documents
                own.append(File(folder / name, place))
        for own in (self._images, self._documents):
            own.sort(key=lambda file: file.path.parts)
        self._images = patterns.mark(root, self._images, self.place_of)
        self._documents = less_sidecars(self._documents, self._images)
        self.passed_over = passed_over(self._images)

    def keeping(self, keep: Callable[[Path], bool]) -> Tree:
        """The same tree, as if it held only those files."""
        other = copy.copy(self)
        other._images = [file for file in self._images if keep(file.path)]
        other._documents = [file for file in self._documents if keep(file.path)]
        for cached in ("sides", "label_files"):
            vars(other).pop(cached, None)
        return other

    @classmethod
    def around(cls, source: Path, patterns: Patterns = NO_PATTERNS) -> Tree:
        return cls(folder_of(source), patterns=patterns)

    def place_of(self, folder: Path) -> Place:
        return place_of(self.root, folder, self._renamed)

    def split_of(self, folder: Path) -> str | None:
        """What this folder's own name says."""
        own = self._renamed.get(folder)
        return (own.meaning if own else meaning(folder.name)).split

    def files(self, *extensions: str) -> list[File]:
        """Of images or of other files, in the order of their paths."""
        own = self._images if extensions[0] in IMAGES else self._documents
        return [file for file in own if file.path.name.lower().endswith(extensions)]

    def named(self, pattern: str) -> list[Path]:
        """The files other than images with such a name, the nearest to the root first."""
        paths = (x.path for x in self._documents if re.fullmatch(pattern, x.path.name, re.I))
        return sorted(paths, key=lambda path: (len(path.parts), path))

    @cached_property
    def sides(self) -> Sides:
        return sort_images(self.root, self._images)

    @cached_property
    def label_files(self) -> dict[File, str]:
        """All but images that look like labels, each with its key in `formats.FORMATS`."""
        return identify_all(self._documents, self._images)

    def in_format(self, *keys: str) -> list[File]:
        return [file for file, key in self.label_files.items() if key in keys]

    def images(self) -> list[File]:
        """Less masks, previews and the like. Flat drawings with no other images count."""
        return self.sides.images or self.sides.masks

    def images_and_masks(self) -> tuple[list[File], list[File]]:
        return self.sides.images, self.sides.masks


def folder_of(source: Path) -> Path:
    """A data folder. For one file of labels, its folder or, for ``annotations/``, the next."""
    if not source.is_file():
        return source
    folder = source.absolute().parent
    return folder.parent if meaning(folder.name).role == "labels" else folder


def unwrap(root: Path) -> Path:
    """The folder inside, where an archive was unpacked into one of its own name."""
    while len(inside := subfolders(root)) == 1 and meaning(inside[0].name) == Meaning():
        if next(walk(root, IMAGES))[1] or not subfolders(inside[0]):
            break
        if inside[0].resolve() in (root.resolve(), *root.resolve().parents):
            break
        root = inside[0]
    return root
