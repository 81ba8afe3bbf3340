"""Gives a data set's splits their roles, so that nothing is chosen on the reported images."""

import random
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, Generic, TypeVar

from qd4v_pretrain.core.errors import InputError, require
from qd4v_pretrain.core.reports import CARVED as CARVED
from qd4v_pretrain.core.reports import split_title
from qd4v_pretrain.data.finding.words import SPLITS
from qd4v_pretrain.data.splits import without_copies

HELD_OUT = 0.15
HELD_OUT_LIMITS: dict[str, Any] = {"gt": 0, "le": 0.4}

T = TypeVar("T")
# From the training split and a number of parts, to the rest of it and then those parts.
Carve = Callable[[Sequence[T], int], list[list[T]]]


@dataclass(frozen=True)
class Parts(Generic[T]):
    """Heads learn on `fit`, choices are made on `held_out`, and `report` is only ever scored."""

    fit: list[T]
    held_out: list[T]
    report: list[T]
    report_split: str

    def __str__(self) -> str:
        return (
            f"Images: {len(self.fit)} to fit, {len(self.held_out)} held out, "
            f"{len(self.report)} to report on ({split_title(self.report_split)})."
        )

    def by_role(self) -> dict[str, list[T]]:
        return {"training": self.fit, "held-out": self.held_out, "reported": self.report}


def require_splits(key: str, splits: object) -> None:
    listed = splits if isinstance(splits, list | tuple) else []
    known = "train" in listed and all(name in SPLITS for name in listed)
    require(known, key, splits, "train, with val or test or both")


def at_random(fraction: float, seed: int) -> Carve[Any]:
    def carve(train: Sequence[T], parts: int) -> list[list[T]]:
        order, size = list(range(len(train))), max(1, int(fraction * len(train)))
        random.Random(seed).shuffle(order)
        pieces = [order[parts * size :], *(order[i * size : (i + 1) * size] for i in range(parts))]
        return [[train[index] for index in sorted(piece)] for piece in pieces]

    return carve


def divide(
    found: Mapping[str, Sequence[T]],
    carve: Carve[T],
    root: object,
    file_of: Callable[[T], Path | None] = attrgetter("image"),
) -> Parts[T]:
    """The reported split is test, else val, else one that is carved from train.

    Val is held out if there is also a test split. Otherwise that part is carved too. Copies of
    reported images are in neither of the other parts.
    """
    if "train" not in found:
        raise InputError(f"{root} has no train split. Add one, or pass another --data.")
    train, others = found["train"], [name for name in SPLITS[1:] if name in found]
    wanted = 2 - len(others)
    fit, held_out, report = [*carve(train, wanted), *(list(found[name]) for name in others)]
    if not (fit and report):
        raise InputError(
            f"{root} has {len(train)} training images, too few to hold some out. Label "
            + (f"at least {wanted + 1}." if len(train) <= wanted else "more of each class.")
        )
    reported = list(filter(None, map(file_of, report)))
    fit, held_out = (without_copies(x, reported, file_of) for x in (fit, held_out))
    return Parts(fit, held_out, report, others[-1] if others else CARVED)


def last_split(splits: Container[str]) -> str:
    return next(name for name in SPLITS[::-1] if name in splits)


@dataclass(frozen=True)
class Scored(Generic[T]):
    """What a stored run is scored on. `own` says that the run reported on the same."""

    items: list[T]
    split: str
    fingerprint: str
    own: bool


def split_to_score(
    found: Mapping[str, Sequence[T]],
    carve: Carve[T],
    fingerprint: Callable[[Sequence[T]], str],
    record: Mapping[str, Any],
) -> Scored[T]:
    """Test, else val, else the split that the run of this `record` carved from train, else all."""
    name, own = last_split(found), record["report_fingerprint"]
    items = list(found[name])
    if name == "train" and (carved := carve(items, 2)[-1]) and fingerprint(carved) == own:
        return Scored(carved, CARVED, own, True)
    digest = fingerprint(items)
    return Scored(items, "all" if name == "train" else name, digest, digest == own)
