"""Gives a data set's splits their roles, so that nothing is chosen on the reported pictures."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from qd4v_pretrain.core.errors import InputError, require
from qd4v_pretrain.data.finding.words import SPLITS
from qd4v_pretrain.data.splits import without_copies

HELD_OUT = 0.15


class _HasPicture(Protocol):
    @property
    def picture(self) -> Path: ...


T = TypeVar("T", bound=_HasPicture)


@dataclass(frozen=True)
class Parts(Generic[T]):
    """Heads learn on `fit`, choices are made on `held_out`, and `report` is only ever scored."""

    fit: list[T]
    held_out: list[T]
    report: list[T]
    report_split: str

    def by_role(self) -> dict[str, list[T]]:
        return {"training": self.fit, "held-out": self.held_out, "reported": self.report}


def require_splits(key: str, splits: object) -> None:
    listed = splits if isinstance(splits, list | tuple) else []
    known = "train" in listed and all(name in SPLITS for name in listed)
    require(known, key, splits, "train, with val or test or both")


def require_share(key: str, held_out: object) -> None:
    fraction = isinstance(held_out, float) and 0 < held_out <= 0.4
    require(fraction, key, held_out, "above 0 and at most 0.4")


def divide(found: Mapping[str, Sequence[T]], share: float, seed: int, root: object) -> Parts[T]:
    """The reported split is test, else val, else a seeded part of train.

    Val is held out if there is also a test split. Otherwise a seeded part of train is. Copies of
    reported pictures are in neither of the other parts.
    """
    if "train" not in found:
        raise InputError(f"{root} has no train split. Add one, or pass another --data.")
    train, others = found["train"], [name for name in SPLITS[1:] if name in found]
    wanted = 2 - len(others)
    if len(train) <= wanted:
        raise InputError(
            f"{root} has {len(train)} training pictures, too few to hold some out. "
            f"Label at least {wanted + 1}."
        )
    order = list(range(len(train)))
    random.Random(seed).shuffle(order)
    size = max(1, int(share * len(train)))
    pieces = [order[wanted * size :], *(order[i * size : (i + 1) * size] for i in range(wanted))]
    fit, *carved = ([train[index] for index in sorted(piece)] for piece in pieces)
    held_out, report = carved + [list(found[name]) for name in others]
    reported = [item.picture for item in report]
    fit, held_out = (
        without_copies(x, reported, lambda item: item.picture) for x in (fit, held_out)
    )
    return Parts(fit, held_out, report, others[-1] if others else "part of train")
