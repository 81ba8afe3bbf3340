"""Chooses, asks about and seeds the device."""

import os
import platform
import sys
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from qd4v_core.errors import InputError, require

KINDS = ("cpu", "cuda")
PRECISION = "QD4V_PRECISION"
RUNTIME = "QD4V_RUNTIME"
# The limits on oneDNN's instructions that leave it those for bfloat16 start with one of these.
_ISAS_WITH_BFLOAT16 = ("DEFAULT", "ALL", "AVX512_CORE_BF16", "AVX512_CORE_FP16", "AVX512_CORE_AMX")
_forked_from_openvino = False


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    remedy = "Pass --device auto, cpu, cuda or cuda:N."
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"'{name}' is not a device. {remedy}") from None
    if device.type not in KINDS:
        raise InputError(f"The device '{name}' is not supported. {remedy}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"The device '{name}' does not exist: torch sees {torch.cuda.device_count()} GPUs. "
            "Pass --device cpu, or install a CUDA build of torch."
        )
    return device


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Where it is emulated, bfloat16 is slower than float32.

    On a CPU only oneDNN uses those instructions, so it must be there, and allowed to.
    The environment variable `PRECISION` answers in the hardware's place.
    """
    forced = os.environ.get(PRECISION) or "auto"
    require(forced in ("auto", "float32", "bfloat16"), PRECISION, forced, "float32 or bfloat16")
    if forced != "auto":
        return forced == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", None)  # not in torch 2.1
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "ALL"
    allowed = limit.upper().startswith((*_ISAS_WITH_BFLOAT16, "AVX10"))
    onednn: Any = torch.backends.mkldnn
    return native is not None and native() and allowed and onednn.is_available() and onednn.enabled


def allows_int8() -> bool:
    """A user who forces float32 wants no rounding."""
    return os.environ.get(PRECISION) != "float32"


def uses_openvino(
    device: torch.device, dtype: torch.dtype, torch_wins_in: Collection[torch.dtype] = ()
) -> bool:
    """For frozen networks that multiply in `dtype`, where it was found to be faster than torch.
    Without AVX-512, torch's float32 is already near the processor's limit. `torch_wins_in` is of
    the network's family.

    The environment variable `RUNTIME` can name either of the two.
    """
    asked = runtime_asked()
    suits = device.type == "cpu" and platform.machine().lower() in ("x86_64", "amd64")
    if asked == "torch" or not suits or not _has_openvino() or _forked_from_openvino:
        return False
    gains = dtype not in torch_wins_in and (dtype != torch.float32 or has_avx512())
    return asked == "openvino" or gains


def runtime_asked() -> str:
    asked = os.environ.get(RUNTIME) or "auto"
    require(asked in ("auto", "torch", "openvino"), RUNTIME, asked, "auto, torch or openvino")
    return asked


def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def _has_openvino() -> bool:
    return find_spec("openvino") is not None


def _note_fork() -> None:
    """OpenVINO's threads do not survive a fork, and the child would wait for them for ever."""
    global _forked_from_openvino
    _forked_from_openvino = "openvino" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` and `mixed` are bfloat16 where the hardware has it. Other GPUs mix in float16."""
    if precision not in ("auto", "mixed"):
        return getattr(torch, precision)
    if has_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if (device.type, precision) == ("cuda", "mixed") else torch.float32


def mixed(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Autocast to `dtype`. With float32, any autocast that the caller has begun stays."""
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def default_workers(device: torch.device) -> int:
    """Processes that read images. On a CPU they would only take its cores from the network."""
    if device.type == "cpu":
        return 0
    return min(12, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def images_at_once(pixels: int, device: torch.device) -> int:
    """How many images of this size to predict in one pass. A CPU slows once its cache is full."""
    return max(1, min(32, (200_000 if device.type == "cpu" else 4_000_000) // pixels))


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """To the device. A plain copy to a GPU would first wait for all the work that it has queued."""
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def fused_steps(device: torch.device) -> bool | None:
    """For an optimiser's `fused`: one pass over the weights, which a CPU has from torch 2.4."""
    return device.type != "cpu" or torch.__version__ >= "2.4" or None


def seed_torch(seed: int) -> None:
    require(isinstance(seed, int) and 0 <= seed < 2**32, "seed", seed, "from 0 to 2^32 - 1")
    torch.manual_seed(seed)
