"""A data set's files, each with what its folders say about it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from qd4v_pretrain.reading.files import PICTURES, require_folder, same_spelling, subfolders, walk
from qd4v_pretrain.reading.words import Meaning, meaning

_DOCUMENTS = (".xml", ".json", ".txt", ".yaml", ".yml", ".names", ".csv", ".tsv")
_MASK_NAME = re.compile(r"(^|[-_. ])(mask|label|gt|seg|segmentation)$|^(mask|label|gt)[-_]", re.I)


class Place(NamedTuple):
    """For ``root/city/images/train/berlin``, `home` is the folder ``train``, the last whose name
    says anything, and `rest` is ``city/berlin``.
    """

    home: Path
    rest: str = ""
    split: str | None = None
    role: str | None = None


class File(NamedTuple):
    path: Path
    place: Place


class Tree:
    def __init__(self, root: Path) -> None:
        require_folder(root)
        self.root = root
        self._folders = [
            (folder, _place(root, folder), names)
            for folder, names in walk(root, PICTURES + _DOCUMENTS)
        ]

    def files(self, *extensions: str) -> list[File]:
        return sorted(self._files(extensions), key=lambda file: file.path)

    def _files(self, extensions: tuple[str, ...]) -> Iterator[File]:
        for folder, place, names in self._folders:
            yield from (File(folder / x, place) for x in names if x.lower().endswith(extensions))

    def named(self, pattern: str) -> list[Path]:
        """The files other than pictures with such a name, the nearest to the root first."""
        paths = (
            x.path for x in self._files(_DOCUMENTS) if re.fullmatch(pattern, x.path.name, re.I)
        )
        return sorted(paths, key=lambda path: (len(path.parts), path))

    def pictures(self) -> list[File]:
        """Less those in a folder of labels, if there are any others."""
        images = self.files(*PICTURES)
        return [file for file in images if file.place.role != "labels"] or images

    def pictures_and_masks(self) -> tuple[list[File], list[File]]:
        """What could be masks: a folder of labels, or else names such as ``a_mask.png``."""
        images = self.files(*PICTURES)
        masks = [file.place.role == "labels" for file in images]
        if all(masks) or not any(masks):
            masks = [bool(_MASK_NAME.search(file.path.stem)) for file in images]
        sides = list(zip(images, masks, strict=True))
        return [x for x, mask in sides if not mask], [x for x, mask in sides if mask]


def unwrap(root: Path) -> Path:
    """The folder inside, where an archive was unpacked into one of its own name."""
    while len(inside := subfolders(root)) == 1 and meaning(inside[0].name) == Meaning():
        if next(walk(root, PICTURES))[1] or not subfolders(inside[0]):
            break
        if inside[0].resolve() in (root.resolve(), *root.resolve().parents):
            break
        root = inside[0]
    return root


def _place(root: Path, folder: Path) -> Place:
    parts = folder.relative_to(root).parts
    meanings = [meaning(part) for part in parts]
    telling = [depth for depth, found in enumerate(meanings) if found != Meaning()]
    rest = same_spelling("/".join(x for depth, x in enumerate(parts) if depth not in telling))
    if not telling:
        return Place(folder, rest)
    split = next((found.split for found in meanings if found.split), None)
    role = next((found.role for found in meanings[::-1] if found.role), None)
    return Place(root.joinpath(*parts[: telling[-1] + 1]), rest, split, role)
