"""Pairs each picture with its own file of labels, and gives the pairs their splits."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from qd4v_pretrain.errors import report_problems
from qd4v_pretrain.progress import log
from qd4v_pretrain.reading.files import same_spelling
from qd4v_pretrain.reading.lists import Lists, apply_lists
from qd4v_pretrain.reading.tree import File
from qd4v_pretrain.reading.words import SPLITS, meaning

_WORDS = "masks?|labels?|gt|seg|segmentation|annot|annotation|image|img"
_AFFIX = re.compile(rf"(^|[-_. ])({_WORDS}|sat|l|m|jpe?g|png|bmp|tiff?|webp)$|^({_WORDS})[-_ ]?")
_NOTES = re.compile(r"_?(classes|labels|labelmap|readme|notes|licen[cs]e|data|obj)\b", re.I)

_Key = Callable[[File], object]


class Paired(NamedTuple):
    picture: Path
    labels: Path | None


@dataclass(frozen=True)
class Pairing:
    """`labels` is by picture. `strays` are label files with no picture, and `clashes` sentences."""

    pictures: Sequence[File]
    labels: dict[Path, File]
    strays: list[File]
    clashes: list[str]

    def labelled_homes(self) -> set[Path]:
        return {file.place.home for file in self.pictures if file.path in self.labels}


def pair_files(
    pictures: Sequence[File], labels: Sequence[File], suffixes: tuple[str, str] = ("", "")
) -> Pairing:
    """By their names and subfolders, and more loosely only where that pairs more of them."""
    by_split = all(any(file.place.split for file in side) for side in (pictures, labels))

    def key(name: Callable[[str], str], suffix: str, flat: bool) -> _Key:
        def of(file: File) -> object:
            stem, place = name(same_spelling(file.path.stem).removesuffix(suffix)), file.place
            return (
                place.split if by_split else None,
                "" if flat and place.role else place.rest,
                stem,
            )

        return of

    best: Pairing | None = None
    ways: list[tuple[Callable[[str], str], Callable[[str], str], bool]] = [
        *((str, str, False), (str.casefold, _bare, False), (_bare, _bare, False)),
        *((str, str, True), (_bare, _bare, True)),
    ]
    for ours, theirs, flat in ways:
        keys = key(ours, suffixes[0], flat), key(theirs, suffixes[1], flat)
        found = _pair(pictures, labels, *keys)
        if best is None or len(found.strays) < len(best.strays):
            best = found
        if not best.strays:
            break
    assert best is not None
    return best


def _bare(stem: str) -> str:
    return _AFFIX.sub("", stem.casefold())


def _pair(pictures: Sequence[File], labels: Sequence[File], ours: _Key, theirs: _Key) -> Pairing:
    by_key: dict[object, list[File]] = {}
    for file in labels:
        by_key.setdefault(theirs(file), []).append(file)
    owners: dict[object, Path] = {}
    paired, clashes = {}, []
    for file in pictures:
        if own := by_key.get(key := ours(file)):
            paired[file.path] = own[0]
            if owners.setdefault(key, file.path) != file.path:
                clashes.append(f"{file.path}: has the same name as {owners[key]}")
            elif len(own) > 1:
                clashes.append(f"{file.path}: its labels could be {own[0].path} or {own[1].path}")
    strays = [file for key, files in by_key.items() if key not in owners for file in files]
    return Pairing(pictures, paired, strays, clashes)


def split_pairs(
    root: Path,
    pairing: Pairing,
    lists: Callable[[], Mapping[Path, Lists]],
    wanted: Sequence[str],
    what: str,
    optional: bool = False,
) -> dict[str, list[Paired]]:
    """Folders give the splits, or else `lists`. A folder or a split with no labels is left out.

    `what` is a label file, in words. If they are `optional`, a picture may be without one.
    """
    labels, homes = pairing.labels, pairing.labelled_homes()
    pictures = [file for file in pairing.pictures if file.place.home in homes]
    unlabelled = [file for file in pairing.pictures if file.place.home not in homes]
    _leave_out([x.path for x in unlabelled if (x.place.split or "train") in wanted], f"no {what}")
    splits = {}
    for path, place in pictures:
        if split := place.split or (labels[path].place.split if path in labels else None):
            splits[path] = split
    listed = not splits and bool(splits := apply_lists(root, pictures, lists()))
    loose = [file.path for file in pictures if file.path not in splits and not listed]
    if "train" in splits.values():
        _leave_out([path for path in loose if path in labels], "no split")
        splits.update((path, "train") for path in loose if path not in labels and not optional)
    else:
        splits.update(dict.fromkeys(loose, "train"))

    found: dict[str, list[Paired]] = {}
    problems = [*pairing.clashes]
    for split in (name for name in SPLITS if name in wanted):
        paths = [file.path for file in pictures if splits.get(file.path) == split]
        if not any(path in labels for path in paths):
            _leave_out(paths, f"no {what}")
            continue
        problems += [f"{path}: no {what}" for path in paths if path not in labels and not optional]
        found[split] = [
            Paired(path, labels[path].path if path in labels else None)
            for path in paths
            if optional or path in labels
        ]
    problems += [f"{file.path}: no picture" for file in _real_strays(pairing, wanted)]
    report_problems(f"Each picture needs one {what} of its name. Add, rename or remove:", problems)
    return found


def _real_strays(pairing: Pairing, wanted: Sequence[str]) -> list[File]:
    """Not the notes and lists that lie among label files, nor files that lie apart from them."""
    homes = {file.place.home for file in pairing.labels.values()}
    return [
        file
        for file in pairing.strays
        if (file.place.home in homes or (file.place.role == "labels" and file.place.split))
        and (file.place.split or "train") in wanted
        and not (_NOTES.match(file.path.name) or meaning(file.path.stem).split)
    ]


def _leave_out(paths: Sequence[Path], cause: str) -> None:
    if paths:
        log.warning(f"Left out {len(paths)} pictures that have {cause}, such as {paths[0]}.")
