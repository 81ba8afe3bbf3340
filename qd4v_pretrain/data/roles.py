"""Gives a data set's splits their roles, so that nothing is chosen on the reported images."""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, Generic, TypeVar

from qd4v_pretrain.core.errors import InputError, require, some
from qd4v_pretrain.core.progress import log, quietly
from qd4v_pretrain.core.reports import CARVED as CARVED
from qd4v_pretrain.core.reports import OUT_OF_FOLD, split_title
from qd4v_pretrain.data import carving
from qd4v_pretrain.data.copies import without_copies
from qd4v_pretrain.data.finding.words import SPLITS
from qd4v_pretrain.data.groups import find_groups
from qd4v_pretrain.data.split_records import SplitRecord, read_splits

HELD_OUT = 0.15
HELD_OUT_LIMITS: dict[str, Any] = {"gt": 0, "le": 0.4}
BY_NAME, SHUFFLED = SPLIT_BY = ("name", "shuffle")
LEARNT = "training images"
# A set of so many images, with no splits of its own, is scored in folds where those are cheap.
_SMALL = range(6, 100)
_USUAL_FOLDS = 5

T = TypeVar("T")


@dataclass(frozen=True)
class Parts(Generic[T]):
    """Heads learn on `fit`, choices are made on `held_out`, and `report` is only ever scored.

    Each of the `folds` divides `fit` and `held_out` again. With them, `report` may be empty.
    """

    fit: list[T]
    held_out: list[T]
    report: list[T]
    report_split: str
    folds: Sequence[Parts[T]] = ()

    def __str__(self) -> str:
        reported = f"{len(self.report)} to report on ({split_title(self.report_split)})"
        if not self.folds:
            return f"Images: {len(self.fit)} to fit, {len(self.held_out)} held out, {reported}."
        return (
            f"Images: {len(self.out_of_fold)} to score in {len(self.folds)} folds and then to "
            f"fit{f', {reported}' * bool(self.report)}."
        )

    @property
    def out_of_fold(self) -> list[T]:
        return [item for fold in self.folds for item in fold.report]

    def by_role(self) -> dict[str, list[T]]:
        roles = {"training": self.fit, "held-out": self.held_out, "reported": self.report}
        return {name: own for name, own in roles.items() if own or not self.folds}

    def kept_apart(self) -> dict[str, list[T]]:
        """The parts of which no two should hold the same image."""
        folds = {f"fold {number}": x.report for number, x in enumerate(self.folds, 1)}
        return {**folds, "reported": self.report} if folds else self.by_role()


@dataclass(frozen=True)
class Scored(Generic[T]):
    """What a stored run is scored on. `own` says that the run reported on the same."""

    items: list[T]
    split: str
    fingerprint: str
    own: bool


