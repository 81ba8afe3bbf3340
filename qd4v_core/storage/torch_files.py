"""Reads ``.pth`` and ``.pkl`` files without running their code, and says why when it cannot."""

import io
import struct
import tarfile
import warnings
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, Literal

import torch
from torch import Tensor

from qd4v_core.errors import InputError
from qd4v_core.shrinking import raise_if_out_of_memory
from qd4v_core.storage.pickles import AsksForCodeError, interpret, unpickle

# torch.save has written a tar archive, then a stream of pickles, and since torch 1.6 a zip archive.
Container = Literal["tar", "pickles", "zip"]
_STREAM_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES = {
    **{"Double": torch.float64, "Float": torch.float32, "Half": torch.float16},
    **{"BFloat16": torch.bfloat16, "Long": torch.int64, "Int": torch.int32, "Short": torch.int16},
    **{"Char": torch.int8, "Byte": torch.uint8, "Bool": torch.bool},
}


def container_of(path: Path) -> Container | None:
    with path.open("rb") as file:
        start = file.read(tarfile.BLOCKSIZE)
    with suppress(tarfile.TarError):
        tarfile.TarInfo.frombuf(start, "utf-8", "replace")
        return "tar"
    if start.startswith((b"\x80", b"(d", b"}q")):  # protocols 2 and later, 0, and 1
        return "pickles"
    return "zip" if start.startswith(b"PK\x03\x04") or zipfile.is_zipfile(path) else None


def check_archive(path: Path) -> None:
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
    if container == "zip":
        check_archive(path)
        # This knows every kind of tensor, but refuses the objects that often lie beside them.
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True)
    try:
        with path.open("rb") as file:
            return {"tar": _read_tar, "pickles": _read_pickles, "zip": _read_zip}[container](file)
    except AsksForCodeError as error:
        raise InputError(
            f"{path} asks for {error}, so loading it could run code. If you trust it, "
            "load it yourself and save its state dict alone."
        ) from None
    except Exception as error:  # a damaged pickle can raise anything
        raise_if_out_of_memory(error, path)
        raise _unreadable(path) from None


def _unreadable(path: Path) -> InputError:
    with path.open("rb") as file:
        if file.read(20).startswith(b"version https://git"):
            return InputError(f"{path} is a Git LFS pointer. Fetch its weights with git lfs pull.")
    return InputError(
        f"{path} is cut off, damaged, or not a file of weights. Download or copy it again."
    )


def _read_zip(file: IO[bytes]) -> Any:
    with zipfile.ZipFile(file) as archive:
        top = archive.namelist()[0].partition("/")[0]

        @cache
        def storage_of(reference: tuple[Any, ...]) -> Tensor:
            _, kind, key, *_ = reference
            return _flat(archive.read(f"{top}/data/{key}"), kind)

        saved = unpickle(io.BytesIO(archive.read(f"{top}/data.pkl")), tuple)
        return interpret(saved, storage_of)


def _read_pickles(file: IO[bytes]) -> Any:
    """A lone pickle, as Detectron2's are, or torch's stream."""
    first = unpickle(file)
    if first == _STREAM_MAGIC:
        return interpret(*_read_stream(file))

    def storage_of(data: bytes) -> Tensor:  # pickled outside torch.save, it is a whole stream
        inner = io.BytesIO(data)
        unpickle(inner)
        reference, find = _read_stream(inner)
        return find(reference)

    return interpret(first, storage_of)


def _read_stream(file: IO[bytes]) -> tuple[Any, Callable[[Any], Tensor]]:
    """After the magic number come a version, the machine, the object, and then its storages."""
    kinds = {}

    def note(reference: tuple[Any, ...]) -> tuple[Any, ...]:
        kinds[reference[2]] = reference[1]
        return reference

    saved = [unpickle(file, note) for _ in range(3)][-1]
    storages = {key: _read_storage(file, kinds[key]) for key in unpickle(file)}

    def storage_of(reference: tuple[Any, ...]) -> Tensor:
        _, _, key, _, count, view = reference
        if len(storages[key]) != count:
            raise ValueError("a storage has the wrong size")
        return storages[key] if view is None else _view(storages[key], *view[1:])

    return saved, storage_of


def _read_tar(file: IO[bytes]) -> Any:
    """The storages, the tensors that look into them, and the object are a member each."""
    with tarfile.open(fileobj=file, mode="r:") as archive:
        members: Any = map(archive.extractfile, ("storages", "tensors", "pickle"))
        data, layouts, saved = (io.BytesIO(member.read()) for member in members)
    storages, tensors = {}, {}
    for _ in range(unpickle(data)):
        key, _, kind = unpickle(data)
        storages[key] = _read_storage(data, kind)
    for key, root, offset, count in unpickle(data):
        storages[key] = _view(storages[root], offset, count)
    for _ in range(unpickle(layouts)):
        key, storage, _ = unpickle(layouts)
        (axes,) = struct.unpack("<i4x", layouts.read(8))
        *numbers, offset = struct.unpack(f"<{2 * axes + 1}q", layouts.read(16 * axes + 8))
        tensors[key] = storages[storage].as_strided(numbers[:axes], numbers[axes:], offset)
    return interpret(unpickle(saved, lambda key: tensors[int(key)]), storages.__getitem__)


def _read_storage(file: IO[bytes], kind: Any) -> Tensor:
    (count,) = struct.unpack("<Q", file.read(8))
    storage = _flat(file.read(count * _flat(b"", kind).element_size()), kind)
    if len(storage) != count:
        raise EOFError
    return storage


def _view(storage: Tensor, offset: int, count: int) -> Tensor:
    """A copy, because ``as_strided`` counts its offset from the start of the memory."""
    return storage[offset : offset + count].clone()


def _flat(data: bytes, kind: Any) -> Tensor:
    dtype = _DTYPES.get(kind.name.removesuffix("Storage"), torch.uint8)
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
