"""Chooses, asks about and seeds the device."""

import os

import torch

from qd4v_pretrain.core.errors import InputError, require

KINDS = ("cpu", "cuda")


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
    """In hardware. Where it is emulated, bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", None)  # not in torch 2.1
    return native is not None and native()


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` and `mixed` are bfloat16 where the hardware has it. Other GPUs mix in float16."""
    if precision not in ("auto", "mixed"):
        return getattr(torch, precision)
    if has_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if (device.type, precision) == ("cuda", "mixed") else torch.float32


def default_workers(device: torch.device) -> int:
    """Processes that read images. On a CPU they would only take its cores from the network."""
    if device.type == "cpu":
        return 0
    return min(12, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def images_at_once(pixels: int, device: torch.device) -> int:
    """How many images of this size to predict in one pass. A CPU slows once its cache is full."""
    return max(1, min(32, (200_000 if device.type == "cpu" else 4_000_000) // pixels))


def seed_torch(seed: int) -> None:
    require(isinstance(seed, int) and 0 <= seed < 2**32, "seed", seed, "from 0 to 2^32 - 1")
    torch.manual_seed(seed)
