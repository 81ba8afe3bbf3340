"""Applies the two flags that every training command has: --device and --seed."""

from __future__ import annotations

import torch

from qd4v_pretrain.errors import InputError, require


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    remedy = "Pass --device auto, cpu, cuda or cuda:N."
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"'{name}' is not a device. {remedy}") from None
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"The device '{name}' is not supported. {remedy}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"The device '{name}' does not exist: torch sees {torch.cuda.device_count()} GPUs. "
            "Pass --device cpu, or install a CUDA build of torch."
        )
    return device


def seed_torch(seed: int) -> None:
    require(isinstance(seed, int) and 0 <= seed < 2**32, "seed", seed, "from 0 to 2^32 - 1")
    torch.manual_seed(seed)
