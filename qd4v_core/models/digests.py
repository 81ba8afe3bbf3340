"""Hashes of tensors, layers and code, from which the keys of cached features are made."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

import timm
import torch
import xxhash
from torch import Tensor, nn

from qd4v_core import __version__, models
from qd4v_core.devices import runtime_asked, uses_openvino
from qd4v_core.storage.feature_store import KEY_LENGTH

_version_of = cache(version)


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:KEY_LENGTH]


def digest_of(tensor: Tensor) -> str:
    values = tensor.movedim(1, -1) if tensor.ndim == 4 else tensor  # as images lie in memory
    flat = values.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return key_of(xxhash.xxh3_128_hexdigest(flat.numpy().data), tuple(tensor.shape), tensor.dtype)


def digest_of_module(module: nn.Module) -> str:
    """Of its layers' types, settings and weights, whatever those layers are called."""
    layers = [(type(layer).__name__, _settings(layer)) for layer in module.modules()]
    return key_of(layers, *map(digest_of, module.state_dict().values()))


def digest_of_code(*modules: ModuleType) -> str:
    """Of the source of modules and whole packages, which may change while the version does not."""
    files: list[Path] = []
    for module in modules:
        path = Path(str(module.__file__))
        files += sorted(path.parent.rglob("*.py")) if path.stem == "__init__" else [path]
    # An editor's hidden lock file may be a link to nowhere.
    return key_of(*(file.read_bytes() for file in files if not file.name.startswith(".")))


def made_by(device: torch.device, dtype: torch.dtype) -> str:
    """The code that runs the layers, and what may make it round in another way."""
    runtimes = [
        _version_of("openvino") if uses_openvino(device, x) else "torch"
        for x in (dtype, torch.int8)
    ]
    return f"{_CODE} {device.type} {runtime_asked()} {runtimes} {dtype}"


def _settings(layer: nn.Module) -> list[tuple[str, object]]:
    """Such as a convolution's dilation, or the scale of a resizing."""
    own = sorted(vars(layer).items())
    return [(k, x) for k, x in own if k != "training" and not k.startswith("_") and _is_plain(x)]


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)


# Taken on import, so that it describes the code that runs, even if a file is edited meanwhile.
_CODE = key_of(__version__, digest_of_code(models), torch.__version__, timm.__version__)
