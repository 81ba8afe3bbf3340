"""Starts processes as torchrun would, for a command that has Detectron2's ``--num-gpus``."""

import io
import json
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import multiprocessing

from qd4v_core.errors import InputError, require
from qd4v_core.parallel.processes import Processes, join_processes
from qd4v_core.progress import listening, log, said_so_far
from qd4v_core.shrinking import is_out_of_memory
from qd4v_core.stopping import Stopped, stopping_at_once
from qd4v_core.storage.ownership import write_text

Work = Callable[[Processes], dict[str, Any]]


@dataclass(frozen=True)
class Launch:
    """Detectron2's flags. On a CPU, `num_gpus` is a number of processes."""

    num_gpus: int = 1
    num_machines: int = 1
    machine_rank: int = 0
    dist_url: str = "auto"

    @property
    def count(self) -> int:
        return self.num_gpus * self.num_machines

    def check(self, running: Processes) -> None:
        if running.count > 1 and self.count != 1:
            raise InputError("Under torchrun, leave out --num-gpus and --num-machines.")
        most = torch.cuda.device_count() if running.device.type == "cuda" else 64
        require(1 <= self.num_gpus <= most, "--num-gpus", self.num_gpus, f"from 1 to {most} here")
        machines = self.num_machines
        can_meet = machines == 1 or (machines > 1 and self.dist_url != "auto")
        require(can_meet, "--num-machines", machines, "1 without --dist-url")
        rank = self.machine_rank
        require(0 <= rank < machines, "--machine-rank", rank, "below --num-machines")


def start_processes(work: Work, launch: Launch, device: torch.device) -> dict[str, Any]:
    """Runs `work`, which is pickled, in each of this machine's processes, and gives the JSON that
    the first of them gives. This process only waits, and ends them all if one fails.
    """
    others = multiprocessing.active_children()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        arguments = (work, launch, device.type, scratch, said_so_far())
        try:
            multiprocessing.spawn(_run, arguments, nprocs=launch.num_gpus)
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
                raise
            raise InputError(notes[0].read_text(encoding="utf-8")) from None
        if not (scratch / "result0.json").is_file():
            raise Stopped  # they were, and this one was not told
        return json.loads((scratch / "result0.json").read_bytes())


def _run(
    local_rank: int,
    work: Work,
    launch: Launch,
    device: str,
    scratch: Path,
    said: Sequence[logging.LogRecord],
) -> None:
    """It leaves its result in `scratch`, or the message of the mistake that stopped it."""
    os.environ.update(
        RANK=str(launch.machine_rank * launch.num_gpus + local_rank),
        WORLD_SIZE=str(launch.count),
        LOCAL_RANK=str(local_rank),
        LOCAL_WORLD_SIZE=str(launch.num_gpus),
    )
    torch.set_num_threads(max(1, torch.get_num_threads() // launch.num_gpus))
    address = launch.dist_url if launch.num_machines > 1 else (scratch / "store").as_uri()
    with stopping_at_once(), join_processes(device, address) as processes, listening():
        for record in said:  # for the run's log and its report
            log.handle(record)
        _log_to_console()
        try:
            write_text(scratch / f"result{local_rank}.json", json.dumps(work(processes)))
        except InputError as error:
            write_text(scratch / f"error{local_rank}.txt", str(error))
            raise


def _log_to_console() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name may be in any encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    console = logging.StreamHandler(sys.stdout)
    console.setLevel(logging.INFO)
    log.addHandler(console)
    logging.captureWarnings(True)  # they are the frameworks' remarks on their own code
