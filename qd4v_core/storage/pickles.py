"""Finds the tensors in a pickle without importing or calling anything that the pickle names.

Each call that the pickle asks for is only written down, as a `_Call`. Those that stand for tensors,
arrays and dicts are then interpreted here, and the rest are dropped.
"""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import torch

# What training programs save beside their weights. Anything else is refused, though it would not
# run either: a file that asks for it is a program or a whole model, and not a state dict.
_DATA = re.compile(
    r"""
      torch(\.cuda|\.storage)?\.\w*(Storage|Tensor) | torch\.storage\._load_from_bytes
    | torch\.(Size|device|bool|b?float\d+|u?int\d+) | torch\._(utils|tensor)\._rebuild_\w+
    | torch\.nn\.parameter\.Parameter | torch\.torch_version\.TorchVersion
    | numpy\.(dtype|ndarray) | numpy\._?core\.\w+\.(_reconstruct|scalar|_frombuffer)
    | collections\.(OrderedDict|defaultdict|Counter|deque) | _codecs\.encode
    | (builtins|__builtin__)\.(getattr|object|dict|list|tuple|(frozen)?set|x?range|slice)
    | (builtins|__builtin__)\.(int|long|float|complex|bool|str|unicode|bytes|bytearray)
    | copy_?reg\._reconstructor | typing\.Any | argparse\.Namespace | types\.SimpleNamespace
    | pathlib\.(_local\.)?\w*Path | datetime\.\w+ | easydict\.EasyDict
    | mmengine\.logging\.history_buffer\.HistoryBuffer(\.\w+)?
    | (mmengine\.config|mmcv\.utils)\.config\.Config(Dict)?
    | (yacs|fvcore\.common|detectron2\.config)\.config\.CfgNode
    | omegaconf\.(base|nodes|dictconfig|listconfig)\.[A-Z]\w+
    """,
    re.VERBOSE,
)


class AsksForCodeError(pickle.UnpicklingError):
    """Its message is the name that the pickle asks for."""


class _Call:
    name: str
    arguments: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> _Call:
        call = super().__new__(cls)
        call.arguments, call.state, call.entries = arguments, None, {}
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, _: Any) -> None:
        """A list's items are dropped, since weights are kept in dicts."""

    def __call__(self, *_: Any) -> None:
        raise AsksForCodeError(f"a call of what {self.name} gives")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Call]:
        if not _DATA.fullmatch(f"{module}.{name}"):
            raise AsksForCodeError(f"{module}.{name}")
        return type("Call", (_Call,), {"name": name})


def unpickle(file: IO[bytes], persistent_load: Callable[[Any], Any] | None = None) -> Any:
    """The file's next pickle. A class in it has only a `name`. Pass the result to `interpret`."""
    unpickler: Any = _Unpickler(file, encoding="latin1")  # Python 2 wrote arrays' bytes as text
    if persistent_load is not None:
        unpickler.persistent_load = persistent_load
    return unpickler.load()


def interpret(value: Any, storage_of: Callable[[Any], torch.Tensor], depth: int = 10) -> Any:
    """As nested dicts of tensors and plain values, with None for any other object.

    `storage_of` gives a storage's flat tensor, from what `persistent_load` gave for it or from the
    bytes that were pickled in its place.
    """

    def inner(item: Any) -> Any:
        return interpret(item, storage_of, depth - 1) if depth else None

    if isinstance(value, dict):
        return {key: inner(item) for key, item in value.items()}
    if not isinstance(value, _Call):
        return value
    name, arguments = value.name, value.arguments
    if name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
        storage, offset, size, stride = arguments[:4]
        source = _bytes(storage.arguments[0]) if isinstance(storage, _Call) else storage
        return storage_of(source).as_strided(size, stride, offset)
    if name.startswith("_rebuild_parameter") or name == "Parameter":
        return inner((arguments or value.state)[0])
    if name == "_reconstruct":
        shape, dtype, by_columns, data = value.state[-4:]
        return _array(data, dtype, shape, "F" if by_columns else "C")
    if name == "_frombuffer":
        data, dtype, shape, order = arguments[:4]
        if order != "K":
            return _array(data, dtype, shape, order)
        stored = _array(data, dtype, shape, "C")  # a recent NumPy keeps a transposed array's layout
        return stored if stored is None else stored.permute(arguments[4]).contiguous()
    if name == "OrderedDict" and arguments:  # as Python 2 wrote it
        return inner(dict(arguments[0]))
    return inner(value.entries) if value.entries else None


def _array(data: Any, dtype: _Call, shape: Any, order: Any) -> torch.Tensor | None:
    code, byte_order = dtype.arguments[0], dtype.state[1]
    if code not in ("f2", "f4", "f8") or order not in ("C", "F"):
        return None
    values = np.frombuffer(_bytes(data), byte_order + code).reshape(shape, order=order)
    return torch.from_numpy(values.astype(code, order="C"))


def _bytes(data: Any) -> bytes:
    if isinstance(data, _Call):  # before protocol 3, bytes are a call that encodes a text
        data = data.arguments[0] if data.arguments else b""
    return data.encode("latin1") if isinstance(data, str) else bytes(memoryview(data))
