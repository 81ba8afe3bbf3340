"""What the folders above a file say about it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from qd4v_core.data.finding.files import same_spelling
from qd4v_core.data.finding.words import Meaning, meaning, split_in, split_named


class Place(NamedTuple):
    """For ``root/city/images/train/berlin``, `home` is the folder ``train``, the last whose name
    says anything, and `rest` is ``city/berlin``. A file is paired with others by its stem, unless
    it has a `name`: the part that a pattern leaves open or, for a mask, its image's name.
    """

    home: Path
    rest: str = ""
    split: str | None = None
    role: str | None = None
    name: str | None = None


class File(NamedTuple):
    path: Path
    place: Place

    def in_split(self, split: str | None) -> File:
        return File(self.path, self.place._replace(split=split))


class Renamed(NamedTuple):
    """For the folder ``fire_train_masks``, what its usual words mean, and the `rest`: ``fire``."""

    meaning: Meaning
    rest: str


def find_split_folders(
    folders: Collection[Path], split_names: Mapping[str, str] | None = None
) -> dict[Path, Renamed]:
    """Those that the user's `split_names` name, and those like ``fire_train`` that lie beside one
    like ``fire_test``. Alone, that is a class.
    """
    families: dict[object, dict[Path, Renamed]] = defaultdict(dict)
    for folder in folders:
        if split_in(folder.name) and meaning(folder.name) == Meaning():
            words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_A-Za-z]+", folder.name)
            others = [word for word in words if not split_named(word)]
            role = next(filter(None, (meaning(word).role for word in others[::-1])), None)
            rest = "_".join(word for word in others if not meaning(word).role)
            own = Renamed(Meaning(split_in(folder.name), role), rest)
            families[folder.parent, tuple(others)][folder] = own
    divided = (own for own in families.values() if len({x.meaning for x in own.values()}) > 1)
    found = {folder: renamed for own in divided for folder, renamed in own.items()}
    for split, name in (split_names or {}).items():
        found.update((x, Renamed(Meaning(split), "")) for x in folders if x.name == name)
    return found


def place_of(root: Path, folder: Path, renamed: Mapping[Path, Renamed]) -> Place:
    parts = folder.relative_to(root).parts
    meanings = [meaning(part) for part in parts]
    names = [
        "" if found != Meaning() else part for part, found in zip(parts, meanings, strict=True)
    ]
    for depth in range(len(parts)):
        if own := renamed.get(root.joinpath(*parts[: depth + 1])):
            meanings[depth], names[depth] = own
    telling = [depth for depth, found in enumerate(meanings) if found != Meaning()]
    rest = same_spelling("/".join(filter(None, names)))
    if not telling:
        return Place(folder, rest)
    split = next((found.split for found in meanings if found.split), None)
    role = next((found.role for found in meanings[::-1] if found.role), None)
    return Place(root.joinpath(*parts[: telling[-1] + 1]), rest, split, role)
