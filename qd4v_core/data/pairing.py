"""Pairs each image with its own file of labels, and gives the pairs their splits."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from qd4v_core.data.finding.files import same_spelling
from qd4v_core.data.finding.places import File
from qd4v_core.data.finding.results import is_unedited
from qd4v_core.data.finding.words import SPLITS, bare, meaning
from qd4v_core.data.lists import Lists
from qd4v_core.data.splits import (
    FEW_LABELS,
    assign_splits,
    leave_out,
    set_aside,
    settle,
    with_later_rounds,
)
from qd4v_core.errors import report_problems
from qd4v_core.progress import log

_FEWEST_UNLABELLED = 3
_NOTES = re.compile(r"_?(classes|labels|labelmap|readme|notes|licen[cs]e|data|obj)\b", re.I)

_Key = Callable[[File], object]


class Paired(NamedTuple):
    image: Path
    labels: Path | None


@dataclass(frozen=True)
class Pairing:
    """`labels` is by image. `strays` are label files with no image, and `clashes` sentences."""

    images: Sequence[File]
    labels: dict[Path, File]
    strays: list[File]
    clashes: list[str]

    def labelled_homes(self) -> set[Path]:
        return {file.place.home for file in self.images if file.path in self.labels}

    def accounted_for(self) -> set[Path]:
        """The label files that are read, or else reported as problems."""
        return {file.path for file in (*self.labels.values(), *_real_strays(self, SPLITS))}


def pair_files(images: Sequence[File], labels: Sequence[File]) -> Pairing:
    """By their names and subfolders, and more loosely only where that pairs more of them."""
    by_split = all(any(file.place.split for file in side) for side in (images, labels))

    def key(name: Callable[[str], str], flat: bool, whole: bool) -> _Key:
        def of(file: File) -> object:
            place = file.place
            stem = file.path.stem if whole or place.name is None else place.name
            return (
                place.split if by_split else None,
                "" if flat and place.role else place.rest,
                name(same_spelling(stem)),
            )

        return of

    best: Pairing | None = None
    # How an image's name is read, how a label file's is, and whether subfolders are ignored.
    ways: list[tuple[Callable[[str], str], Callable[[str], str], bool]] = [
        (str, str, False),
        (str.casefold, bare, False),
        (bare, bare, False),
        (str, str, True),
        (bare, bare, True),
    ]
    # A label file may have its image's whole stem, or only the part that a pattern leaves open.
    stems = (True, False) if any(file.place.name is not None for file in images) else (True,)
    for (ours, theirs, flat), whole in itertools.product(ways, stems):
        found = _pair(images, labels, key(ours, flat, whole), key(theirs, flat, False))
        if best is None or len(found.strays) < len(best.strays):
            best = found
        if not best.strays:
            break
    assert best is not None
    return best


def _pair(images: Sequence[File], labels: Sequence[File], ours: _Key, theirs: _Key) -> Pairing:
    by_key: dict[object, list[File]] = {}
    for file in labels:
        by_key.setdefault(theirs(file), []).append(file)
    owners: dict[object, Path] = {}
    paired, clashes = {}, []
    for file in images:
        if own := by_key.get(key := ours(file)):
            if len(own) > 1:  # a pre-label gives way to its correction
                own = [x for x in own if not is_unedited(x.path)] or own
            paired[file.path] = own[0]
            if owners.setdefault(key, file.path) != file.path:
                clashes.append(f"{file.path}: has the same name as {owners[key]}")
            elif len(own) > 1:
                clashes.append(f"{file.path}: its labels could be {own[0].path} or {own[1].path}")
    strays = [file for key, files in by_key.items() if key not in owners for file in files]
    return Pairing(images, paired, strays, clashes)


def split_pairs(
    root: Path,
    pairing: Pairing,
    lists: Mapping[Path, Lists],
    wanted: Sequence[str],
    what: str,
    optional: bool = False,
) -> dict[str, list[Paired]]:
    """A folder or a split with no labels is left out.

    `what` is a label file, in words. If they are `optional`, an image may be without one.
    """
    labels = pairing.labels
    homes = pairing.labelled_homes()
    images = [
        file.in_split(file.place.split or labels.get(file.path, file).place.split)
        for file in pairing.images
        if file.place.home in homes
    ]
    unlabelled = [file for file in pairing.images if file.place.home not in homes]
    strange = [x for x in unlabelled if not set_aside(x.path, root)]
    leave_out([x.path for x in strange if (x.place.split or "train") in wanted], f"no {what}")
    # A list may name those of a test folder, whose labels are not public.
    assigned = assign_splits(root, images + [x for x in unlabelled if x.place.split], lists)
    assigned = {file.path: assigned[file.path] for file in images if file.path in assigned}
    # A loose image with no labels is a problem, and not one to leave out.
    lacking = [] if optional else [x for x, own in assigned.items() if not own and x not in labels]
    usable = {x: own for x, own in assigned.items() if own or optional or x in labels}
    splits = settle(with_later_rounds(root, usable))
    splits.update(dict.fromkeys(lacking, "train"))

    found: dict[str, list[Paired]] = {}
    problems = [*pairing.clashes]
    for split in (name for name in SPLITS if name in wanted):
        paths = [file.path for file in images if splits.get(file.path) == split]
        if not any(path in labels for path in paths):
            leave_out(paths, f"no {what}")
            continue
        missing = [] if optional else [path for path in paths if path not in labels]
        if split == "train" and _is_partly_labelled(len(paths) - len(missing), len(missing)):
            log.warning(
                f"{len(missing)} images have no {what}, such as {missing[0]}, so they count as "
                f"unlabelled. If they show only background, give each a blank {what}."
            )
        else:
            problems += [f"{path}: no {what}" for path in missing]
        found[split] = [
            Paired(path, labels[path].path if path in labels else None)
            for path in paths
            if optional or path in labels
        ]
    problems += [f"{file.path}: no image" for file in _real_strays(pairing, wanted)]
    report_problems(f"Each image needs one {what} of its name. Add, rename or remove:", problems)
    return found


def _is_partly_labelled(labelled: int, missing: int) -> bool:
    """A few missing files, or those of a large set, are more likely to have been lost."""
    return labelled < FEW_LABELS and missing >= max(_FEWEST_UNLABELLED, labelled / 4)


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
