"""Reads a file of weights that another program wrote, and finds the networks inside it."""

from __future__ import annotations

import argparse
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qd4v_pretrain.architectures import NAMINGS, Family
from qd4v_pretrain.errors import InputError
from qd4v_pretrain.tensor_files import is_safetensors, open_safetensors

# Training programs keep slowly moving copies beside the network that they train.
_SHADOW = re.compile(r"(^|[._])(ema|encoder_k|momentum)[._]")
# The paper's program keeps its members and then the baseline in these two lists.
_BRANCH = re.compile(r"branches_(layer4|fc)\.(\d{1,4})\.(.+)")


@dataclass(frozen=True)
class Network:
    """The tensors below `prefix`, by timm's names: a whole model for each output, baseline last."""

    prefix: str
    family: Family
    outputs: list[dict[str, Tensor]]


def read_networks(path: Path) -> list[Network]:
    """Wrappers such as ``state_dict`` count as part of a name, so all are found the same way."""
    tensors = _read_tensors(path)
    networks = []
    for naming in NAMINGS:
        for name in tensors:
            if f".{name}".endswith(f".{naming.landmark}"):
                prefix = name.removesuffix(naming.landmark)
                outputs = _outputs(tensors, prefix)
                networks.append(Network(prefix, naming.family, [*map(naming.to_timm, outputs)]))
    if not networks:
        seen = f"its first tensor is {next(iter(tensors))}" if tensors else "it holds no tensors"
        raise InputError(
            f"{path} holds no ResNet or ConvNeXt with timm's or torchvision's names ({seen}). "
            "Pass such a state dict, a MoCo checkpoint, or an ensemble that qd4v wrote."
        )
    return networks


def choose_network(networks: list[Network], path: Path, part: str | None) -> Network:
    if part is None:
        chosen = [n for n in networks if not _SHADOW.search(n.prefix)] or networks
    else:
        chosen = [n for n in networks if part in n.prefix]
    if len(chosen) != 1:
        found = "several networks" if chosen else f"no network under '{part}'"
        prefixes = ", ".join(f"'{network.prefix}'" for network in networks)
        raise InputError(
            f"{path} holds {found}: its prefixes are {prefixes}. "
            "Choose one with `qd4v convert FILE --part TEXT`."
        )
    return chosen[0]


def _outputs(tensors: Mapping[str, Tensor], prefix: str) -> list[dict[str, Tensor]]:
    shared: dict[str, Tensor] = {}
    branches: dict[int, dict[str, Tensor]] = {}
    outer = prefix.removesuffix("base_model.")
    for name, tensor in tensors.items():
        if not name.startswith(outer):
            continue
        inner = name.removeprefix(prefix if name.startswith(prefix) else outer)
        if found := _BRANCH.fullmatch(inner):
            branches.setdefault(int(found[2]), {})[f"{found[1]}.{found[3]}"] = tensor
        elif name.startswith(prefix) and tensor.is_floating_point():
            shared[inner] = tensor
    if not branches:
        return [shared]
    trunk = {name: t for name, t in shared.items() if not name.startswith(("layer4.", "fc."))}
    owned = (branches.get(index, {}) for index in range(max(branches) + 1))
    return [trunk | {k: t for k, t in own.items() if t.is_floating_point()} for own in owned]


def _read_tensors(path: Path) -> dict[str, Tensor]:
    if is_safetensors(path):
        with open_safetensors(path) as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    try:
        with _allowing_plain_data(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return dict(_flatten(torch.load(path, map_location="cpu", weights_only=True)))
    except Exception as error:  # a damaged pickle can raise anything
        wanted = re.search(r"(?:GLOBAL|Unsupported class) (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and wanted:
            raise InputError(
                f"{path} asks for {wanted[1]}, so loading it could run code. If you trust it, "
                "load it yourself and save its state dict alone."
            ) from None
        raise InputError(
            f"{path} is cut off, damaged, or not a file of weights. Download or copy it again."
        ) from None


def _allowing_plain_data() -> AbstractContextManager[Any]:
    """Checkpoints often carry their program's flags, and a best score as a NumPy number."""
    if not hasattr(torch.serialization, "safe_globals"):  # before torch 2.5
        return nullcontext()
    scalar = np.float64(0).__reduce__()[0]
    kinds = [type(np.dtype(name)) for name in ("float32", "float64", "int64")]
    allowed: list[Any] = [argparse.Namespace, np.dtype, scalar, *kinds]
    if torch.__version__ >= "2.6":
        allowed.append((scalar, "numpy.core.multiarray.scalar"))  # its name in NumPy 1
    return torch.serialization.safe_globals(allowed)


def _flatten(value: object, prefix: str = "", depth: int = 8) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield prefix[:-1], value
    elif isinstance(value, Mapping) and depth:
        for key, item in value.items():
            yield from _flatten(item, f"{prefix}{key}.", depth - 1)
