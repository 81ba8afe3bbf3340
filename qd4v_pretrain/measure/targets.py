"""What each member's centred phenotype is asked to be. N members, K transforms."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qd4v_core.errors import InputError, did_you_mean
from qd4v_pretrain.augment.transforms import KINDS, Transform, read_transforms

_DIRECTIONS = {"sensitive": -1.0, "invariant": 1.0, "free": 0.0}


@dataclass(frozen=True)
class Targets:
    """Both are (N, K). A direction is -1 for sensitive, +1 for invariant, or 0. A value is a target
    given as a number, or NaN. With neither, the member is free on that transform.
    """

    directions: Tensor
    values: Tensor

    def distance(
        self, members: Tensor, baseline: Tensor, chosen: Sequence[int], spread: float
    ) -> Tensor:
        """Phenotypes (N, k) and (k,) on the `chosen` transforms, to (N,) mean distances.

        Sensitive is `spread` below the baseline, and invariant half way up to 1. The baseline's
        phenotype is from the same views, which cancels their sampling noise.
        """
        directions, values = (
            x[:, list(chosen)].to(members) for x in (self.directions, self.values)
        )
        relative = torch.where(directions > 0, (baseline + 1) / 2, baseline - spread)
        targets = torch.where(values.isnan(), relative, values)
        return ((members - targets).abs() * ((directions != 0) | ~values.isnan())).mean(dim=1)

    def describe(self, transforms: Sequence[Transform]) -> list[dict[str, str | float]]:
        words = {direction: word for word, direction in _DIRECTIONS.items()}
        return [
            {
                transform.name: words[direction] if direction else round(value, 4)
                for transform, direction, value in zip(transforms, *row, strict=True)
                if direction or not math.isnan(value)
            }
            for row in zip(self.directions.tolist(), self.values.tolist(), strict=True)
        ]


def with_wished_transforms(texts: Sequence[str], wishes: Sequence[Any]) -> list[str]:
    """Adds each of QD4V's own transforms that a wish names, or the first of a kind that it does."""
    found = list(texts)
    for key in (key for wish in wishes if isinstance(wish, Mapping) for key in wish):
        if not any(key in (own.name, own.kind) for own in read_transforms(found)):
            found += [name for name, kind in KINDS.items() if key in (name, kind)][:1]
    return found


def read_targets(
    wishes: Sequence[Any],
    transforms: Sequence[Transform],
    members: int,
    roles: Sequence[Sequence[str]] = (),
) -> Targets:
    """`wishes` are for the first members. The next take the `roles` that are still open, each of
    which names what a member is sensitive to. Any others are spread over the axes that are left.
    """
    if len(wishes) > members:
        raise InputError(
            f"The setting targets lists {len(wishes)} members, and members is {members}. "
            f"Set members to {len(wishes)} or more."
        )
    rows = [_read_wish(wish, transforms) for wish in wishes]
    for words in roles:
        for word in words:
            _require_known("roles", word, transforms)
        sensitive = torch.tensor([t.name in words or t.kind in words for t in transforms])
        directions = 1 - 2.0 * sensitive
        if words:
            taken = any((other[sensitive] < 0).all() for other, _ in rows) or not sensitive.any()
        else:
            taken = any(torch.equal(other, directions) for other, _ in rows)
        if len(rows) < members and not taken:
            rows.append((directions, torch.full_like(directions, torch.nan)))
    while len(rows) < members:
        farthest = _farthest([directions for directions, _ in rows], len(transforms))
        rows.append((farthest, torch.full_like(farthest, torch.nan)))
    return Targets(*(torch.stack(column) for column in zip(*rows, strict=True)))


def _farthest(taken: Sequence[Tensor], count: int) -> Tensor:
    """The pattern of signs that has the lowest kernel density under those that are taken."""
    if count <= 12:
        bits = torch.arange(2**count)[:, None] >> torch.arange(count) & 1
    else:
        bits = torch.randint(2, (2**12, count), generator=torch.Generator().manual_seed(0))
    patterns = 2.0 * bits - 1
    crowding = torch.zeros(len(patterns), dtype=torch.float64)
    for row in taken:
        crowding += torch.exp(-(patterns - row).abs().sum(dim=1).double())
    # Rounded, so that ties go to the first pattern on every machine.
    return patterns[crowding.round(decimals=9).argmin()]


def _require_known(setting: str, word: object, transforms: Sequence[Transform]) -> None:
    kinds = {**KINDS, **{transform.name: transform.kind for transform in transforms}}
    if word not in (known := list(dict.fromkeys([*kinds, *kinds.values()]))):
        raise InputError(
            f"The setting {setting} names '{word}', which is not a transform or a kind of one "
            f"({', '.join(known)}).{did_you_mean(str(word), known)} "
            "Correct it, or add it to the setting transforms."
        )


def _read_wish(wish: Any, transforms: Sequence[Transform]) -> tuple[Tensor, Tensor]:
    if not isinstance(wish, Mapping):
        raise InputError(
            f"The setting targets has {wish!r}. Give each member as {{flip: sensitive, ...}}."
        )
    names, kinds = [t.name for t in transforms], [t.kind for t in transforms]
    directions, values = torch.zeros(len(names)), torch.full((len(names),), torch.nan)
    # Kinds first, so that a transform's own entry overrides its kind's.
    for key, value in sorted(wish.items(), key=lambda item: item[0] in names):
        _require_known("targets", key, transforms)
        columns = [k for k in range(len(names)) if key in (names[k], kinds[k])]
        if isinstance(value, str) and value in _DIRECTIONS:
            directions[columns], values[columns] = _DIRECTIONS[value], torch.nan
        elif type(value) in (int, float) and -1 <= value <= 1:
            directions[columns], values[columns] = 0, value
        else:
            raise InputError(
                f"The setting targets gives {key} as {value!r}, but it must be "
                f"{', '.join(_DIRECTIONS)} or a centred invariance from -1 to 1."
                + did_you_mean(str(value), _DIRECTIONS)
            )
    return directions, values
