"""The container of all stored weights: safetensors, with a versioned JSON header."""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from qd4v_core import __version__
from qd4v_core.errors import InputError, MissingFrameworkError
from qd4v_core.storage.torch_files import container_of
from qd4v_core.storage.upgrades import upgraded_header

# Any other kind has format 1.
FORMATS = {
    "ensemble": 3,
    "segmenter": 3,
    "detector": 3,
    "readout": 3,
    "features": 1,
    "pre-training state": 3,
    "fine-tuning state": 2,
}
_KEY = "qd4v"
Crc32 = Callable[[Any, int], int]


def damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Copy it again, or repeat the run that made it.")


@contextmanager
def rebuilding(path: Path, what: str) -> Iterator[None]:
    """Around the code that builds `what` from the file's header."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, AssertionError, InputError) as error:
        if isinstance(error, MissingFrameworkError) or str(error).startswith(str(path)):
            raise
        raise damaged(path, f"its header describes no {what} ({error!r})") from None


def encode_tensors(
    kind: str, tensors: Mapping[str, Tensor], header: Mapping[str, Any], crc32: Crc32 = zlib.crc32
) -> bytes:
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    full = {"kind": kind, "format": FORMATS.get(kind, 1), "written_by": __version__, **header}
    full["crc32"] = checksum(stored, full, crc32)
    return save(stored, metadata={_KEY: json.dumps(full)})


def is_safetensors(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return path.suffix == ".safetensors" or file.read(10)[8:] == b'{"'
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        if not is_safetensors(path) and container_of(path):
            raise InputError(
                f"{path} is a PyTorch checkpoint or a pickle. Pass a .safetensors file that qd4v "
                "wrote, or its run. Another program's weights can be given as --backbone."
            ) from None
        raise InputError(
            f"{path} is cut off, damaged or not a safetensors file ({error}). "
            "Download or copy it again."
        ) from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error}.") from None


def is_ours(path: Path) -> bool:
    if not is_safetensors(path):
        return False
    with open_safetensors(path) as file:
        return _KEY in (file.metadata() or {})


def kind_of(path: Path) -> object:
    with open_safetensors(path) as file:
        try:
            return json.loads((file.metadata() or {})[_KEY])["kind"]
        except (ValueError, KeyError, TypeError):
            raise damaged(path, "its header cannot be read") from None


def read_tensors(
    path: Path, kind: str, crc32: Crc32 = zlib.crc32
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors are copies. safetensors' own keep the file mapped into memory, and Windows can
    neither replace nor remove a file that is mapped.
    """
    with open_safetensors(path) as file:
        header = _read_header(path, file.metadata() or {}, kind)
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    if header.pop("crc32", None) != checksum(tensors, header, crc32):
        raise damaged(path, "it does not match its checksum")
    with rebuilding(path, kind):
        return tensors, upgraded_header(header)


def load_strictly(module: nn.Module, tensors: Mapping[str, Tensor], path: Path) -> None:
    """Fill every tensor of a module, or refuse: never a run on partly random weights."""
    if faults := find_faults(module.state_dict(), tensors):
        raise damaged(path, describe_faults(faults))
    module.load_state_dict(tensors)


def find_faults(
    wanted: Mapping[str, Tensor], tensors: Mapping[str, Tensor]
) -> dict[str, list[str]]:
    faults = {
        "missing": [name for name in wanted if name not in tensors],
        "unexpected": [name for name in tensors if name not in wanted],
        "of the wrong shape": [
            name for name in wanted if name in tensors and tensors[name].shape != wanted[name].shape
        ],
        "not finite": [name for name, tensor in tensors.items() if not tensor.isfinite().all()],
    }
    return {fault: names for fault, names in faults.items() if names}


def describe_faults(faults: Mapping[str, list[str]]) -> str:
    return "; ".join(
        f"{len(names)} tensors are {fault}, such as {names[0]}" for fault, names in faults.items()
    )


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
    if version > (newest := FORMATS.get(kind, 1)):
        raise InputError(
            f"{path} has format {version}, and this qd4v reads up to {newest}. Upgrade qd4v."
        )
    return header


def checksum(
    tensors: Mapping[str, Tensor], header: Mapping[str, Any], crc32: Crc32 = zlib.crc32
) -> int:
    # safetensors notices a cut-off file, but not a changed byte.
    value = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    for name in sorted(tensors):
        flat = tensors[name].detach().cpu().contiguous().view(-1)
        value = crc32(flat.view(torch.uint8).numpy().data, value)
    return value
