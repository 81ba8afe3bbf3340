"""Runs a training job in this process, in those of torchrun, or in several that it starts."""

import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from detectron2.engine import launch
from detectron2.utils import comm
from torch import multiprocessing

from qd4v_core import runs
from qd4v_core.errors import InputError, require
from qd4v_core.parallel.delegating import in_every_process
from qd4v_core.parallel.processes import Processes, process_group
from qd4v_core.progress import log
from qd4v_core.shrinking import is_out_of_memory
from qd4v_core.storage.ownership import recording
from qd4v_core.storage.run_log import logging_to
from qd4v_dense.det.rcnn import QDRCNN
from qd4v_dense.det.task.store import starting_model
from qd4v_dense.det.task.trainer import Job, train


@dataclass(frozen=True)
class Launch:
    """Detectron2's flags. On a CPU, `num_gpus` is a number of processes. `started` counts those
    that torchrun started, which take the place of the flags.
    """

    num_gpus: int = 1
    num_machines: int = 1
    machine_rank: int = 0
    dist_url: str = "auto"
    started: int = 1

    @property
    def processes(self) -> int:
        return self.started * self.num_gpus * self.num_machines

    def check(self, device: torch.device) -> None:
        if 1 < self.started != self.processes:
            raise InputError("Under torchrun, leave out --num-gpus and --num-machines.")
        on_gpu, machines = device.type == "cuda", self.num_machines
        most = torch.cuda.device_count() if on_gpu else 64
        require(1 <= self.num_gpus <= most, "--num-gpus", self.num_gpus, f"from 1 to {most} here")
        several = machines > 1 and on_gpu and self.dist_url != "auto"
        require(
            machines == 1 or several, "--num-machines", machines, "1 without GPUs and --dist-url"
        )
        rank = self.machine_rank
        require(0 <= rank < machines, "--machine-rank", rank, "below --num-machines")


def run_job(job: Job, model: QDRCNN, how: Launch, device: torch.device) -> None:
    if how.processes == 1:
        with _detectron2_log(job.run):
            return train(job, model.to(device))
    if how.started > 1:
        in_every_process(partial(_train_a_copy, job))
        return
    with tempfile.TemporaryDirectory() as scratch:
        _run_in_processes(job, how, device, Path(scratch))


def _train_a_copy(job: Job, processes: Processes) -> None:
    with _detectron2_log(job.run):
        train(job, starting_model(job.cfg).to(processes.device))


def _run_in_processes(job: Job, how: Launch, device: torch.device, scratch: Path) -> None:
    """They meet in `scratch`, and leave there the message of any mistake that stops them."""
    others = multiprocessing.active_children()
    try:
        if device.type == "cuda":
            machines = (how.num_machines, how.machine_rank, how.dist_url)
            launch(_work, how.num_gpus, *machines, args=(job, "cuda", scratch))
        else:  # Detectron2's launcher insists on GPUs
            multiprocessing.spawn(_join_on_cpu, (job, how.num_gpus, scratch), nprocs=how.num_gpus)
    except KeyboardInterrupt:
        # The signal may have reached this process alone. Each child saves, and then ends.
        children = [x for x in multiprocessing.active_children() if x not in others]
        for child in children:
            child.terminate()
        for child in children:
            child.join()
        raise
    except multiprocessing.ProcessRaisedException as error:
        if is_out_of_memory(plain := RuntimeError(str(error))):
            raise plain from None
        # When one process stops, the others fail too, and any of them may be heard first.
        if not (notes := sorted(scratch.glob("error*.txt"))):
            raise error
        raise InputError(notes[0].read_text(encoding="utf-8")) from None


def _join_on_cpu(rank: int, job: Job, count: int, scratch: Path) -> None:
    address = (scratch / "store").as_uri()
    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    with process_group("gloo", init_method=address, world_size=count, rank=rank):
        _work(job, "cpu", scratch)


def _work(job: Job, device: str, scratch: Path) -> None:
    os.environ["RANK"] = str(comm.get_rank())  # only the first draws progress bars
    with ExitStack() as stack:
        if comm.is_main_process():
            console = logging.StreamHandler(sys.stdout)
            console.setLevel(logging.INFO)
            log.addHandler(console)
            stack.enter_context(recording(runs.record_of(job.run)))
            stack.enter_context(logging_to(job.run / runs.LOG, log))
        stack.enter_context(_detectron2_log(job.run))
        try:
            train(job, starting_model(job.cfg).to(device))
        except InputError as error:
            runs.write_text(scratch / f"error{comm.get_rank()}.txt", str(error))
            raise
        comm.synchronize()


@contextmanager
def _detectron2_log(run: Path) -> Iterator[None]:
    """To the run's log, and not the console."""
    logger = logging.getLogger("detectron2")
    before = logger.level, logger.propagate
    logger.setLevel(logging.INFO if comm.is_main_process() else logging.CRITICAL)
    logger.propagate = False
    try:
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "torch.meshgrid|TypedStorage is deprecated")
            if comm.is_main_process():
                stack.enter_context(logging_to(run / runs.LOG, logger))
            yield
    finally:
        logger.setLevel(before[0])
        logger.propagate = before[1]