@dataclass(frozen=True)
class Splitter(Generic[T]):
    """How a run divides the data in the folder `root`. docs/few-labels.md explains the settings.

    `file_of` gives an item's file if it is all of that file, and `source_of` its file or else its
    name. `label_of` gives a classifier's classes, and `shuffle` is its way for ``by='shuffle'``.
    """

    root: Path
    fraction: float = HELD_OUT
    seed: int = 0
    by: str = BY_NAME
    groups: str | None = None
    folds: int = 0
    file_of: Callable[[T], Path | None] = field(default=attrgetter("image"))
    source_of: Callable[[T], Path | str] = field(default=attrgetter("image"))
    label_of: Callable[[T], Hashable] | None = None
    shuffle: carving.Carve[T] | None = None

    def names(self, items: Sequence[T]) -> list[str]:
        """Their paths under the data folder."""
        return names_under(self.root, map(self.source_of, items))

    def divide(self, found: Mapping[str, Sequence[T]]) -> Parts[T]:
        """The reported split is test, else val, else one that is carved from train.

        Val is held out if there is also a test split. Otherwise that part is carved too. Folds
        take in all but test. Copies of reported images are in neither of the other parts.
        """
        if "train" not in found:
            raise InputError(f"{self.root} has no train split. Add one, or pass another --data.")
        require_folds("--folds", self.folds)
        groups = self._groups(found)
        train, others = found["train"], [name for name in SPLITS[1:] if name in found]
        unreported = bool(self.folds) and "test" not in found
        wanted = 2 - len(others) - unreported
        sides = [*self._carve(train, wanted, groups), *(list(found[name]) for name in others)]
        fit, held_out, report = [*sides, *[list[T]()] * unreported]
        if not (fit and (report or unreported)):
            raise self._too_few(train, groups, wanted + 1, "to hold some out")
        reported = list(filter(None, map(self.file_of, report)))
        fit, held_out = (without_copies(x, reported, self.file_of) for x in (fit, held_out))
        folds = self._in_folds(fit + held_out, groups) if self.folds else ()
        split = OUT_OF_FOLD if unreported else others[-1] if others else CARVED
        return Parts(fit, held_out, report, split, folds)

    def usual_folds(self, found: Mapping[str, Sequence[T]]) -> int:
        """For a model whose folds are cheap: some, if a carved part would be too small to score."""
        if set(found) != {"train"} or len(found["train"]) not in _SMALL or self.by == SHUFFLED:
            return 0
        with quietly():
            groups = self._groups(found)
            folds = min(_USUAL_FOLDS, len(set(self._positions(found["train"], groups))))
            try:
                replace(self, folds=folds).divide(found)
            except InputError:
                return 0
        return folds

    def in_folds(self, items: Sequence[T]) -> list[Parts[T]]:
        """Each fold is reported on once. Part of the rest is then held out."""
        return self._in_folds(items, self._groups({"train": items}))

    def record(self, parts: Parts[T]) -> SplitRecord:
        fit, held_out, report = map(self.names, (parts.fit, parts.held_out, parts.report))
        folds = [self.names(fold.report) for fold in parts.folds]
        return SplitRecord(fit, held_out, report, folds, self.by == SHUFFLED)

    def to_score(
        self,
        found: Mapping[str, Sequence[T]],
        fingerprint: Callable[[Sequence[T]], str],
        record: Mapping[str, Any],
        run: Path,
    ) -> Scored[T]:
        """Test, else val, else what the `run` of this `record` set aside of train, else all."""
        name, own = last_split(found), record["report_fingerprint"]
        items, recorded = list(found[name]), read_splits(run)
        learnt = {*recorded.fit, *recorded.held_out} if recorded else set()
        if record.get("folds") and name != "test":
            return self._after_folds(items, name, fingerprint, own, learnt)
        if name == "train":
            carved = self._set_aside(items)
            before = self._among(items, set(recorded.report)) if recorded else carved
            if before and fingerprint(before) == own:
                kept = {*self.names(before), *(set(self.names(carved)) - learnt)}
                if self.by == SHUFFLED or len(now := self._among(items, kept)) == len(before):
                    return Scored(before, CARVED, own, True)
                log.info(f"The data has grown, and its reported side by {len(now) - len(before)}.")
                return Scored(now, CARVED, fingerprint(now), False)
        digest = fingerprint(items)
        return Scored(items, "all" if name == "train" else name, digest, digest == own)

    def _after_folds(
        self,
        items: list[T],
        name: str,
        fingerprint: Callable[[Sequence[T]], str],
        own: str,
        learnt: set[str],
    ) -> Scored[T]:
        digest, split = fingerprint(items), "all" if name == "train" else name
        if digest == own or not learnt.isdisjoint(self.names(items)):
            log.warning(
                "After its folds the run was fitted on every image, so a score on those is too "
                "high. Trust its cross-validated score, or pass new images as --data."
            )
        if digest == own:  # only a part, which leaves `distill` the rest to learn from
            items = (self._set_aside(items) if name == "train" else items) or items
            digest, split = fingerprint(items), LEARNT
        return Scored(items, split, digest, False)

    def _set_aside(self, train: Sequence[T]) -> list[T]:
        """The data may be other than the run's, and then its groups need not fit."""
        groups = {}
        with suppress(InputError):
            groups = find_groups(self.groups, self.root, self.names(train))
        return self._carve(train, 2, groups)[-1]

    def _among(self, items: Sequence[T], names: Container[str]) -> list[T]:
        return [x for x, name in zip(items, self.names(items), strict=True) if name in names]

    def _groups(self, found: Mapping[str, Sequence[T]]) -> dict[str, str]:
        named = {split: self.names(items) for split, items in found.items()}
        names = list(dict.fromkeys(name for own in named.values() for name in own))
        if not (groups := find_groups(self.groups, self.root, names)):
            return groups
        if self.groups and self.by == SHUFFLED:
            raise InputError("Shuffled splits keep no groups together. Leave out one of the two.")
        log.info(f"{len(groups)} images are in {len(set(groups.values()))} groups.")
        if alone := [name for name in names if name not in groups]:
            log.warning(f"{len(alone)} images are in no group, such as {alone[0]}.")
        each = [{groups[x] for x in own if x in groups} for own in named.values()]
        if torn := sorted({x for i, own in enumerate(each) for y in each[:i] for x in own & y}):
            log.warning(
                f"The data's own splits, which are kept, divide the groups {some(torn, 5)}. "
                "That flatters the score."
            )
        return groups

    def _positions(self, items: Sequence[T], groups: Mapping[str, str]) -> list[float]:
        names = self.names(items)
        keys = (f"group {groups[x]}" if x in groups else carving.key_of(x) for x in names)
        return [carving.position_of(key, self.seed) for key in keys]

    def _labels(self, items: Sequence[T]) -> list[Hashable]:
        return list(map(self.label_of, items)) if self.label_of else []

    def _carve(self, train: Sequence[T], parts: int, groups: Mapping[str, str]) -> list[list[T]]:
        if self.by == SHUFFLED or not parts:
            return (self.shuffle or carving.at_random(self.fraction, self.seed))(train, parts)
        positions = self._positions(train, groups)
        sides = carving.sides_of(positions, self.fraction, parts, self._labels(train))
        pairs = list(zip(train, sides, strict=True))
        return [[x for x, side in pairs if side == number] for number in range(parts + 1)]

    def _in_folds(self, items: Sequence[T], groups: Mapping[str, str]) -> list[Parts[T]]:
        items = sorted(items, key=lambda item: str(self.source_of(item)))
        positions, least = self._positions(items, groups), max(self.folds, 6 - self.folds)
        if len(set(positions)) < least:
            raise self._too_few(items, groups, least, f"for {self.folds} folds")
        numbers = carving.folds_of(positions, self.folds, self._labels(items))
        pairs, folds = list(zip(items, numbers, strict=True)), []
        for number in range(self.folds):
            fit, held_out = self._carve([x for x, own in pairs if own != number], 1, groups)
            if not fit:
                raise self._too_few(items, groups, least + 1, f"for {self.folds} folds")
            folds.append(Parts(fit, held_out, [x for x, own in pairs if own == number], CARVED))
        return folds

    def _too_few(
        self, train: Sequence[T], groups: Mapping[str, str], least: int, purpose: str
    ) -> InputError:
        units = len(set(self._positions(train, groups)))
        grouped = f" in {units} groups" * (units < len(train))
        remedy = f"at least {least}{' groups' * bool(grouped)}"
        return InputError(
            f"{self.root} has {len(train)} training images{grouped}, too few {purpose}. Label "
            f"{remedy if units < least else 'more of each class'}."
        )


def names_under(root: Path, sources: Any) -> list[str]:
    top = os.path.abspath(root)  # noqa: PTH100  (which, unlike resolve, follows no link)
    paths = (x if isinstance(x, str) else os.path.abspath(x) for x in sources)  # noqa: PTH100
    inside = (x[len(top) + 1 :] if x.startswith(top + os.sep) else x for x in paths)
    return [
        (os.path.relpath(x, top) if x[:1] == os.sep else x).replace(os.sep, "/") for x in inside
    ]


def require_splits(key: str, splits: object) -> None:
    listed = splits if isinstance(splits, list | tuple) else []
    known = "train" in listed and all(name in SPLITS for name in listed)
    require(known, key, splits, "train, with val or test or both")


def require_folds(key: str, folds: object) -> None:
    valid = type(folds) is int and (folds == 0 or folds >= 2)
    require(valid, key, folds, "2 or more, or 0 for no cross-validation")


def last_split(splits: Container[str]) -> str:
    return next(name for name in SPLITS[::-1] if name in splits)
