"""Under torchrun, the first process runs a command, and hands its heavy parts out to all."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from qd4v_core.errors import InputError
from qd4v_core.parallel.processes import Processes, join_processes

T = TypeVar("T")
Task = Callable[[Processes], T]

# While it is set, the other processes are waiting for a task.
_leading: ContextVar[Processes | None] = ContextVar("leading", default=None)


def lead(device: str, command: Task[T]) -> T | None:
    """The first process gives what `command` does. The others do its tasks, and give None."""
    with join_processes(device) as processes:
        if not processes.main:
            while (task := processes.collect(None)[0]) is not None:
                processes.send_to_first(task(processes))
            return None
        token = _leading.set(processes)
        try:
            return command(processes)
        finally:
            if _leading.get() is not None:
                processes.collect(None)
            _leading.reset(token)


def has_helpers() -> bool:
    return (processes := _leading.get()) is not None and processes.count > 1


def in_every_process(task: Task[T]) -> list[T]:
    """Inside `lead`: each one's result, in order of rank. `task` is pickled for the others."""
    processes = _leading.get()
    assert processes is not None
    _leading.set(None)  # if the task fails, the others are left in the middle of it
    processes.collect(task)
    results = processes.send_to_first(task(processes))
    _leading.set(processes)
    return results


def in_shares(work: Callable[[Sequence[Any], Processes], T], items: Sequence[Any]) -> list[T]:
    """Inside `lead`: what `work` gives for each process's own stretch of `items`."""
    results = in_every_process(partial(_on_a_share, work, items))
    if mistakes := [str(x) for x in results if isinstance(x, InputError)]:
        raise InputError("\n".join(mistakes))
    return [x for x in results if not isinstance(x, InputError)]


def _on_a_share(
    work: Callable[[Sequence[Any], Processes], T], items: Sequence[Any], processes: Processes
) -> T | InputError:
    start, end = (len(items) * (processes.rank + i) // processes.count for i in (0, 1))
    try:
        return work(items[start:end], processes)
    except InputError as error:
        return InputError(str(error))
