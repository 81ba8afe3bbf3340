"""The glob patterns of ``--images`` and ``--masks``, which say which files are which."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from qd4v_core.data.finding.files import IMAGES, same_spelling, walk
from qd4v_core.data.finding.places import File, Place
from qd4v_core.data.finding.words import SPLITS
from qd4v_core.errors import InputError

_WILDCARD = re.compile(r"[*?]|\[.+?\]|\{[^{}]*\}")
_CHOICE = re.compile(r"\{([^{}]*,[^{}]*)\}")

PlaceOf = Callable[[Path], Place]


@dataclass(frozen=True)
class Patterns:
    """Each is a path under the data folder, as a shell would expand it. A folder stands for all
    the images below it, and ``{split}`` for each split's name, or else its name in `split_names`.
    """

    images: str | None = None
    masks: str | None = None
    split_names: Mapping[str, str] = field(default_factory=dict)

    def if_found(self, root: Path) -> Patterns:
        """For a run's patterns on other data, which may be laid out another way."""
        for pattern in filter(None, (self.images, self.masks)):
            if next(self._listed(root, pattern), None) is None:
                return replace(self, images=None, masks=None)
        return self

    def mark(self, root: Path, files: Sequence[File], place_of: PlaceOf) -> list[File]:
        """`files`, and any others that a pattern names. Those that one names get its role, and a
        `Place.name`. No other file keeps the role of an image.
        """
        if not (self.images or self.masks):
            return list(files)
        splits = {file.place.split for file in files}
        place_of = cache(place_of)
        images = self._chosen(root, self.images, "images", place_of, splits)
        masks = self._chosen(root, self.masks, "labels", place_of, splits)
        if images and images.keys() == masks.keys():
            raise InputError(
                f"--images '{self.images}' and --masks '{self.masks}' name the same files. "
                "Narrow one of them."
            )
        marked = {file.path: file for file in files}
        if images:
            others = (file for file in files if file.place.role == "images")
            marked.update((x.path, File(x.path, x.place._replace(role=None))) for x in others)
        # A file that fits both, as a_mask.png fits *.png, goes by the narrower pattern.
        marked.update(masks | images if images.keys() < masks.keys() else images | masks)
        return sorted(marked.values(), key=lambda file: file.path.parts)

    def _chosen(
        self, root: Path, pattern: str | None, role: str, place_of: PlaceOf, splits: set[str | None]
    ) -> dict[Path, File]:
        if not pattern:
            return {}
        chosen = {}
        for path, head, name, split in self._listed(root, pattern):
            usual = place_of(path.parent)
            home = usual.home if len(usual.home.parts) > len(head.parts) else head
            chosen[path] = File(path, Place(home, usual.rest, split or usual.split, role, name))
        if not chosen:
            flag = "--images" if role == "images" else "--masks"
            raise InputError(
                f"No image in {root} fits {flag} '{pattern}'. Write it as a path inside that "
                "folder, such as 'scans/*.png', or '**/*.png' for any depth."
            )
        own_splits = {file.place.split for file in chosen.values()}
        if len(own_splits) == 1 and own_splits < splits and "{split}" not in pattern:
            # One split of several was picked out, so it is the whole data set.
            return {path: file.in_split(None) for path, file in chosen.items()}
        return chosen

    def _listed(self, root: Path, pattern: str) -> Iterator[tuple[Path, Path, str, str | None]]:
        """Each image, the folder that the pattern starts from, its `Place.name` and its split."""
        if Path(pattern).is_absolute():
            pattern = os.path.relpath(pattern, root.resolve())
        for split in SPLITS if "{split}" in pattern else [None]:
            filled = pattern.replace("{split}", self.split_names.get(str(split), str(split)))
            for choice in _choices(filled.replace("\\", "/")):
                head, parts = _start(root, choice)
                for folder, names in walk(head, IMAGES):
                    inside = folder.parts[len(head.parts) :]
                    for name in names:
                        if (own := _match(parts, (*inside, name))) is not None:
                            yield folder / name, head, own, split


NO_PATTERNS = Patterns()


def fits(pattern: str, path: Path) -> bool:
    """Whether a pattern names this image, whose path starts from the data folder."""
    return any(_match(Path(x).parts, path.parts) is not None for x in _choices(pattern))


def passed_over(files: Sequence[File]) -> set[Path]:
    """Of marked files, those that ``--images`` leaves out. Labels of these are not read."""
    chosen = {x.path for x in files if x.place.name is not None and x.place.role == "images"}
    return {file.path for file in files} - chosen if chosen else set()


def less_sidecars(documents: Sequence[File], files: Sequence[File]) -> list[File]:
    """Without the files that are named after an image which is passed over, and after no other."""
    if not (left_out := passed_over(files)):
        return list(documents)
    is_wanted: dict[object, bool] = defaultdict(bool)
    for path, place in files:
        for key in (path.stem, (path.stem, place.rest, place.split)):
            is_wanted[key] |= path not in left_out
    return [
        File(path, place)
        for path, place in documents
        if is_wanted.get((path.stem, place.rest, place.split), is_wanted.get(path.stem, True))
    ]


def _choices(pattern: str) -> list[str]:
    """``{a,b}/c`` is ``a/c`` and ``b/c``."""
    if (found := _CHOICE.search(pattern)) is None:
        return [pattern]
    before, after = pattern[: found.start()], pattern[found.end() :]
    return [x for word in found[1].split(",") for x in _choices(before + word + after)]


def _start(root: Path, pattern: str) -> tuple[Path, tuple[str, ...]]:
    """The deepest folder that the pattern spells out, and the rest of the pattern."""
    head, parts = root, Path(pattern).parts
    while parts and parts[0] not in ("*", "**") and os.path.isdir(head / parts[0]):  # noqa: PTH112
        head, parts = head / parts[0], parts[1:]
    return head, parts


def _match(parts: Sequence[str], path: Sequence[str]) -> str | None:
    """The image's stem, less the start and end that the pattern spells out. None if it misfits."""
    if not path:
        return None
    if not parts or tuple(parts) == ("**",):
        return Path(path[-1]).stem
    if parts[0] == "**":
        found = _match(parts[1:], path)
        return _match(parts, path[1:]) if found is None else found
    if len(path) > 1:
        return _match(parts[1:], path[1:]) if _is_like(path[0], parts[0]) else None
    return _own_name(path[0], parts[0]) if len(parts) == 1 else None


def _own_name(name: str, pattern: str) -> str | None:
    stem = same_spelling(name).rpartition(".")[0]
    of_stem = same_spelling(pattern)
    if pattern.lower().endswith((".*", *IMAGES)):
        of_stem, _, extension = of_stem.rpartition(".")
        if not _is_like(name.rpartition(".")[2], extension):
            return None
    if not _is_like(stem, of_stem):
        return stem if _is_like(name, pattern) and not pattern.endswith(".*") else None
    spelt = _WILDCARD.split(of_stem)
    return stem if len(spelt) == 1 else stem[len(spelt[0]) : len(stem) - len(spelt[-1])]


def _is_like(name: str, pattern: str) -> bool:
    return fnmatchcase(same_spelling(name).lower(), same_spelling(pattern).lower())
