"""Gives a data set's splits their roles, so that nothing is chosen on the reported images."""

from __future__ import annotations

from collections import Counter, defaultdict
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
from qd4v_pretrain.data.copies import digest_of
from qd4v_pretrain.data.finding.words import SPLITS
from qd4v_pretrain.data.groups import Groups, find_groups
from qd4v_pretrain.data.learnt import NothingUnseenError, learnt_under, seen_by
from qd4v_pretrain.data.learnt import names_under as names_under
from qd4v_pretrain.data.relations import STRETCHES, Relations
from qd4v_pretrain.data.split_records import AS_PUBLISHED, SplitRecord, read_splits, records_of
from qd4v_pretrain.data.split_records import BY_CONTENT as BY_CONTENT
from qd4v_pretrain.data.split_records import BY_NAME as BY_NAME
from qd4v_pretrain.data.split_records import SHUFFLED as SHUFFLED
from qd4v_pretrain.data.split_records import SPLIT_BY as SPLIT_BY

HELD_OUT = 0.15
HELD_OUT_LIMITS: dict[str, Any] = {"gt": 0, "le": 0.4}
NEW = "new images"  # what metrics.json calls those that were added to a run's data
UNSCORED = "none"
# A set of so many images, with no splits of its own, is scored in folds where those are cheap.
_SMALL = range(6, 120)
_USUAL_FOLDS = 5
_IF_ONLY_ALIKE = (
    "If they only look alike, set split_by (dataset.split_by, QD4V.DATA.SPLIT_BY) to name with "
    "--cfg-options"
)

T = TypeVar("T")


