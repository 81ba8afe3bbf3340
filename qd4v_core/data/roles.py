"""Gives a data set's splits their roles, so that nothing is chosen on the reported images."""

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, Generic, TypeVar

from qd4v_core.data import carving
from qd4v_core.data.division import Division
from qd4v_core.data.finding.words import SPLITS
from qd4v_core.data.fingerprints import digest_of
from qd4v_core.data.groups import Groups, find_groups
from qd4v_core.data.learnt import NothingUnseenError, learnt_under, names_under, seen_by
from qd4v_core.data.parts import Parts, last_split, pooled
from qd4v_core.data.relations import Relations
from qd4v_core.data.split_records import (
    AS_PUBLISHED,
    BY_CONTENT,
    SHUFFLED,
    SplitRecord,
    read_splits,
    records_of,
)
from qd4v_core.errors import InputError, require, some
from qd4v_core.progress import log, quietly
from qd4v_core.reporting.reports import CARVED

HELD_OUT = 0.15
HELD_OUT_LIMITS: dict[str, Any] = {"gt": 0, "le": 0.4}
NEW = "new images"  # what metrics.json calls those that were added to a run's data
# A set of so many images, with no splits of its own, is scored in folds where those are cheap.
_SMALL = range(6, 120)
_USUAL_FOLDS = 5

T = TypeVar("T")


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
        parts = Division(self, found).parts()
        if parts.left_out:
            log.warning(
                f"Not training on {len(parts.left_out)} of the images, as near-duplicates of "
                f"scored ones or in a group with one: {some(self.names(parts.left_out), 3)}."
            )
        return parts

    def usual_folds(self, found: Mapping[str, Sequence[T]]) -> int:
        """For a model whose folds are cheap: some, if a carved part would be too small to score."""
        is_small = set(found) == {"train"} and len(found["train"]) in _SMALL
        return self.possible_folds(found) if is_small else 0

    def possible_folds(self, found: Mapping[str, Sequence[T]]) -> int:
        """The usual number, or as many as the training images' groups allow."""
        if self.by != BY_CONTENT:
            return 0
        with quietly():
            groups = len(set(Division(self, found).positions(found["train"])))
            with suppress(InputError):
                return len(replace(self, folds=min(_USUAL_FOLDS, groups)).divide(found).folds)
        return 0

    def in_folds(self, items: Sequence[T]) -> list[Parts[T]]:
        """Each fold is reported on once. Part of the rest is then held out."""
        return Division(self, {"train": items}).in_folds(items)

    def hold_out(self, train: Sequence[T]) -> tuple[list[T], list[T]]:
        """The images to fit, and those to hold out. A set of one group has to serve as both."""
        fit, held_out = Division(self, {"train": train}).carve(train, 1)
        return fit or held_out, held_out

    def unrelated(self, items: Sequence[T], scored: Sequence[T]) -> list[T]:
        """Those of the `items` that may be learnt from, if the others are `scored`."""
        files = self.files([*items, *scored])
        names = self.names(items)
        twins = Relations(files, self._groups(list(files))).twins(names, self.names(scored))
        return [x for x, name in zip(items, names, strict=True) if name not in twins]

    def groups_of(self, items: Sequence[T]) -> list[str]:
        """A name for each of these scored images, which those that are related share."""
        names = self.names(items)
        relations = Relations(self.files(items), self._groups(names), self.by == BY_CONTENT)
        keys = relations.keys(names)
        return [keys[name] for name in names]

    def record(self, parts: Parts[T], unlabelled: Sequence[Path] = ()) -> SplitRecord:
        fit, held_out, report = map(self.names, (parts.fit, parts.held_out, parts.report))
        folds = [self.names(fold.report) for fold in parts.folds]
        record = SplitRecord(fit, held_out, report, folds, self.by, self.names(parts.left_out))
        return record._replace(earlier=list(self.earlier)).under(self.root, unlabelled)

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
        own = record["report_fingerprint"]
        recorded = read_splits(run)
        split = "all" if name == "train" else name
        digest = fingerprint(items)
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
        fit = self._among(every, set(recorded.fit))
        if not recorded.report:
            return fit, self.unseen(every, run)
        held_out = self._among(every, set(recorded.held_out))
        if held_out and not _was_refitted(record):
            return fit, held_out
        return fit, self._among(every, set(recorded.report))

    def unseen(self, items: Sequence[T], run: Path, data: Sequence[T] = ()) -> list[T]:
        """Less those related to what the `run` learnt from. They are part of the `data`."""
        present = self.names([*items, *data])
        records = records_of([run]).values()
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
            division = Division(self, {"train": train}, self._groups(self.names(train)))
            return division.carve(train, 2)[-1]

    def _among(self, items: Sequence[T], names: Container[str]) -> list[T]:
        return [x for x, name in zip(items, self.names(items), strict=True) if name in names]

    def _groups(self, names: Sequence[str]) -> Groups:
        """For scoring. The data may be other than the run's, and then its groups need not fit."""
        with suppress(InputError):
            return find_groups(self.groups, self.root, list(dict.fromkeys(names)))
        return Groups()


def _was_refitted(record: Mapping[str, Any]) -> bool:
    return bool(record["fit"].get("refit") or record["fit"].get("distilled"))


def require_splits(key: str, splits: object) -> None:
    listed = splits if isinstance(splits, list | tuple) else []
    known = "train" in listed and all(name in SPLITS for name in listed)
    require(known, key, splits, "train, with val or test or both")


def require_folds(key: str, folds: object) -> None:
    valid = type(folds) is int and (folds == 0 or folds >= 2)
    require(valid, key, folds, "2 or more, or 0 for no cross-validation")
