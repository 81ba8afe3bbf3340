"""Describes, times and rates the machine that a benchmark runs on."""

from __future__ import annotations

import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch.utils.flop_counter import FlopCounterMode

from qd4v_core.devices import has_bfloat16


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    processor = names[0] if names else platform.processor()
    processor += " with bfloat16" * has_bfloat16(
        torch.device("cpu")
    )  # a virtual one hides its model
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return f"{processor}, {torch.get_num_threads()} threads{gpu}, torch {torch.__version__}"


@contextmanager
def cold_cache() -> Iterator[None]:
    """Inside, the feature cache starts empty, so that a timed run does all of its own work."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, QD4V_CACHE=folder):
        yield


def seconds(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


@torch.no_grad()
def matrix_rates(device: torch.device, dtype: torch.dtype) -> list[float]:
    """FLOP/s of a few large products, by the fastest routine that torch has for it.

    On some CPUs ``torch.mm`` has half of oneDNN's rate, which would flatter every fraction. A GPU's
    float32 convolutions use its TF32 units, so its products may too.
    """
    side, repeats = (2048, 5) if device.type == "cpu" else (8192, 10)
    a, b = torch.randn(2, side, side, device=device).to(dtype)
    routines = [lambda: a @ b]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(b, side)
        routines.append(lambda: torch.ops.mkldnn._linear_pointwise(a, packed, None, "none", [], ""))
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
    times = [[seconds(x, device) for _ in range(repeats)] for x in routines]
    torch.backends.cuda.matmul.allow_tf32 = before
    return [2 * side**3 / x for x in min(times, key=statistics.median)]


def count_flops(work: Callable[[], object]) -> float:
    """Of convolutions and matrix products, forward and backward. torch runs them all meanwhile."""
    with (
        mock.patch.dict(os.environ, QD4V_RUNTIME="torch"),
        FlopCounterMode(display=False) as counter,
    ):
        work()
    return counter.get_total_flops()
