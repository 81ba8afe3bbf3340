"""The parts into which a run divides its images."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from qd4v_core.data.finding.words import SPLITS
from qd4v_core.reporting.reports import split_title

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
        count = len(self.out_of_fold)
        rest = f", {reported}" if self.report else ""
        return f"Images: {count} to score in {len(self.folds)} folds and then to fit{rest}."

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


def pooled(found: Mapping[str, Sequence[T]], key: Callable[[T], Hashable] | None = None) -> list[T]:
    """All the splits as one. An image whose `key` an earlier split has is not taken again."""
    items: list[T] = []
    for name in (name for name in SPLITS if name in found):
        known = set(map(key, items)) if key else set()
        items += [x for x in found[name] if key is None or key(x) not in known]
    return items


def last_split(splits: Container[str]) -> str:
    return next(name for name in reversed(SPLITS) if name in splits)
