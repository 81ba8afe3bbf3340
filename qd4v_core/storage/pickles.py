"""Stand-ins for the objects that lie beside weights, and a restricted unpickler that uses them.

Nothing that a file names is imported: a name gives a stand-in or a tensor, or is refused.
"""

import pickle
from collections import OrderedDict
from typing import IO, Any

import numpy as np
import torch


class _Skipped:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass

    def __call__(self, *_: object) -> None:
        raise pickle.UnpicklingError("Trying to call an unrecognized function")


class _AsDict:
    def __new__(cls, *_: object) -> Any:
        return OrderedDict()  # torch's loader sets items only in its own kinds of dict


def _names(modules: str, names: str) -> list[str]:
    return [f"{module}.{name}" for module in modules.split() for name in names.split()]


_ARRAYS = "numpy.core.multiarray numpy._core.multiarray"
_DICTS = [
    "collections.defaultdict",
    "easydict.EasyDict",
    *_names("mmengine.config.config mmcv.utils.config", "ConfigDict"),
    *_names("yacs.config fvcore.common.config detectron2.config.config", "CfgNode"),
    *_names("lightning.fabric.utilities.data lightning_fabric.utilities.data", "AttributeDict"),
    "pytorch_lightning.utilities.parsing.AttributeDict",
]
_OTHERS = [
    "argparse.Namespace",
    "types.SimpleNamespace",
    "typing.Any",
    "torch.torch_version.TorchVersion",
    "mmengine.logging.history_buffer.HistoryBuffer",
    *_names("mmengine.config.config mmcv.utils.config", "Config"),
    *_names("builtins", "getattr object dict list tuple frozenset range slice"),
    *_names("builtins", "int long float bool str unicode bytes"),
    *_names("numpy", "dtype ndarray"),
    *_names(_ARRAYS, "_reconstruct scalar"),
    *_names("pathlib pathlib._local", "PosixPath WindowsPath PurePosixPath PureWindowsPath"),
    *_names("datetime", "date datetime timedelta timezone"),
    "omegaconf.dictconfig.DictConfig",
    "omegaconf.listconfig.ListConfig",
    *_names("omegaconf.base", "ContainerMetadata Metadata"),
    *_names("omegaconf.nodes", "AnyNode BooleanNode FloatNode IntegerNode StringNode"),
]
STAND_INS: dict[str, type] = dict.fromkeys(_DICTS, _AsDict) | dict.fromkeys(_OTHERS, _Skipped)


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]


class _Array(_Skipped):
    """NumPy's own unpickling would trust the file's description of the memory."""

    tensor: torch.Tensor | None = None

    def __setstate__(self, state: Any) -> None:
        shape, dtype, by_columns, data = state[-4:]
        self.tensor = _tensor(data, dtype, shape, "F" if by_columns else "C")


def _tensor(data: Any, dtype: _Dtype, shape: Any, order: Any, axes: Any = None) -> Any:
    """None unless it has floats. With `axes`, the array is a transposed view of the data."""
    if dtype.code not in ("f2", "f4", "f8"):
        return None
    if isinstance(data, str):
        data = data.encode("latin1")
    values = np.frombuffer(data, dtype.byte_order + dtype.code)
    values = values.reshape(shape).transpose(axes) if axes else values.reshape(shape, order=order)
    return torch.from_numpy(values.astype(dtype.code, order="C"))


def _text(text: str = "", *_: object) -> str:
    """Before protocol 3, bytes are pickled as a call that encodes this text."""
    return text


_IN_A_PICKLE: dict[str, Any] = {
    **STAND_INS,
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
    **dict.fromkeys(["builtins.set", "collections.Counter"], _Skipped),
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    **{str(x): x for x in (torch.float16, torch.bfloat16, torch.float32, torch.float64)},
    "builtins.bytes": _text,
    "_codecs.encode": _text,
    "numpy.dtype": _Dtype,
    **dict.fromkeys(_names(_ARRAYS, "_reconstruct"), _Array),
    **dict.fromkeys(_names("numpy.core.numeric numpy._core.numeric", "_frombuffer"), _tensor),
}


class Unpickler(pickle.Unpickler):
    """With `load`, it makes this module a ``pickle_module`` for ``torch.load``."""

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module.replace('__builtin__', 'builtins')}.{name}"
        if full_name not in _IN_A_PICKLE:
            raise pickle.UnpicklingError(f"Unsupported class {full_name}")
        return _IN_A_PICKLE[full_name]


def load(file: IO[bytes], **_: object) -> Any:
    """The arrays of floats in its dicts become tensors."""
    # Python 2 wrote an array's bytes as text.
    return _with_tensors(Unpickler(file, encoding="latin1").load())


def _with_tensors(value: Any, depth: int = 10) -> Any:
    if isinstance(value, dict) and depth:
        return {key: _with_tensors(item, depth - 1) for key, item in value.items()}
    return value.tensor if isinstance(value, _Array) else value
