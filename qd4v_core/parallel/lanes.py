"""Works on a few images or heads at once, each on its own share of a CPU's cores.

Much of the work on one image is too small to be split, or is Python's. Two images on a core each
are therefore done sooner than one after the other on both.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from itertools import chain, islice
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

from qd4v_core.devices import images_at_once

T = TypeVar("T")
R = TypeVar("R")

_MOST_LANES = 4  # each holds an image's maps, and all share Python's one lock
_MOST_PIXELS = 1_000_000  # in all lanes, so that they take the memory of one large image
_GRAIN = 32768  # the fewest elements that torch gives to a thread
_ENDED = object()
_lanes = ContextVar("lanes", default=1)


def lanes_on(device: torch.device) -> int:
    """As many as share this thread's cores evenly."""
    if device.type != "cpu":
        return 1
    threads = torch.get_num_threads()
    return max(count for count in range(1, _MOST_LANES + 1) if threads % count == 0)


def images_per_turn(pixels: int, device: torch.device) -> int:
    """How many images of this size to predict together, so that lanes seldom wait at the end."""
    lanes = lanes_on(device)
    batches = 4 * lanes if 1 < lanes <= _MOST_PIXELS / pixels else 1
    return batches * images_at_once(pixels, device)


def lanes_now() -> int:
    """How many threads, with this one, are working side by side."""
    return _lanes.get()


def limit_threads(count: int) -> AbstractContextManager[Any]:
    """torch's, for the calling thread alone, unlike its own setting."""
    torch.get_num_threads()  # a thread's first call sets its number, and would undo the limit
    return _controller().limit(limits=count)


def rest_idle_threads() -> None:
    """For a thread that is about to hand its work to another library's threads.

    After each of torch's operations, LLVM's and Intel's OpenMP spin on their cores for 200 ms. One
    more operation, under a limit of 0 ms, sends them to sleep. GNU's soon sleeps by itself.
    """
    threads = torch.get_num_threads()
    for library in (x.dynlib for x in _controller().lib_controllers):
        if threads > 1 and hasattr(library, "kmp_set_blocktime"):
            before = library.kmp_get_blocktime()
            library.kmp_set_blocktime(0)
            torch.ones(threads * _GRAIN, dtype=torch.uint8)
            library.kmp_set_blocktime(before)


@cache
def _controller() -> Any:
    return ThreadpoolController().select(user_api="openmp")


@contextmanager
def side_by_side(
    work: Callable[[T], R],
    items: Iterable[T],
    device: torch.device,
    pixels_of: Callable[[T], int],
) -> Iterator[Iterator[R]]:
    """Gives what `map` would, made without gradients. An only item gets all the cores, and so does
    a large one, which bounds the memory.

    `work` must not draw from a global random generator, or talk to other processes.
    """
    lanes, threads = lanes_on(device), torch.get_num_threads()
    work = torch.no_grad()(work)
    rest = iter(items)
    first = list(islice(rest, 2))
    if lanes == 1 or len(first) < 2:
        yield map(work, chain(first, rest))
        return

    def in_a_lane(item: T) -> R:
        _lanes.set(lanes)
        return work(item)

    def alone(item: T) -> R:
        with limit_threads(threads):
            return work(item)

    def results() -> Iterator[R]:
        waiting: deque[Future[R]] = deque()
        for item in chain(first, rest):
            large = pixels_of(item) * lanes > _MOST_PIXELS
            while len(waiting) > (0 if large else lanes):
                yield waiting.popleft().result()
            if large:
                yield alone(item)
            else:
                waiting.append(pool.submit(copy_context().run, in_a_lane, item))
        while waiting:
            yield waiting.popleft().result()

    with _pool(lanes, threads) as pool:
        yield results()


def advance_together(
    runs: Sequence[Iterator[object]], device: torch.device, after_step: Callable[[], object]
) -> None:
    """Takes every step of each run, without gradients. The lanes take the runs in turns, so three
    runs keep two lanes busy. Too few runs for the lanes get all the cores, one after the other.
    """
    lanes, threads = lanes_on(device), torch.get_num_threads()
    if not 1 < lanes <= len(runs):
        with torch.no_grad():
            for _ in chain(*runs):
                after_step()
        return

    @torch.no_grad()
    def step(run: Iterator[object]) -> Iterator[object] | None:
        return None if next(run, _ENDED) is _ENDED else run

    with _pool(lanes, threads) as pool:
        waiting = {pool.submit(step, run) for run in runs}
        while waiting:
            done, waiting = wait(waiting, return_when=FIRST_COMPLETED)
            for run in filter(None, (future.result() for future in done)):
                waiting.add(pool.submit(step, run))
                after_step()


@contextmanager
def _pool(lanes: int, threads: int) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(lanes, initializer=limit_threads, initargs=(threads // lanes,))
    try:
        with limit_threads(1):  # or the caller's own helpers would spin on the lanes' cores
            yield pool
    finally:
        pool.shutdown(cancel_futures=True)
