"""What the formats share that give each picture a file of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from qd4v_dense.boxes.records import Labelled
from qd4v_pretrain.reading.pairing import Paired
from qd4v_pretrain.reading.survey import check_each


def read_each(
    splits: Mapping[str, Sequence[Paired]], read: Callable[[Path, Path], Labelled]
) -> dict[str, list[Labelled]]:
    """`read` takes the file and its picture. A picture with no file has no boxes."""

    def one(item: tuple[str, Paired]) -> Labelled:
        picture, file = item[1]
        return Labelled(picture, picture, None, []) if file is None else read(file, picture)

    found: dict[str, list[Labelled]] = {}
    items = [(split, pair) for split, pairs in splits.items() for pair in pairs]
    for (split, _), labelled in check_each(items, one, "Reading labels"):
        found.setdefault(split, []).append(labelled)
    return found