@dataclass(frozen=True)
class Parts(Generic[T]):
    """Heads learn on `fit`, choices are made on `held_out`, and `report` is only ever scored.

    Each of the `folds` divides `fit` and `held_out` again. With them, `report` may be empty.
    Without them it is empty if no image is unseen, and the run then has no score.
    `left_out` has the images that are not learnt from, as they are related to scored ones.
    """

    fit: list[T]
    held_out: list[T]
    report: list[T]
    report_split: str
    folds: Sequence[Parts[T]] = ()
    left_out: Sequence[T] = ()

    def __str__(self) -> str:
        reported = f"{len(self.report)} to report on ({split_title(self.report_split)})"
        if not (self.folds or self.report):
            reported = "none to report on"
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
        return {name: own for name, own in roles.items() if own or (self.report and not self.folds)}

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
    The model begins with what the `earlier` runs learnt, so their images are never scored.
    """

    root: Path
    fraction: float = HELD_OUT
    seed: int = 0
    by: str = BY_CONTENT
    groups: str | None = None
    folds: int = 0
    file_of: Callable[[T], Path | None] = field(default=attrgetter("image"))
    source_of: Callable[[T], Path | str] = field(default=attrgetter("image"))
    label_of: Callable[[T], Hashable] | None = None
    shuffle: carving.Carve[T] | None = None
    earlier: Sequence[str] = ()

    def names(self, items: Sequence[T]) -> list[str]:
        """Their paths under the data folder."""
        return names_under(self.root, map(self.source_of, items))

    def divide(self, found: Mapping[str, Sequence[T]]) -> Parts[T]:
        """The reported split is test, else val, else one that is carved from train.

        Val is held out if there is also a test split. Otherwise that part is carved too. Folds
        take in all but test. No image that is related to a reported one is in another part.
        """
        if "train" not in found:
            raise InputError(f"{self.root} has no train split. Add one, or pass another --data.")
        require_folds("--folds", self.folds)
        parts = _Division(self, found).parts()
        if parts.left_out:
            log.warning(
                f"Not training on {len(parts.left_out)} images that are near-duplicates of scored "
                f"ones, or in a group with one: {some(self.names(parts.left_out), 3)}."
            )
        return parts

    def usual_folds(self, found: Mapping[str, Sequence[T]]) -> int:
        """For a model whose folds are cheap: some, if a carved part would be too small to score."""
        if set(found) != {"train"} or len(found["train"]) not in _SMALL or self.by != BY_CONTENT:
            return 0
        with quietly():
            groups = len(set(_Division(self, found).positions(found["train"])))
            with suppress(InputError):
                return len(replace(self, folds=min(_USUAL_FOLDS, groups)).divide(found).folds)
        return 0

    def in_folds(self, items: Sequence[T]) -> list[Parts[T]]:
        """Each fold is reported on once. Part of the rest is then held out."""
        return _Division(self, {"train": items}).in_folds(items)

    def hold_out(self, train: Sequence[T]) -> tuple[list[T], list[T]]:
        """The images to fit, and those to hold out. A set of one group has to serve as both."""
        fit, held_out = _Division(self, {"train": train}).carve(train, 1)
        return fit or held_out, held_out

    def unrelated(self, items: Sequence[T], scored: Sequence[T]) -> list[T]:
        """Those of the `items` that may be learnt from, if the others are `scored`."""
        files, names = self.files([*items, *scored]), self.names(items)
        twins = Relations(files, self._groups(list(files))).twins(names, self.names(scored))
        return [x for x, name in zip(items, names, strict=True) if name not in twins]

    def groups_of(self, items: Sequence[T]) -> list[str]:
        """A name for each of these scored images, which those that are related share."""
        names = self.names(items)
        relations = Relations(self.files(items), self._groups(names), self.by == BY_CONTENT)
        keys = relations.keys(names)
        return [keys[name] for name in names]

    def record(self, parts: Parts[T]) -> SplitRecord:
        fit, held_out, report = map(self.names, (parts.fit, parts.held_out, parts.report))
        folds = [self.names(fold.report) for fold in parts.folds]
        record = SplitRecord(fit, held_out, report, folds, self.by, self.names(parts.left_out))
        return record._replace(earlier=list(self.earlier)).under(self.root)

    def candidates(self, found: Mapping[str, Sequence[T]], run: Path) -> dict[str, list[T]]:
        """The split that `to_score` chooses from: test, else val, else train.

        Where the `run` learnt from that split of its own data, it is all of them as one.
        """
        name = last_split(found)
        if name != "train" and (recorded := read_splits(run)) is not None:
            every = pooled(found, self.source_of)
            learnt = set(learnt_under(self.root, recorded, self.names(every)))
            if len(found) > 1 and not learnt.isdisjoint(self.names(found[name])):
                reported = set(recorded.report)
                if not reported or not reported <= set(self.names(found[name])):
                    return {"train": every}
        return {name: list(found[name])}

    def to_score(
        self,
        found: Mapping[str, Sequence[T]],
        fingerprint: Callable[[Sequence[T]], str],
        record: Mapping[str, Any],
        run: Path,
    ) -> Scored[T]:
        """The `candidates` that the `run` of this `record` has not learnt from.

        Of its own data with no splits, those are the part that it set aside.
        """
        ((name, items),) = self.candidates(found, run).items()
        own, recorded = record["report_fingerprint"], read_splits(run)
        split, digest = "all" if name == "train" else name, fingerprint(items)
        if not record.get("folds") and (recorded is None or recorded.report):
            if digest == own:
                return Scored(items, split, digest, True)
            if carved := self._carved_again(items, name, recorded, fingerprint, own, run):
                return carved
        if recorded is None or (self.by == AS_PUBLISHED and name != "train"):
            return Scored(items, split, digest, False)
        if not (unseen := self.unseen(items, run, pooled(found))):
            raise NothingUnseenError(
                f"{run} has learnt from every image of {self.root} that it could be scored on, or "
                "from a near-duplicate of it. Pass other labelled images as --data.",
                own_data=set(self.names(items)) == set(recorded.learnt),
            )
        if len(unseen) < len(items):
            log.info(
                f"Scoring {len(unseen)} of {len(items)} images. The run has learnt from the "
                "others, or from near-duplicates of them."
            )
            digest = fingerprint(unseen)
            if name == "train":
                split = NEW if set(recorded.report).isdisjoint(self.names(unseen)) else CARVED
        return Scored(unseen, split, digest, digest == own)

    def for_trial(
        self, found: Mapping[str, Sequence[T]], record: Mapping[str, Any], run: Path
    ) -> tuple[list[T], list[T]]:
        """Images that the `run` was fitted on, and some that it was not, to measure a copy of it.

        Those are the held-out ones, unless it was refitted with them. Then they are the reported.
        """
        every = pooled(found, self.source_of)
        recorded = read_splits(run)
        if recorded is None or not self._is_its_data(every, recorded):
            if recorded is not None:  # these are other images than the run's
                return every, self.unseen(found[last_split(found)], run, every)
            parts = self.divide(found)
            return parts.fit, parts.report if _was_refitted(record) else parts.held_out
        fit, held_out, report = (self._among(every, set(names)) for names in recorded[:3])
        if not recorded.report:
            return fit, self.unseen(every, run)
        return fit, held_out if held_out and not _was_refitted(record) else report

    def unseen(self, items: Sequence[T], run: Path, data: Sequence[T] = ()) -> list[T]:
        """Less those related to what the `run` learnt from. They are part of the `data`."""
        present, records = self.names([*items, *data]), records_of([run]).values()
        seen = seen_by(records, self.root, self.files(items), present, self._groups(present))
        return [x for x, name in zip(items, self.names(items), strict=True) if name not in seen]

    def files(self, items: Sequence[T]) -> dict[str, Path | None]:
        """By their names. An image that is in no file has None."""
        pairs = zip(self.names(items), map(self.source_of, items), strict=True)
        return {name: source if isinstance(source, Path) else None for name, source in pairs}

    def _is_its_data(self, items: Sequence[T], recorded: SplitRecord) -> bool:
        """Whether the names in the record are of these images, wherever they now lie."""
        if not (named := self._among(items, set(recorded.fit))):
            return False
        if not recorded.digests or recorded.root == str(self.root.resolve()):
            return True
        digests = set(recorded.digests)
        return any(digest_of(x) in digests for x in self.files(named).values() if x)

    def _carved_again(
        self,
        items: Sequence[T],
        name: str,
        recorded: SplitRecord | None,
        fingerprint: Callable[[Sequence[T]], str],
        own: str,
        run: Path,
    ) -> Scored[T] | None:
        """What the run reported on, if it is unchanged, and any new images on that side."""
        if recorded is None:
            before = self._set_aside(items) if name == "train" else []
        else:
            before = self._among(items, set(recorded.report))
        if not before or fingerprint(before) != own:
            return None
        added: list[T] = []
        if recorded is not None and self.by != SHUFFLED:
            known = {*recorded.learnt, *recorded.report, *recorded.left_out}
            if new := set(self.names(items)) - known:
                side = self._set_aside(items) if name == "train" else items
                added = self.unseen(self._among(side, new), run, items)
        split = CARVED if name == "train" else name
        if not added:
            return Scored(before, split, own, True)
        log.info(f"The data has grown, and its reported side by {len(added)}.")
        now = self._among(items, set(self.names([*before, *added])))
        return Scored(now, split, fingerprint(now), False)

    def _set_aside(self, train: Sequence[T]) -> list[T]:
        with quietly():
            division = _Division(self, {"train": train}, self._groups(self.names(train)))
            return division.carve(train, 2)[-1]

    def _among(self, items: Sequence[T], names: Container[str]) -> list[T]:
        return [x for x, name in zip(items, self.names(items), strict=True) if name in names]

    def _groups(self, names: Sequence[str]) -> Groups:
        """For scoring. The data may be other than the run's, and then its groups need not fit."""
        with suppress(InputError):
            return find_groups(self.groups, self.root, list(dict.fromkeys(names)))
        return Groups()


