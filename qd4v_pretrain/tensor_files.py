"""The container of all stored weights: safetensors, with a versioned JSON header."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from qd4v_pretrain import __version__
from qd4v_pretrain.errors import InputError
from qd4v_pretrain.runs import atomic_path

FORMATS = {"ensemble": 1, "segmenter": 1}
_KEY = "qd4v"


def damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Copy it again, or repeat the run that made it.")


def write_tensors(
    path: Path, kind: str, tensors: Mapping[str, Tensor], header: Mapping[str, Any]
) -> None:
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    full = {"kind": kind, "format": FORMATS[kind], "written_by": __version__, **header}
    full["crc32"] = _checksum(stored, full)
    with atomic_path(path) as partial:
        partial.write_bytes(save(stored, metadata={_KEY: json.dumps(full)}))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, framework="pt") as file:
            header = _read_header(path, file.metadata() or {}, kind)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(
            f"{path} is cut off, damaged or not a safetensors file ({error}). "
            f"Pass a whole {kind} checkpoint that qd4v wrote."
        ) from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error}.") from None
    if header.pop("crc32", None) != _checksum(tensors, header):
        raise damaged(path, "it does not match its checksum")
    return tensors, header


def load_strictly(module: nn.Module, tensors: Mapping[str, Tensor], path: Path) -> None:
    """Fill every tensor of a module, or refuse: never a run on partly random weights."""
    wanted = module.state_dict()
    faults = {
        "missing": [name for name in wanted if name not in tensors],
        "unexpected": [name for name in tensors if name not in wanted],
        "of the wrong shape": [
            name for name in wanted if name in tensors and tensors[name].shape != wanted[name].shape
        ],
        "not finite": [name for name, tensor in tensors.items() if not tensor.isfinite().all()],
    }
    found = [
        f"{len(names)} tensors are {fault}, such as {names[0]}"
        for fault, names in faults.items()
        if names
    ]
    if found:
        raise damaged(path, "; ".join(found))
    module.load_state_dict(tensors)


def _read_header(path: Path, metadata: Mapping[str, str], kind: str) -> dict[str, Any]:
    if _KEY not in metadata:
        raise InputError(
            f"{path} was not written by qd4v, so its architecture is unknown. "
            f"Pass a qd4v {kind} checkpoint."
        )
    try:
        header = json.loads(metadata[_KEY])
        found, version = header["kind"], int(header["format"])
    except (ValueError, KeyError, TypeError):
        raise damaged(path, "its header cannot be read") from None
    if found != kind:
        raise InputError(f"{path} is of the kind '{found}'. Pass a qd4v {kind} checkpoint.")
    if version > FORMATS[kind]:
        raise InputError(
            f"{path} has format {version}, and this qd4v reads up to {FORMATS[kind]}. Upgrade qd4v."
        )
    return header


def _checksum(tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> int:
    # safetensors notices a cut-off file, but not a changed byte.
    value = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, value)
    return value
