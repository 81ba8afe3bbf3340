"""Writes what is logged to a run's ``log.txt``."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from qd4v_core.errors import InputError
from qd4v_core.progress import in_full
from qd4v_core.runs import LOG
from qd4v_core.storage.ownership import Folder


class _LogFile(logging.FileHandler):
    """A failed line does not stop the work, whose results may still fit. It fails the command."""

    failure: BaseException | None = None

    def handleError(self, record: logging.LogRecord) -> None:
        self.failure = sys.exc_info()[1]


@contextmanager
def logging_to(run: Folder, logger: logging.Logger) -> Iterator[logging.Handler]:
    run.claim(LOG)
    path = run.path / LOG
    handler = _LogFile(path, encoding="utf-8", errors="replace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y/%m/%d %H:%M:%S"))
    logger.addHandler(handler)
    try:
        with in_full():
            yield handler
    finally:
        logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()
    if isinstance(handler.failure, OSError):
        raise InputError(
            f"{path} cannot be written: {handler.failure.strerror}, so it lacks some lines. "
            "Make room or allow writing, and give the command again."
        )
