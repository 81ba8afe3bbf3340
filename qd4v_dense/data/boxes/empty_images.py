"""Tells images that show no object from those that nobody has labelled yet.

Most tools export every image of a task, and write the two kinds alike. Where the empty images lie
is then the only evidence.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from qd4v_core.data.finding.results import is_prelabel
from qd4v_core.errors import report_problems
from qd4v_core.progress import log
from qd4v_dense.data.boxes.outlines import is_outlined
from qd4v_dense.data.boxes.read_as import for_either
from qd4v_dense.data.boxes.records import Labelled

_FEWEST = 3  # fewer empty images are no pattern
_MANY = 0.3
_MANY_WITHOUT_OUTLINES = 0.1  # outlines are slow to draw, so they often cover only part of a set
_BY_CHANCE = 1e-3
_NEGATIVE_WORDS = frozenset(
    ("negative", "negatives", "neg", "background", "backgrounds", "bg", "empty", "null")
) | {"good", "normal", "healthy"}
_AS_NEGATIVES = f"If they show no object, pass {for_either('empty_images', 'background')}."
_ORDERS: tuple[Callable[[Labelled], Any], ...] = (
    lambda item: item.position,
    lambda item: item.image.name,
    lambda item: re.sub(r"\d+", lambda number: number[0].zfill(20), item.image.name),
)


def without_unlabelled(
    splits: Mapping[str, Sequence[Labelled]], setting: str, needed_file: str = ""
) -> dict[str, list[Labelled]]:
    """`needed_file` names the file that each image should have, in formats where it should."""
    items = [item for own in splits.values() for item in own]
    empty = {item.image for item in items if _is_empty(item)}
    if setting == "background":
        left_out = set()
    elif setting == "unlabelled":
        left_out = empty
    else:
        left_out = _unfinished(items, _doubtful(items, empty))
    fact = f"Left out {len(left_out)} of {len(items)} images, which have no shape"
    if left_out and setting == "unlabelled":
        log.info(f"{fact}, such as {min(left_out)}.")
    elif left_out:
        log.warning(
            f"{fact} and seem not to be labelled yet, such as {min(left_out)}. {_AS_NEGATIVES}"
        )
    if setting == "auto" and needed_file:
        lost = [x.image for x in items if not x.has_file and x.image not in left_out]
        report_problems(
            f"Each image needs one {needed_file} of its name. {_AS_NEGATIVES} If they are not "
            "labelled yet, set that to `unlabelled`. Add, rename or remove:",
            [f"{image}: no {needed_file}" for image in lost],
        )
        left_out = left_out | set(lost)
    kept = {name: [x for x in own if x.image not in left_out] for name, own in splits.items()}
    return {name: own for name, own in kept.items() if own}


def _is_drawn_on(item: Labelled) -> bool:
    return bool(item.boxes or item.poses or item.strokes or item.unused)


def _is_empty(item: Labelled) -> bool:
    """A tag shows that somebody looked. Among scribbles, an empty image has no label anyway."""
    return not (_is_drawn_on(item) or item.tags or item.sparse)


def _doubtful(items: Sequence[Labelled], empty: set[Path]) -> set[Path]:
    """The empty images that neither their file nor their name declares to be negatives."""
    if not empty or not any(map(_is_drawn_on, items)):
        return set()
    said_of_others = {word for x in items if x.image not in empty for word in _words(x.image)}
    telling = _NEGATIVE_WORDS - said_of_others
    unsaid = [x for x in items if x.image in empty and telling.isdisjoint(_words(x.image))]
    # A model looked at every image that it has written labels for.
    predicted = set(filter(is_prelabel, {item.source for item in unsaid if item.has_file}))
    return {item.image for item in unsaid if not (item.finished or item.source in predicted)}


def _words(image: Path) -> list[str]:
    return re.findall("[a-z]+", f"{image.parent.name} {image.stem}".lower())


def _unfinished(items: Sequence[Labelled], doubtful: set[Path]) -> set[Path]:
    if not doubtful:
        return set()
    batches = defaultdict(list)
    for item in items:
        batches[item.image.parent, item.batch].append(item)
    found: set[Path] = set()
    for batch in batches.values():
        found |= _unfinished_in(batch, doubtful, _FEWEST, _BY_CHANCE)
    if found:  # so less evidence will do in the other batches, such as a small val split
        for batch in batches.values():
            found |= _unfinished_in(batch, doubtful, 1, 1)
    if _are_many(len(doubtful - found), len(items) - len(found), _FEWEST):
        return doubtful
    without_file = {item.image for item in items if not item.has_file} & doubtful
    if len(without_file) > max(1, _MANY_WITHOUT_OUTLINES * len(items)):
        boxes = [box for item in items for box in item.boxes]
        if 2 * sum(map(is_outlined, boxes)) > len(boxes):
            found |= without_file
    return found


def _unfinished_in(
    batch: Sequence[Labelled], doubtful: set[Path], fewest: int, by_chance: float
) -> set[Path]:
    """Those after the last labelled image, if chance would seldom put so many there, and the other
    empty images if they are many.
    """
    empty = {item.image for item in batch} & doubtful
    if not empty:
        return set()
    tail = _tail(batch, empty)
    chance = math.prod((len(empty) - i) / (len(batch) - i) for i in range(len(tail)))
    if len(tail) < fewest or chance > by_chance:
        tail = set()
    return empty if _are_many(len(empty - tail), len(batch) - len(tail), fewest) else tail


def _are_many(count: int, total: int, fewest: int) -> bool:
    return count >= fewest and count > _MANY * total


def _tail(batch: Sequence[Labelled], empty: set[Path]) -> set[Path]:
    """The longest, in the orders that a tool may have shown the images in."""
    others = [item for item in batch if item.image not in empty]
    if not others:
        return empty
    tails = []
    for place in _ORDERS:
        last = max(map(place, others))
        tails.append({x.image for x in batch if x.image in empty and place(x) > last})
    return max(tails, key=len)
