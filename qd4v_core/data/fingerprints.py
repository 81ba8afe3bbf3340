"""Tells one set of images and labels from another, wherever its files lie."""

import hashlib
import json
from collections.abc import Iterable, Mapping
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
