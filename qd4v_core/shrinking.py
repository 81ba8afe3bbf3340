"""Running out of memory: how it shows, and doing the same work in smaller batches."""

import errno
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from qd4v_core.errors import InputError
from qd4v_core.progress import log

T = TypeVar("T")

# The allocators of torch, oneDNN, cuBLAS, cuDNN and OpenVINO raise RuntimeErrors with these words.
_SIGNS = (
    *("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED"),
    *("Failed to allocate", "bad_alloc"),
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError):
        return True
    if isinstance(error, OSError):  # as when a large process forks
        return error.errno == errno.ENOMEM
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)


def raise_if_out_of_memory(error: BaseException, path: object) -> None:
    """A reader calls this before it blames its file. A damaged header can also ask for too much."""
    if is_out_of_memory(error):
        raise InputError(
            f"The machine ran out of memory while reading {path}. Close other programs. If "
            "plenty of memory is free, the file is probably damaged."
        ) from None


class Shrinking:
    """Halves its batches until they fit, and keeps to that size from then on."""

    def __init__(self) -> None:
        self.most = sys.maxsize

    def map(self, work: Callable[[Any], T], items: Any) -> Iterator[T]:
        """What `work` gives for consecutive slices of `items`, which is a list or a tensor."""
        done = 0
        while len(batch := items[done : done + min(self.most, len(items))]):
            try:
                result = work(batch)
            except (MemoryError, RuntimeError) as error:
                if len(batch) == 1 or not is_out_of_memory(error):
                    raise
                self.most = len(batch) // 2
                log.warning(f"{len(batch)} images do not fit in memory, so trying {self.most}.")
                continue  # out of this clause, whose traceback holds the failed batch's tensors
            done += len(batch)
            yield result
