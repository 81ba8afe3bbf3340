"""Reads ``.pth`` and ``.pkl`` files without running their code, and says why when it cannot."""

import pickle
import re
import tarfile
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch

from qd4v_core.errors import InputError
from qd4v_core.shrinking import raise_if_out_of_memory
from qd4v_core.storage import pickles

# torch.save has written a tar archive, then a stream of pickles, and since torch 1.6 a zip archive.
Container = Literal["tar", "stream", "zip", "pickle"]
_STREAM_START = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)
_REFUSED_NAME = re.compile(r"(?:GLOBAL|Unsupported class) ([\w.]+)|unrecognized function")
_SAVE_AGAIN = "If you trust it, load it yourself and save its state dict alone, with torch.save."


def container_of(path: Path) -> Container | None:
    with path.open("rb") as file:
        start = file.read(tarfile.BLOCKSIZE)
    with suppress(tarfile.TarError):
        tarfile.TarInfo.frombuf(start, "utf-8", "replace")
        return "tar"
    if start.startswith(_STREAM_START):
        return "stream"
    if start.startswith((b"\x80", b"(d", b"}q")):  # protocols 2 and later, 0, and 1
        return "pickle"
    return "zip" if start.startswith(b"PK\x03\x04") or zipfile.is_zipfile(path) else None


def _check_archive(path: Path) -> None:
    """A zip archive has a checksum for each tensor, which ``torch.load`` does not look at."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
            # torch can be told to write no checksums, and then writes zeros.
            changed = any(entry.CRC for entry in archive.infolist()) and archive.testzip()
    except Exception as error:  # a damaged archive can raise nearly anything
        raise_if_out_of_memory(error, path)
        raise _unreadable(path) from None
    if changed:
        raise InputError(
            f"{path} is damaged: its part {changed} does not match its checksum. "
            "Download or copy it again, or repeat the run that made it."
        )
    if "constants.pkl" in names:
        raise InputError(
            f"{path} is a TorchScript program, so loading it could run code. If you trust it, "
            "load it with torch.jit.load and save its state dict alone."
        )
    if "data.pkl" not in names:
        raise InputError(
            f"{path} is a zip archive that torch.save did not write. If it holds a file of "
            "weights, unpack it and pass that file."
        )


def read_torch_file(path: Path) -> Any:
    """What was saved, at least as far as it is dicts, tensors and plain values."""
    container = container_of(path)
    if container is None:
        raise _unreadable(path)
    if container == "tar":  # before 2.6, torch would run its code in spite of weights_only
        raise InputError(
            f"{path} is a tar archive, as torch 0.1 wrote, so loading it could run code. "
            f"{_SAVE_AGAIN} For torchvision's weights, pass a timm name such as resnet50.tv_in1k."
        )
    if container == "zip":
        _check_archive(path)
    try:
        saved = _load(path, container)
    except Exception as error:  # a damaged pickle can raise anything
        raise_if_out_of_memory(error, path)
        if refused := _REFUSED_NAME.search(str(error)):
            asked = refused[1] or "a call of a method"
            raise InputError(
                f"{path} asks for {asked}, so loading it could run code. {_SAVE_AGAIN}"
            ) from None
        if container == "zip":  # whose checksums are right
            raise _unsupported(path) from None
        raise _unreadable(path) from None
    if container == "pickle" and not isinstance(saved, dict):
        raise _unsupported(path)
    return saved


def _load(path: Path, container: Container) -> Any:
    if container == "pickle":  # as Detectron2's are
        with path.open("rb") as file:
            return pickles.load(file)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if torch.__version__ < "2.6":  # whose own safe loader takes no stand-ins
            return torch.load(path, map_location="cpu", pickle_module=pickles)
        named: Any = [(stand_in, name) for name, stand_in in pickles.STAND_INS.items()]
        with torch.serialization.safe_globals(named):
            return torch.load(path, map_location="cpu", weights_only=True)


def _unsupported(path: Path) -> InputError:
    return InputError(
        f"{path} holds objects that torch's safe loader cannot read, or was saved with a "
        f"pickle_protocol other than 2. {_SAVE_AGAIN}"
    )


def _unreadable(path: Path) -> InputError:
    with path.open("rb") as file:
        if file.read(20).startswith(b"version https://git"):
            return InputError(f"{path} is a Git LFS pointer. Fetch its weights with git lfs pull.")
    return InputError(
        f"{path} is cut off, damaged, or not a file of weights. Download or copy it again."
    )
