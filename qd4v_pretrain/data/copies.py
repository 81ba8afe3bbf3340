"""Keeps copies of reported images out of training, by their files' bytes."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

from qd4v_pretrain.core.progress import log

T = TypeVar("T")


def without_copies(
    items: Sequence[T], reported: Iterable[Path], path_of: Callable[[T], Path | None]
) -> list[T]:
    """`items` less those whose file is one of the `reported`, or a copy of one, byte for byte.

    If most of them are, the splits are copies of each other, and that is only warned of.
    """
    by_size: dict[int, list[Path]] = {}
    for path in reported:
        by_size.setdefault(_size(path), []).append(path)
    by_size.pop(0, None)
    digests = cache(lambda size: {_digest(path) for path in by_size[size]})

    def is_copy(path: Path | None) -> bool:
        return path is not None and (n := _size(path)) in by_size and _digest(path) in digests(n)

    copies = [is_copy(path_of(item)) for item in items]
    if not any(copies):
        return list(items)
    what = f"copies of reported ones, such as {path_of(items[copies.index(True)])}"
    if 2 * sum(copies) > len(items):
        log.warning(f"Most of the training images are {what}, so the score means little.")
        return list(items)
    log.warning(f"Not training on {sum(copies)} images that are {what}.")
    return [item for item, copy in zip(items, copies, strict=True) if not copy]


def _size(path: Path) -> int:
    with suppress(OSError):  # which is reported when the images are checked
        return path.stat().st_size
    return 0


def _digest(path: Path) -> object:
    with suppress(OSError):
        return hashlib.sha256(path.read_bytes()).digest()
    return path
