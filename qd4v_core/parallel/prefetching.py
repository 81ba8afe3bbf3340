"""Makes an iterator's next items in another thread, while the caller works on the last."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from itertools import islice
from typing import TypeVar

from qd4v_core.parallel.lanes import limit_threads

T = TypeVar("T")


def ahead(items: Iterable[T], count: int = 2) -> Iterator[T]:
    """The same items in the same order, and an error where it would have come. Making them must not
    draw from a global random generator, since the caller may do so meanwhile.
    """
    source, context = iter(items), copy_context()
    # With helpers of its own, this thread would spin on the network's cores.
    thread = ThreadPoolExecutor(1, initializer=limit_threads, initargs=(1,))

    def make_one() -> list[T]:
        return context.run(list, islice(source, 1))

    try:
        waiting = deque(thread.submit(make_one) for _ in range(count))
        while made := waiting.popleft().result():
            waiting.append(thread.submit(make_one))
            yield made.pop()
    finally:
        thread.shutdown(cancel_futures=True)
