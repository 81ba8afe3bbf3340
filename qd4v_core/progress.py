"""The project's logger and its progress bars."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

log = logging.getLogger("qd4v")
_hidden = ContextVar("hidden", default=False)


class _PassOn(logging.Handler):
    """Gives the program's own handlers just what they would have had anyway."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.root.hasHandlers() and logging.root.isEnabledFor(record.levelno):
            logging.root.callHandlers(record)


@contextmanager
def in_full() -> Iterator[None]:
    """Inside, our handlers get every record, unless the program has given `log` a level."""
    if log.level != logging.NOTSET:
        yield
        return
    handler = _PassOn()
    propagate = log.propagate
    if propagate:
        log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    log.propagate = False
    try:
        yield
    finally:
        log.propagate = propagate
        log.setLevel(logging.NOTSET)
        log.removeHandler(handler)


class _Listener(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[logging.LogRecord] = []
        self.warnings: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)
        if record.levelno >= logging.WARNING:
            self.warnings.append(record.getMessage())


@contextmanager
def listening() -> Iterator[list[logging.LogRecord]]:
    """Keeps what is logged, as a command decides much before it has a run to log it in.

    It decorates the function of each command that writes a report, which lists the warnings.
    """
    listener = _Listener()
    log.addHandler(listener)
    try:
        with in_full():
            yield listener.records
    finally:
        log.removeHandler(listener)


def _innermost_listener() -> _Listener:
    listeners = [handler for handler in log.handlers if isinstance(handler, _Listener)]
    return listeners[-1] if listeners else _Listener()


def said_so_far() -> list[logging.LogRecord]:
    """Each record is handed over once."""
    kept = _innermost_listener().records
    records = kept.copy()
    kept.clear()
    return records


def warnings_so_far() -> list[str]:
    """All of this command's, in their order."""
    return _innermost_listener().warnings.copy()


@contextmanager
def held_back(dead_end: type[Exception]) -> Iterator[list[logging.LogRecord]]:
    """What is logged inside appears at the end, unless the work comes to a `dead_end`."""
    records: list[logging.LogRecord] = []
    with in_full():
        log.addFilter(hold := records.append)  # type: ignore[arg-type]
        try:
            yield records
        except dead_end:
            records.clear()
            raise
        finally:
            log.removeFilter(hold)  # type: ignore[arg-type]
            for record in records:
                log.handle(record)


@contextmanager
def quietly() -> Iterator[None]:
    """For work that is done again, and has been reported."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


@contextmanager
def without_bars() -> Iterator[None]:
    """In this thread."""
    token = _hidden.set(True)
    try:
        yield
    finally:
        _hidden.reset(token)


def bar(label: str, total: int | None, done: int = 0, items: Iterable[T] | None = None) -> tqdm:
    """A bar with the time left. Sent to a file, it is redrawn seldom, to keep the file short."""
    interval = 0.2 if sys.stderr.isatty() else 30
    silent = os.environ.get("RANK", "0") != "0"  # under torchrun, the first process speaks for all
    timing = {"mininterval": interval, "maxinterval": 60, "delay": 1}
    return tqdm(items, label, total, initial=done, disable=silent, **timing)


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    return items if _hidden.get() else bar(label, total, items=items)


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{max(10, round(seconds, -1)):.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"
