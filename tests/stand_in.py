"""A second device for a machine that has none.

Real meta tensors hold no values, so they stop at the first ``.item()``. Inside `StandIn`, a tensor
that is put on the meta device keeps its values in the CPU's memory, and follows a GPU's rules: it
may not meet a CPU tensor, a CPU generator or NumPy. `waits` lists the calls at which the host
would have waited for a GPU.
"""

from contextlib import ExitStack
from unittest import mock

import torch
from torch import Tensor
from torch.nn.utils import clip_grad
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

from qd4v_core import devices

META = torch.device("meta")
_FUSED_DEVICES = "torch.optim.optimizer._get_fused_kernels_supported_devices"
# These read only the shape or the type of their second tensor, or cross devices on purpose.
_MAY_MIX = {"copy_", "expand_as", "view_as", "reshape_as", "_has_compatible_shallow_copy_type"}
# These read values, or give a tensor whose shape depends on them.
_WAITING = {"item", "tolist", "cpu", "nonzero", "unique", "bincount", "masked_select", "equal"}
_WAITING |= {"__bool__", "__int__", "__float__", "__index__", "new_tensor"}


def _is_away(tensor):
    return not tensor.is_mkldnn and getattr(tensor.untyped_storage(), "away", False)


def _tensors(values):
    return [x for x in tree_flatten(values)[0] if isinstance(x, Tensor)]


def _sent_away(result):
    for tensor in _tensors(result):
        tensor.untyped_storage().away = True
    return result


def _placed(tensor, away):
    if _is_away(tensor) != away:
        tensor = tensor.clone()
    return _sent_away(tensor) if away else tensor


class StandIn(TorchFunctionMode):
    def __enter__(self):
        def on_the_cpu(self, device_type, *args, **kwargs):
            start(self, "cpu", *args, **kwargs)

        def with_values(*args, **kwargs):
            with torch._C.DisableTorchFunction():
                save(*args, **kwargs)

        def by_apparent_device(lists):
            return {(own[0][0][0].device, key[1]): own for key, own in group(lists).items()}

        self.waits, group = [], clip_grad._group_tensors_by_device_and_dtype
        start, save, self.patches = torch.autocast.__init__, torch.save, ExitStack()
        for patch in (
            mock.patch.object(devices, "KINDS", (*devices.KINDS, "meta")),
            mock.patch.object(torch.autocast, "__init__", on_the_cpu),
            mock.patch.object(torch, "save", with_values),
            mock.patch.object(clip_grad, "_group_tensors_by_device_and_dtype", by_apparent_device),
            mock.patch(_FUSED_DEVICES, lambda: ["cpu", "meta"]),
        ):
            self.patches.enter_context(patch)
        return super().__enter__()

    def __exit__(self, *error):
        self.patches.close()
        return super().__exit__(*error)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            return self._attribute(function, args)
        if name in _WAITING and _is_away(args[0]):
            self.waits.append(name)
        if name in ("to", "cpu", "type_as"):
            return self._move(name, args, kwargs)
        given = _tensors((args, kwargs))
        away, asked = any(map(_is_away, given)), kwargs.get("device")
        if asked is not None:
            away, kwargs["device"] = torch.device(asked) == META, "cpu"
        if away and kwargs.get("generator") is not None:
            raise RuntimeError(f"{name} on the device was given the CPU's generator")
        if away and name in ("numpy", "__array__"):
            raise TypeError("NumPy cannot read a tensor on the device")
        if name in ("__getitem__", "__setitem__"):
            return self._index(function, args)
        if asked is not None:
            self.waits += [name] * (away and name in ("tensor", "as_tensor"))
            return _placed(function(*args, **kwargs), away)
        if name in _MAY_MIX:
            return function(*args, **kwargs)
        if away and any(x.ndim and not _is_away(x) for x in given):
            raise RuntimeError(f"{name} was given tensors on two devices")
        if away and name.endswith("_") and not name.endswith("__") and not _is_away(given[0]):
            raise RuntimeError(f"{name} writes from the device into the CPU's tensor")
        result = function(*args, **kwargs)
        return _sent_away(result) if away else result

    def _attribute(self, function, args):
        name = getattr(function.__self__, "__name__", "")
        if function.__name__ == "__get__" and _is_away(args[0]):
            return {"device": META, "is_cpu": False}.get(name, _sent_away(function(*args)))
        return function(*args)

    def _move(self, name, args, kwargs):
        tensor, rest = args[0], args[1:]
        if name == "cpu":
            return _placed(tensor, False)
        if rest and isinstance(rest[0], Tensor):
            return _placed(tensor.to(rest[0].dtype), _is_away(rest[0]))
        copy = kwargs.pop("copy", False)
        device, dtype, queued, layout = torch._C._nn._parse_to(*rest, **kwargs)
        moved = tensor.to(dtype=dtype, memory_format=layout or torch.preserve_format, copy=copy)
        if device is not None and (device == META) != _is_away(tensor) and not queued:
            self.waits.append("to")
        return _placed(moved, _is_away(tensor) if device is None else device == META)

    def _index(self, function, args):
        """Indices may come from the CPU. Values may cross only into a plain slice."""
        away, indices = _is_away(args[0]), [x for x in _tensors(args[1]) if x.ndim]
        crossing = [x for x in _tensors(args[2:]) if x.ndim and _is_away(x) != away]
        if (indices and crossing) or (not away and any(map(_is_away, indices))):
            raise RuntimeError("indexing was given tensors on two devices")
        if away and any(x.dtype == torch.bool or not _is_away(x) for x in indices):
            self.waits.append("indexing")
        result = function(*args)
        return _sent_away(result) if away else result
