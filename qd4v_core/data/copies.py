"""Finds copies of files, byte for byte."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path


def find_copies(paths: Iterable[Path], among: Iterable[Path]) -> dict[Path, Path]:
    """For each of the `paths` that has one, its copy. Only files of equal sizes are read."""
    by_size = defaultdict(list)
    for path in among:
        by_size[size_of(path)].append(path)
    by_size.pop(0, None)
    digests = cache(lambda size: {digest_of(path): path for path in by_size[size]})
    found = {}
    for path in paths:
        if (size := size_of(path)) in by_size and (digest := digest_of(path)) in digests(size):
            found[path] = digests(size)[digest]
    return found


def digest_of(path: Path) -> str | None:
    """Runs store these digests, so the hash must never change."""
    import xxhash  # the device tests run without it

    with suppress(OSError):
        if path.is_file():
            return xxhash.xxh3_64_hexdigest(path.read_bytes())
    return None


def size_of(path: Path) -> int:
    with suppress(OSError):  # which is reported when the images are checked
        return path.stat().st_size
    return 0
