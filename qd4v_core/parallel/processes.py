"""The processes that all run one command, and what they exchange. Alone, all of it is a no-op."""

from __future__ import annotations

import gc
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from qd4v_core.devices import choose_device
from qd4v_core.errors import InputError
from qd4v_core.progress import log

T = TypeVar("T")


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    count: int = 1

    @classmethod
    def current(cls, device: torch.device) -> Processes:
        """Those that have been joined already, by us or by a framework."""
        joined = dist.is_available() and dist.is_initialized()
        return cls(device, dist.get_rank(), dist.get_world_size()) if joined else cls(device)

    @property
    def main(self) -> bool:
        return self.rank == 0

    def __str__(self) -> str:
        return (
            f"{self.count} processes ({self.device.type})" if self.count > 1 else str(self.device)
        )

    def share_of(self, items: Sequence[T]) -> Sequence[T]:
        """This process's stretch. In order of rank, the stretches are the `items` again."""
        start = len(items) * self.rank // self.count
        return items[start : len(items) * (self.rank + 1) // self.count]

    def average(self, tensors: Sequence[Tensor]) -> None:
        """In place, in one exchange."""
        if self.count > 1 and tensors:
            flat = torch.cat([tensor.reshape(-1) for tensor in tensors]) / self.count
            dist.all_reduce(flat)
            parts = flat.split([tensor.numel() for tensor in tensors])
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.copy_(part.view(tensor.shape))

    def all_reduce(self, tensor: Tensor) -> None:
        """In place."""
        if self.count > 1:
            dist.all_reduce(tensor)

    def largest(self, number: int) -> int:
        if self.count == 1:
            return number
        shared = torch.tensor(number, device=self.device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return int(shared)

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Give every process the first one's values."""
        for tensor in tensors if self.count > 1 else ():
            dist.broadcast(tensor, 0)

    def collect(self, value: T) -> list[T]:
        """Every process's Python value, in order of rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def send_to_first(self, value: T) -> list[T]:
        """As `collect` for the first process. The others get nothing."""
        values = [value] * self.count if self.main else []
        if self.count > 1:
            dist.gather_object(value, values or None)
        return values

    def gather(self, tensor: Tensor, dim: int) -> Tensor:
        """Every process's tensor, joined in order of rank. No gradient flows through it."""
        if self.count == 1:
            return tensor.detach()
        mine = tensor.detach().contiguous()
        parts = [torch.empty_like(mine) for _ in range(self.count)]
        dist.all_gather(parts, mine)
        return torch.cat(parts, dim=dim)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If any process meets a user's mistake inside, all stop, and the first reports it."""
        message = None
        try:
            yield
        except InputError as error:
            if self.count == 1:
                raise
            message = str(error)
        if any(messages := self.collect(message)):
            raise self.mistake("\n".join(dict.fromkeys(filter(None, messages))))

    def mistake(self, message: str) -> BaseException:
        """For one that all processes know of. Were the others to fail, torchrun would kill the
        first before it had spoken.
        """
        return InputError(message) if self.main else SystemExit(0)


@contextmanager
def process_group(backend: str, **options: Any) -> Iterator[None]:
    """Its threads end only once nothing refers to it, and one that outlives the interpreter may
    abort a process that had finished its work.
    """
    # Optimisers import this, and its default arguments would keep a group that exists by then.
    import torch.distributed.nn  # noqa: F401

    dist.init_process_group(backend, **options)
    can_leave = True
    try:
        yield
    except Exception:
        can_leave = backend == "gloo"  # NCCL would wait for the others, which wait for this one
        raise
    finally:
        gc.collect()
        if can_leave:
            dist.destroy_process_group()


@contextmanager
def join_processes(device_name: str, address: str = "env://") -> Iterator[Processes]:
    """Those that the environment describes, as torchrun and `start_processes` set it."""
    device = choose_device(device_name)
    count = int(os.environ.get("WORLD_SIZE", 1))
    if count == 1:
        yield Processes(device)
        return
    if device.type == "cuda":
        device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(device)
    with ExitStack() as stack:
        if not dist.is_initialized():  # the wait is long because checking a large folder is
            backend = "nccl" if device.type == "cuda" else "gloo"
            place = {"init_method": address, "rank": int(os.environ["RANK"]), "world_size": count}
            stack.enter_context(process_group(backend, timeout=timedelta(hours=2), **place))
        stack.callback(log.setLevel, log.level)
        if dist.get_rank():
            log.setLevel(logging.ERROR)
        yield Processes(device, dist.get_rank(), count)
