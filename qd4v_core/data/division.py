"""Divides a data set once, keeping related images on one side of every split and fold."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

from qd4v_core.data import carving
from qd4v_core.data.groups import Groups, find_groups
from qd4v_core.data.learnt import seen_by
from qd4v_core.data.parts import Parts, last_split, pooled
from qd4v_core.data.relations import STRETCHES, Relations
from qd4v_core.data.split_records import (
    AS_PUBLISHED,
    BY_CONTENT,
    SHUFFLED,
    records_of,
)
from qd4v_core.errors import InputError, some
from qd4v_core.progress import log
from qd4v_core.reporting.reports import CARVED
from qd4v_core.reporting.verdicts import OUT_OF_FOLD

if TYPE_CHECKING:
    from qd4v_core.data.roles import Splitter

UNSCORED = "none"
_IF_ONLY_ALIKE = (
    "If they only look alike, set split_by (dataset.split_by, QD4V.DATA.SPLIT_BY) to name with "
    "--cfg-options"
)

T = TypeVar("T")


class Division(Generic[T]):
    """The work of dividing the splits that were `found`."""

    def __init__(
        self, splitter: Splitter[T], found: Mapping[str, Sequence[T]], groups: Groups | None = None
    ) -> None:
        self.splitter = splitter
        self.found = found
        self.names = splitter.names
        self.files = splitter.files([item for split in found.values() for item in split])
        self.groups = self._given_groups() if groups is None else groups
        self.relations = Relations(self.files, self.groups, splitter.by == BY_CONTENT)
        self.keys: dict[str, str] = {}

    def parts(self) -> Parts[T]:
        found = self.found
        folds = self.splitter.folds
        others = [name for name in ("val", "test") if name in found]
        scorable = pooled(found) if folds else found[last_split(found)]
        if (learnt := self._learnt_before(scorable)) and folds:
            log.warning("No folds are made, since they would score images that it learnt from.")
            folds = 0
        unreported = bool(folds) and "test" not in found
        if folds:
            self._group([x for name in ("train", "val") for x in found.get(name, ())])
        wanted = (1 if unreported else 2) - len(others)  # parts to carve from train
        sides = self.carve(found["train"], wanted, learnt if wanted == 2 else set())
        sides += [list(found[name]) for name in others]
        fit, held_out, report = [*sides, []] if unreported else sides
        if learnt:
            report = [x for x, y in zip(report, self.names(report), strict=True) if y not in learnt]
        if learnt and not report:
            return self._without_a_score()
        if not (fit and report) and not (others or folds) and self._are_too_alike(wanted):
            log.warning(
                f"The images of {self.splitter.root} are near-duplicates of each other, or one "
                f"short video, so none can be scored. {_IF_ONLY_ALIKE}."
            )
            return self._without_a_score()
        if not (fit or folds) and others and self._are_too_alike(wanted):
            fit, held_out = self._hold_out_anyway(found["train"])
        if not (fit and (report or unreported)):
            raise self._too_few(found["train"], wanted + 1, "to hold some out")

        kept = self._less_twins(fit, report)
        if 2 * len(kept) < len(fit) and self.splitter.by != BY_CONTENT:
            log.warning("Most training images are copies of reported ones: the score means little.")
            kept = fit
        elif 2 * len(kept) < len(fit) and others:
            return self._without_its_splits(others[-1])
        if not kept:
            raise self._too_few(found["train"], wanted + 2, "to hold some out")
        kept_out = self._less_twins(held_out, report)
        if held_out and not kept_out and self.splitter.by == BY_CONTENT:
            kept, kept_out = self.carve(kept, 1)
        kept_out = kept_out or held_out
        if len(others) == 2 and not folds:
            kept = self._apart_from_val(kept, kept_out)
        if not kept:
            raise self._too_few(found["train"], wanted + 2, "to hold some out")
        used = set(map(id, [*kept, *kept_out]))
        left_out = [item for item in (*fit, *held_out) if id(item) not in used]
        split = others[-1] if others else CARVED
        in_folds = self.in_folds(kept + kept_out) if folds else ()
        return Parts(
            kept, kept_out, report, OUT_OF_FOLD if unreported else split, in_folds, left_out
        )

    def in_folds(self, items: Sequence[T]) -> list[Parts[T]]:
        count = self.splitter.folds
        items = sorted(items, key=lambda item: str(self.splitter.source_of(item)))
        positions = self.positions(items)
        least = max(count, 6 - count)
        if len(set(positions)) < least:
            raise self._too_few(items, least, f"for {count} folds")
        numbers = carving.folds_of(positions, count, self._labels(items))
        folds = []
        for number in range(count):
            report = [x for x, own in zip(items, numbers, strict=True) if own == number]
            rest = [x for x, own in zip(items, numbers, strict=True) if own != number]
            if self.splitter.by == BY_CONTENT:
                rest = self._less_twins(rest, report)
            fit, held_out = self.carve(rest, 1) if rest else ([], [])
            if not fit:
                raise self._too_few(items, least + 1, f"for {count} folds")
            folds.append(Parts(fit, held_out, report, CARVED))
        return folds

    def carve(self, train: Sequence[T], parts: int, learnt: Container[str] = ()) -> list[list[T]]:
        """The rest of `train`, and so many `parts`. The last avoids the `learnt` images."""
        splitter = self.splitter
        if splitter.by == SHUFFLED or not parts:
            shuffle = splitter.shuffle or carving.at_random(splitter.fraction, splitter.seed)
            return shuffle(train, parts)
        positions = self.positions(train)
        if splitter.by == BY_CONTENT and positions:
            positions = carving.majority_in_the_middle(positions)
        sides = carving.sides_of(positions, splitter.fraction, parts, self._labels(train))
        seen = [name in learnt for name in self.names(train)]
        if any(own and side == parts for own, side in zip(seen, sides, strict=True)):
            reported = carving.unseen_side(positions, seen, splitter.fraction)
            pairs = list(zip(train, positions, strict=True))
            rest = [item for item, position in pairs if position not in reported]
            report = [item for item, position in pairs if position in reported]
            return [*(self.carve(rest, parts - 1) if rest else [[], []]), report or list(train)]
        return [
            [x for x, side in zip(train, sides, strict=True) if side == number]
            for number in range(parts + 1)
        ]

    def positions(self, items: Sequence[T]) -> list[float]:
        names = self.names(items)
        if not self.keys.keys() >= set(names):
            self._group(items)
        return [carving.position_of(self.keys[name], self.splitter.seed) for name in names]

    def _group(self, items: Sequence[T]) -> None:
        self.keys = self.relations.keys(self.names(items), max(STRETCHES, self.splitter.folds))
        if sizes := [size for size in Counter(self.keys.values()).values() if size > 1]:
            log.info(f"{sum(sizes)} images are in {len(sizes)} groups, which stay on one side.")

    def _given_groups(self) -> Groups:
        setting = self.splitter.groups
        names = list(self.files)
        groups = find_groups(setting, self.splitter.root, names)
        if setting and self.splitter.by == SHUFFLED:
            raise InputError("Shuffled splits keep no groups together. Leave out one of the two.")
        if not groups.of:
            return groups
        alone = [name for name in names if name not in groups.of]
        if alone and not groups.videos:
            log.warning(f"{len(alone)} images are in no group, such as {alone[0]}.")
        splits = defaultdict(set)
        for split, items in self.found.items():
            for group in {groups.of.get(name) for name in self.names(items)}:
                splits[group].add(split)
        torn = sorted(x for x, own in splits.items() if len(own) > 1 and x is not None)
        if torn := [group for group in torn if group not in groups.videos]:
            log.warning(f"The data's own splits divide the groups {some(torn, 5)}.")
        return groups

    def _learnt_before(self, items: Sequence[T]) -> set[str]:
        """The names of those that an earlier run learnt from."""
        splitter = self.splitter
        if splitter.by != BY_CONTENT or not (records := records_of(splitter.earlier)):
            return set()
        learnt = seen_by(records.values(), splitter.root, splitter.files(items), self.files)
        if learnt:
            log.info(
                f"The model starts from {some(splitter.earlier)}, which has learnt from "
                f"{len(learnt)} of these images. None of those is scored."
            )
        return learnt

    def _are_too_alike(self, wanted: int) -> bool:
        """Whether there are images enough for the parts, and only what they show unites them."""
        given = set(self.groups.of.values()) - self.groups.videos
        train = self.found["train"]
        count = len(set(self.names(train)))
        return not given and count > max(wanted, len(set(self.positions(train))))

    def _without_a_score(self) -> Parts[T]:
        """Nothing is unseen, but a model can still be fitted, and its fusion too."""
        if "val" in self.found:
            return Parts(list(self.found["train"]), list(self.found["val"]), [], UNSCORED)
        fit, held_out = self._hold_out_anyway(self.found["train"])
        if not fit:
            raise self._too_few(held_out, 3, "to hold some out")
        return Parts(fit, held_out, [], UNSCORED)

    def _hold_out_anyway(self, train: Sequence[T]) -> list[list[T]]:
        """Whole groups, or a part of the only one."""
        if len(set(self.positions(train))) > 1:
            return self.carve(train, 1)
        return carving.at_random(self.splitter.fraction, self.splitter.seed)(train, 1)

    def _less_twins(self, items: Sequence[T], scored: Sequence[T]) -> list[T]:
        """Crops of one file may lie in several of the data's own splits."""
        if self.splitter.by == AS_PUBLISHED:
            return list(items)
        own, theirs = (
            self.names([x for x in side if self.splitter.file_of(x)]) for side in (items, scored)
        )
        twins = self.relations.twins(own, theirs)
        return [x for x, name in zip(items, self.names(items), strict=True) if name not in twins]

    def _apart_from_val(self, fit: list[T], held_out: Sequence[T]) -> list[T]:
        """Choices are better made on unrelated images, but not at the price of half the rest."""
        if self.splitter.by != BY_CONTENT:
            return fit
        kept = self._less_twins(fit, held_out)
        return kept if 2 * len(kept) >= len(fit) else fit

    def _without_its_splits(self, reported: str) -> Parts[T]:
        log.warning(
            f"Most of the training images of {self.splitter.root} are related to one in "
            f"{reported}, so its own splits are not used. All the images are divided anew."
        )
        self.found = {"train": pooled(self.found, self.splitter.source_of)}
        self.keys = {}
        return self.parts()

    def _labels(self, items: Sequence[T]) -> list[Hashable]:
        return list(map(self.splitter.label_of, items)) if self.splitter.label_of else []

    def _too_few(self, train: Sequence[T], least: int, purpose: str) -> InputError:
        units = len(set(self.positions(train)))
        cause = f"{self.splitter.root} has {len(train)} training images"
        if units == len(train):
            remedy = f"at least {least}" if units < least else "more of each class"
            return InputError(f"{cause}, too few {purpose}. Label {remedy}.")
        remedy = f"Label at least {least} groups" if units < least else "Label more unlike images"
        if not self.groups.of:
            remedy += f": copies and neighbouring frames are one. {_IF_ONLY_ALIKE}"
        return InputError(f"{cause} in {units} groups, too few {purpose}. {remedy}.")