class _Division(Generic[T]):
    """The work of dividing the splits that were `found`."""

    def __init__(
        self, splitter: Splitter[T], found: Mapping[str, Sequence[T]], groups: Groups | None = None
    ) -> None:
        self.splitter, self.found, self.names = splitter, found, splitter.names
        self.files = splitter.files([item for split in found.values() for item in split])
        self.groups = self._given_groups() if groups is None else groups
        self.relations = Relations(self.files, self.groups, splitter.by == BY_CONTENT)
        self.keys: dict[str, str] = {}

    def parts(self) -> Parts[T]:
        found, folds = self.found, self.splitter.folds
        others = [name for name in SPLITS[1:] if name in found]
        scorable = pooled(found) if folds else found[last_split(found)]
        if (learnt := self._learnt_before(scorable)) and folds:
            log.warning("No folds are made, since they would score images that it learnt from.")
            folds = 0
        unreported = bool(folds) and "test" not in found
        if folds:
            self._group([x for name in SPLITS[:2] for x in found.get(name, ())])
        wanted = 2 - len(others) - unreported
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
        split = OUT_OF_FOLD if unreported else others[-1] if others else CARVED
        in_folds = self.in_folds(kept + kept_out) if folds else ()
        return Parts(kept, kept_out, report, split, in_folds, left_out)

    def in_folds(self, items: Sequence[T]) -> list[Parts[T]]:
        count = self.splitter.folds
        items = sorted(items, key=lambda item: str(self.splitter.source_of(item)))
        positions, least = self.positions(items), max(count, 6 - count)
        if len(set(positions)) < least:
            raise self._too_few(items, least, f"for {count} folds")
        numbers = carving.folds_of(positions, count, self._labels(items))
        pairs, folds = list(zip(items, numbers, strict=True)), []
        for number in range(count):
            report = [x for x, own in pairs if own == number]
            rest = [x for x, own in pairs if own != number]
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
        positions, labels = self.positions(train), self._labels(train)
        if splitter.by == BY_CONTENT and positions:
            positions = carving.majority_in_the_middle(positions)
        sides = carving.sides_of(positions, splitter.fraction, parts, labels)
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
        setting, names = self.splitter.groups, list(self.files)
        groups = find_groups(setting, self.splitter.root, names)
        if setting and self.splitter.by == SHUFFLED:
            raise InputError("Shuffled splits keep no groups together. Leave out one of the two.")
        alone = [name for name in names if name not in groups.of]
        if alone and groups.of and not groups.videos:
            log.warning(f"{len(alone)} images are in no group, such as {alone[0]}.")
        splits = defaultdict(set)
        for split, items in self.found.items() if groups.of else ():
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
        self.found, self.keys = {"train": pooled(self.found, self.splitter.source_of)}, {}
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


def pooled(found: Mapping[str, Sequence[T]], key: Callable[[T], Hashable] | None = None) -> list[T]:
    """All the splits as one. An image whose `key` an earlier split has is not taken again."""
    items: list[T] = []
    for name in (name for name in SPLITS if name in found):
        known = set(map(key, items)) if key else set()
        items += [x for x in found[name] if key is None or key(x) not in known]
    return items


def _was_refitted(record: Mapping[str, Any]) -> bool:
    return bool(record["fit"].get("refit") or record["fit"].get("distilled"))


def require_splits(key: str, splits: object) -> None:
    listed = splits if isinstance(splits, list | tuple) else []
    known = "train" in listed and all(name in SPLITS for name in listed)
    require(known, key, splits, "train, with val or test or both")


def require_folds(key: str, folds: object) -> None:
    valid = type(folds) is int and (folds == 0 or folds >= 2)
    require(valid, key, folds, "2 or more, or 0 for no cross-validation")


def last_split(splits: Container[str]) -> str:
    return next(name for name in SPLITS[::-1] if name in splits)
