"""Runs a model over many images, while other threads decode the next and write the last."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from itertools import islice
from typing import Any, TypeVar

from PIL import Image

from qd4v_core.errors import InputError
from qd4v_core.parallel.processes import Processes
from qd4v_core.prediction.sources import Item
from qd4v_core.prediction.writer import Named

T = TypeVar("T")
Decoded = list[tuple[Named, Image.Image | InputError]]


def predict_each(
    items: Iterator[Item],
    predict: Callable[[Sequence[Image.Image]], Sequence[Any]],
    encode: Callable[[Named, Any], T],
    write: Callable[[T | InputError], None],
    batch_size: int,
    processes: Processes,
) -> None:
    """The processes take the batches in turn, so a batch is the same however many there are. The
    first process alone calls `write`, in order, with an error for an image that cannot be read.
    At most four batches are held at a time.
    """
    with ExitStack() as stack:
        workers = stack.enter_context(ThreadPoolExecutor(min(8, os.cpu_count() or 1)))
        reader = stack.enter_context(ThreadPoolExecutor(1))
        writer = stack.enter_context(ThreadPoolExecutor(1))

        def decode_next() -> Decoded | None:
            if not (turn := list(islice(items, batch_size * processes.count))):
                return None
            return list(workers.map(_decoded, turn[processes.rank * batch_size :][:batch_size]))

        def write_all(batches: list[list[Any]]) -> None:
            for batch in batches:
                for own in batch:
                    write(own)

        def hand_over(encoding: list[Any], writing: Future[None]) -> Future[None]:
            done = [x if isinstance(x, InputError) else x.result() for x in encoding]
            batches = processes.send_to_first(done)
            writing.result()
            return writer.submit(copy_context().run, write_all, batches)

        decoding, writing = reader.submit(decode_next), writer.submit(write_all, [])
        encoding: list[Any] = []
        while (batch := decoding.result()) is not None:
            decoding = reader.submit(decode_next)
            images = [x for _, x in batch if not isinstance(x, InputError)]
            results = iter(predict(images) if images else ())
            writing = hand_over(encoding, writing)
            encoding = [
                x if isinstance(x, InputError) else workers.submit(encode, named, next(results))
                for named, x in batch
            ]
        hand_over(encoding, writing).result()


def _decoded(item: Item) -> tuple[Named, Image.Image | InputError]:
    try:
        return item.named, item.read()
    except InputError as error:
        return item.named, InputError(str(error))  # whose traceback would keep the image
