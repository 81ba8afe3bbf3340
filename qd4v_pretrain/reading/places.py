"""What the folders above a file say about it."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from qd4v_pretrain.reading.files import same_spelling
from qd4v_pretrain.reading.words import Meaning, meaning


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

    def in_split(self, split: str | None) -> File:
        return File(self.path, self.place._replace(split=split))


def place_of(root: Path, folder: Path) -> Place:
    parts = folder.relative_to(root).parts
    meanings = [meaning(part) for part in parts]
    telling = [depth for depth, found in enumerate(meanings) if found != Meaning()]
    rest = same_spelling("/".join(x for depth, x in enumerate(parts) if depth not in telling))
    if not telling:
        return Place(folder, rest)
    split = next((found.split for found in meanings if found.split), None)
    role = next((found.role for found in meanings[::-1] if found.role), None)
    return Place(root.joinpath(*parts[: telling[-1] + 1]), rest, split, role)
