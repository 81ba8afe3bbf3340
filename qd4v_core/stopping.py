"""Ctrl-C and SIGTERM: a training loop saves its state and stops, and all else stops at once."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from qd4v_core.errors import InputError

if TYPE_CHECKING:
    from qd4v_core.parallel.processes import Processes


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int = signal.SIGINT) -> None:
        super().__init__(number)
        self.number = number


class Stop:
    """A checkpoint counts only once a step has been taken from it, so stopping takes two steps."""

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self._agreed = 0
        self._process = os.getpid()

    def poll(self, processes: Processes) -> bool:
        """Call in every process after each step. True means save now: the next call raises."""
        if self._agreed:
            raise Stopped(self._agreed)
        self._agreed = processes.largest(max(self.numbers, default=0))
        return bool(self._agreed)

    def note(self, number: int, _: Any) -> None:
        if os.getpid() != self._process:  # a data loader's worker, which must go on for now
            return
        if number in self.numbers:
            raise Stopped(number)
        if not self.numbers and os.environ.get("RANK", "0") == "0":
            os.write(2, b"\nSaving and stopping. Ask again to stop at once.\n")
        self.numbers.append(number)


@contextmanager
def stopping_cleanly() -> Iterator[Stop]:
    stop = Stop()
    try:
        with _handling((signal.SIGINT, signal.SIGTERM), stop.note):
            yield stop
    except Exception as error:
        # Otherwise the signal killed a worker, and this is the news of it.
        if not stop.numbers or isinstance(error, InputError):
            raise
    if stop.numbers:
        raise Stopped(stop.numbers[0])


@contextmanager
def stopping_at_once() -> Iterator[None]:
    """SIGTERM unwinds the program as Ctrl-C does, and leaves no half-written file."""

    def stop(number: int, _: Any) -> None:
        raise Stopped(number)

    with _handling((signal.SIGTERM,), stop):
        yield


@contextmanager
def _handling(numbers: Sequence[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    in_main = threading.current_thread() is threading.main_thread()
    heard = [x for x in numbers if in_main and signal.getsignal(x) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, handler) for number in heard}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
