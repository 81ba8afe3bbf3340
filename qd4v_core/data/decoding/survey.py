"""Decodes every image before work starts, and finds those that two splits share."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from PIL import Image

from qd4v_core.data.decoding.bands import Bands
from qd4v_core.data.decoding.images import is_deep, open_image, read_image
from qd4v_core.errors import InputError, report_problems
from qd4v_core.progress import log, progress

if TYPE_CHECKING:
    from qd4v_core.data.decoding.images import Stored

T = TypeVar("T")
R = TypeVar("R")

_SIDE = 12
_LARGE = 30e6  # pixels
_DARK, _BRIGHT = 16, 250
_DARK_IF_DEEP = 65  # 14 bits in a file of 16 reach 64
_one_at_a_time = threading.Lock()


class Seen(NamedTuple):
    """`digest` is of the decoded pixels, and `thumbnail` is RGB bytes. A `deep` file has more
    than 8 bits a sample.
    """

    path: Path
    size: tuple[int, int]
    digest: bytes
    thumbnail: bytes
    deep: bool = False


def within_memory(image: Path) -> AbstractContextManager[object]:
    """For threads that decode it, or its mask: large images take turns."""
    with open_image(image) as header:
        return _turn_for(header)


def _turn_for(header: Stored) -> AbstractContextManager[object]:
    weight = 1 if isinstance(header, Image.Image) else max(1, header.bands * header.bits / 32)
    return _one_at_a_time if header.width * header.height * weight > _LARGE else nullcontext()


def look_at(path: Path, bands: Bands | None = None) -> Seen:
    with open_image(path) as header:
        deep = is_deep(header)
    with _turn_for(header):
        image = read_image(path, bands)
        digest = hashlib.sha256(str(image.size).encode())
        digest.update(image.tobytes())
        thumbnail = image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, reducing_gap=8)
        return Seen(path, image.size, digest.digest()[:16], thumbnail.tobytes(), deep)


def check_each(items: Sequence[T], check: Callable[[T], R], label: str) -> Iterator[tuple[T, R]]:
    """Yields the items that pass, in order. At the end it reports all the InputErrors together."""

    def attempt(item: T) -> R | InputError:
        try:
            return check(item)
        except InputError as error:
            return error

    def outcomes(pool: ThreadPoolExecutor) -> Iterator[R | InputError]:
        for start in range(0, len(items), 64):  # map() would queue a whole data set at once
            yield from pool.map(attempt, items[start : start + 64])

    problems = []
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for item, outcome in zip(progress(items, label), outcomes(pool), strict=True):
            if isinstance(outcome, InputError):
                problems.append(str(outcome))
            else:
                yield item, outcome
    report_problems(f"{len(problems)} of {len(items)} cannot be used:", problems)


def check_images(paths: Sequence[Path], bands: Bands | None = None) -> None:
    checked = check_each(paths, lambda path: look_at(path, bands), "Checking images")
    _warn_of_dark([path for path, seen in checked if _is_dark(seen)], len(paths))


def warn_about(splits: Mapping[str, Sequence[Seen]]) -> None:
    """What need not stop a run."""
    warn_of_darkness([seen for split in splits.values() for seen in split])
    if twice := in_two_splits(splits):
        log.warning(
            f"{len(twice)} images are in two splits, which flatters the score: {twice[0]}. "
            "`qd4v check` lists them."
        )


def warn_of_darkness(images: Sequence[Seen]) -> None:
    _warn_of_dark([seen.path for seen in images if _is_dark(seen)], len(images))


def in_two_splits(splits: Mapping[str, Sequence[Seen]]) -> list[str]:
    first: dict[bytes, tuple[str, Path]] = {}
    found = []
    for split, images in splits.items():
        for seen in images:
            other, path = first.setdefault(seen.digest, (split, seen.path))
            if other != split:
                found.append(f"{seen.path} ({split}) is {path} ({other})")
    return found


def _is_dark(seen: Seen) -> bool:
    """Or, for a deep image, white: either way its range is not the one that it was read in."""
    if seen.deep and min(seen.thumbnail) > _BRIGHT:
        return True
    return max(seen.thumbnail) < (_DARK_IF_DEEP if seen.deep else _DARK)


def _warn_of_dark(dark: Sequence[Path], total: int) -> None:
    if 2 * len(dark) > total:
        log.warning(
            f"{len(dark)} of {total} images are nearly black or white, such as {dark[0]}. A run "
            "reads images of more than 8 bits in the range of its training images, so give it "
            "images on that scale."
        )
