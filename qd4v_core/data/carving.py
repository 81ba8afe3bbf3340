"""Sets parts of a training split aside, and deals images into folds.

An image's side follows from its own name and the seed, so it keeps it as the data set grows.
"""

import hashlib
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any, TypeVar

from qd4v_core.data.finding.files import same_spelling
from qd4v_core.data.finding.words import Meaning, meaning

T = TypeVar("T")
# From the training split and a number of parts, to the rest of it and then those parts.
Carve = Callable[[Sequence[T], int], list[list[T]]]


def at_random(fraction: float, seed: int) -> Carve[Any]:
    """For ``split_by='shuffle'``. The sizes are exact, but one more image changes every part."""

    def carve(train: Sequence[T], parts: int) -> list[list[T]]:
        size = max(1, int(fraction * len(train)))
        order = list(range(len(train)))
        random.Random(seed).shuffle(order)
        pieces = [order[parts * size :], *(order[i * size : (i + 1) * size] for i in range(parts))]
        return [[train[index] for index in sorted(piece)] for piece in pieces]

    return carve


def key_of(name: str) -> str:
    """A path less its extension and folders such as ``images/``, which differ between formats."""
    path = PurePosixPath(same_spelling(name))
    folders = [x for x in path.parts[:-1] if _is_telling(x)]
    return "/".join([*folders, path.stem])


@lru_cache(maxsize=4096)
def _is_telling(folder: str) -> bool:
    return folder != ".." and meaning(folder) == Meaning()


def position_of(key: str, seed: int) -> float:
    """Uniform in [0, 1). Runs' splits rest on it, so it must never change."""
    digest = hashlib.sha256(f"{seed} {key}".encode(errors="backslashreplace")).digest()
    return int.from_bytes(digest[:6], "big") / 2**48


def sides_of(
    positions: Sequence[float], fraction: float, parts: int, labels: Sequence[Hashable] = ()
) -> list[int]:
    """0 to fit, 1 held out and 2 reported. Images with one position are a group.

    The top `fraction` of the range is held out, and the bottom one reported. Only where chance
    would leave a part far too small or too large, as it may among a few images, does its edge move.
    Each of the `labels` keeps an image to fit on.
    """
    units = sorted(set(positions))
    side = dict.fromkeys(units, 0)
    fewest = max(1, int(fraction * len(units) / 3))
    for number in range(1, parts + 1):
        if number == 2:
            free = [x for x in units if not side[x]]
            count = sum(x < fraction for x in free)
        else:
            free = [x for x in reversed(units) if not side[x]]
            count = sum(x >= 1 - fraction for x in free)
        most = min(int(2 * (fraction * len(units))), (len(units) - 1) // parts)
        side.update(dict.fromkeys(free[: max(fewest, min(count, most))], number))
    fitted = {label for label, x in zip(labels, positions, strict=False) if not side[x]}
    lacking = [pair for pair in zip(positions, labels, strict=False) if pair[1] not in fitted]
    for position, label in sorted(lacking, key=lambda pair: abs(pair[0] - 0.5)):
        if label not in fitted:
            side[position] = 0
            fitted.add(label)
    return [side[position] for position in positions]


def majority_in_the_middle(positions: Sequence[float]) -> list[float]:
    """So that a group with most of the images is fitted on, wherever its name would put it."""
    largest, size = Counter(positions).most_common(1)[0]
    if 2 * size <= len(positions):
        return list(positions)
    others = sorted(set(positions) - {largest})
    if len(others) < 2:
        return list(positions)
    middle = min(max(0.5, (others[0] + others[1]) / 2), (others[-2] + others[-1]) / 2)
    return [middle if position == largest else position for position in positions]


def unseen_side(positions: Sequence[float], seen: Sequence[bool], fraction: float) -> set[float]:
    """The positions to report on, where an earlier run has `seen` some of the images.

    Groups of which it saw nothing come first. If those are few, as the ones that it set aside are,
    all are taken.
    """
    pairs = list(zip(positions, seen, strict=True))
    touched = {position for position, own in pairs if own}
    usable = {position for position, own in pairs if not own}
    units = sorted(usable - touched)
    expected = max(1, round(fraction * len(set(positions))))
    if not units:
        return set(sorted(usable)[:expected])
    return set(units if len(units) <= max(4, 2 * expected) else units[:expected])


def folds_of(positions: Sequence[float], count: int, labels: Sequence[Hashable] = ()) -> list[int]:
    """As even in size, and in each of the `labels`, as groups of one position allow."""
    members = defaultdict(list)
    for index, position in enumerate(positions):
        members[position].append(labels[index] if labels else None)
    sizes: Counter[int] = Counter()
    by_label: Counter[tuple[int, Hashable]] = Counter()
    fold = {}
    for unit in sorted(members, key=lambda x: (-len(members[x]), str(members[x][0]), x)):
        label = members[unit][0]
        # An empty fold first, then the one with the fewest of this label, then the smallest.
        fold[unit] = min(range(count), key=lambda i: (sizes[i] > 0, by_label[i, label], sizes[i]))
        sizes[fold[unit]] += len(members[unit])
        by_label.update((fold[unit], own) for own in members[unit])
    return [fold[position] for position in positions]
