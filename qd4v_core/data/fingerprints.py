"""Tells one set of images and labels from another, wherever its files lie."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from qd4v_core.data.finding.files import read_bytes
from qd4v_core.data.limits import DATA_SET_MB

Content = bytes | str | Path | np.ndarray


def fingerprint(contents: Iterable[Content]) -> str:
    """A path stands for its file's bytes. Runs store these, so what a caller lists, and in which
    order, is part of the stored format.
    """
    digest = hashlib.sha256()
    for content in contents:
        if isinstance(content, Path):
            digest.update(read_bytes(content, DATA_SET_MB))
        elif isinstance(content, str):
            digest.update(content.encode())
        else:
            digest.update(content if isinstance(content, bytes) else content.tobytes())
    return digest.hexdigest()


def with_settings(digest: str, settings: Mapping[str, Any]) -> str:
    """A fingerprint that also tells apart the `settings` that the data was read with."""
    return fingerprint([json.dumps([digest, settings], sort_keys=True)]) if settings else digest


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
