"""The project's logger and its progress bars."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

log = logging.getLogger("qd4v")
log.setLevel(logging.INFO)


def bar(label: str, total: int | None, done: int = 0, items: Iterable[T] | None = None) -> tqdm:
    """A bar with the time left. Sent to a file, it is redrawn seldom, to keep the file short."""
    interval = 0.2 if sys.stderr.isatty() else 30
    silent = os.environ.get("RANK", "0") != "0"  # under torchrun, the first process speaks for all
    timing = {"mininterval": interval, "maxinterval": 60, "delay": 1}
    return tqdm(items, label, total, initial=done, disable=silent, **timing)


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    return bar(label, total, items=items)
