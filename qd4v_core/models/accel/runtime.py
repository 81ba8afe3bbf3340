"""Turns a torch module into an OpenVINO program, and runs that on tensors of any size."""

from __future__ import annotations

import ctypes
import linecache
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from qd4v_core.models.accel.int8 import LEVELS
from qd4v_core.parallel.lanes import lanes_now, rest_idle_threads

# Of each program: its graph as XML, and its weights. Both are bytes, as the feature cache takes.
Program = dict[str, Tensor]

_TELEMETRY = "openvino_telemetry"
_SMALL_BYTES = 32 << 20
_KERNELS_KEPT = 64  # by one program, over all the shapes that it has run on
_all_compiled: WeakSet[Any] = WeakSet()


class NotConverted(Exception):
    """OpenVINO cannot compute what the module does. The message says why."""


@cache
def _openvino() -> Any:
    """As it is imported, OpenVINO reports to its makers, unless its telemetry cannot be found."""
    hidden = _TELEMETRY not in sys.modules
    if hidden:
        sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        import openvino
        import openvino.frontend.pytorch.ts_decoder
    finally:
        if hidden:
            del sys.modules[_TELEMETRY]
    return openvino


@cache
def _core() -> Any:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_keep_for_ever)
    return _openvino().Core()


def _keep_for_ever() -> None:
    """A forked child has none of OpenVINO's threads, so it would hang as it freed their owners."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([_core(), *_all_compiled]))


def _inward(x: Tensor) -> Tensor:
    """Maps cross between the two libraries with their channels last, as both keep them."""
    return x.permute(0, 2, 3, 1) if x.dim() == 4 else x


def _outward(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2) if x.dim() == 4 else x


class _Traced(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.dtype = next(module.parameters()).dtype

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        found = self.module(*(_outward(x.to(self.dtype)) for x in inputs))
        outputs = found if isinstance(found, tuple) else [found]
        return tuple(_inward(x).to(inputs[0].dtype) for x in outputs)


def convert(module: nn.Module, examples: Sequence[Sequence[Tensor]]) -> Program:
    """`examples` are the inputs of several calls. Axes on which they differ may have any length.

    ``openvino.convert_model`` does the same, but reports each call if the program has imported
    OpenVINO by itself.
    """
    ov = _openvino()
    calls = [tuple(_inward(x).contiguous() for x in inputs) for inputs in examples]
    try:
        traced = _trace(_Traced(module).eval(), calls[0])
        # Shared, a bfloat16 weight that is not contiguous would be read after it is freed.
        decoder = ov.frontend.pytorch.ts_decoder.TorchScriptPythonDecoder(
            traced, example_input=calls[0], shared_memory=False, skip_freeze=True
        )
        frontend = ov.frontend.FrontEndManager().load_by_framework("pytorch")
        model = frontend.convert(frontend.load(decoder))
        for parameter, *given in zip(model.get_parameters(), *calls, strict=True):
            axes = zip(*(x.shape for x in given), strict=True)
            shape = [lengths[0] if len(set(lengths)) == 1 else -1 for lengths in axes]
            parameter.set_partial_shape(ov.PartialShape(shape))
            parameter.set_element_type(_type_of(given[0].dtype))
        _fix_int8_ranges(model)
        model.validate_nodes_and_infer_types()
    except MemoryError:
        raise
    except Exception as error:  # its front end's exceptions share no other base
        raise NotConverted(str(error).strip().partition("\n")[0]) from error
    with tempfile.TemporaryDirectory() as folder:
        ov.save_model(model, Path(folder, "program.xml"), compress_to_fp16=False)
        return {
            part: torch.from_numpy(np.fromfile(Path(folder, f"program.{part}"), np.uint8))
            for part in ("xml", "bin")
        }


def _fix_int8_ranges(model: Any) -> None:
    """The front end computes each range by a few nodes, and only a constant one becomes int8."""
    for node in model.get_ops():
        if node.get_type_name() == "FakeQuantize":
            for port, value in zip(node.inputs()[1:], (0, LEVELS, 0, LEVELS), strict=True):
                constant = _openvino().opset13.constant(np.float32(value))
                port.replace_source_output(constant.output(0))


def _trace(module: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
    """The tracer warns when Python reads a size, and the trace may then suit that size alone."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        traced = torch.jit.trace(module, inputs, check_trace=False)
    for warning in caught:
        if warning.category is torch.jit.TracerWarning and not _is_harmless(warning):
            raise NotConverted(f"{Path(warning.filename).name} depends on the size of its input")
    return traced


def _is_harmless(warning: warnings.WarningMessage) -> bool:
    """timm checks sizes by ``torch._assert``, and puts them in its messages."""
    formats = "__format__" in linecache.getline(warning.filename, warning.lineno)
    return formats or warning.filename == torch.__file__


def _type_of(dtype: torch.dtype) -> Any:
    types = _openvino().Type
    return types.bf16 if dtype == torch.bfloat16 else types.f32


class Converted(nn.Module):
    """Stands in for the module that gave the program. Threads may share it.

    One compiled program takes every shape, so an image's maps never depend on the images before.
    """

    def __init__(self, program: Program, dtype: torch.dtype) -> None:
        super().__init__()
        self._program = program
        self._dtype = dtype
        self._compiled: dict[tuple[int, int], Any] = {}
        self._lock = threading.Lock()

    def forward(self, *inputs: Tensor) -> Any:
        ov = _openvino()
        request = self._for_this_thread().create_infer_request()
        shared = [_inward(x).to(self._dtype).contiguous() for x in inputs]
        for index, x in enumerate(shared):
            memory = x.detach().view(-1).view(torch.uint8).numpy()
            request.set_input_tensor(index, ov.Tensor(memory, x.shape, _type_of(x.dtype)))
        rest_idle_threads()
        # A plain call would run in the caller's thread, where two callers may meet on one stream.
        request.start_async()
        request.wait()
        found = [_outward(self._as_torch(x)) for x in request.output_tensors]
        return found[0] if len(found) == 1 else tuple(found)

    def _as_torch(self, tensor: Any) -> Tensor:
        """The request is used once, so its output needs no copy."""
        return torch.from_numpy(tensor.data).view(self._dtype)

    def _for_this_thread(self) -> Any:
        """A program is compiled for a layout of threads. A small one also keeps the layout before,
        without its working memory, as a run goes back and forth between one image and lanes.
        """
        layout = (lanes_now(), torch.get_num_threads())
        with self._lock:
            latest = next(reversed(self._compiled), None)
            if latest != layout:
                kept = {}
                if latest and self._program["bin"].numel() <= _SMALL_BYTES:
                    kept[latest] = self._compiled[latest]
                    with suppress(RuntimeError):  # another thread is still using it
                        kept[latest].release_memory()
                compiled = self._compiled.get(layout)
                self._compiled = kept
                self._compiled[layout] = compiled or self._compile(*layout)
            return self._compiled[layout]

    def _compile(self, streams: int, threads: int) -> Any:
        graph = self._program["xml"].numpy().tobytes()
        weights = _openvino().Tensor(self._program["bin"].numpy(), shared_memory=True)
        settings = {
            "INFERENCE_PRECISION_HINT": _type_of(self._dtype),
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": streams * threads,
            "ENABLE_CPU_PINNING": False,  # or all of a machine's processes take the same cores
            "CPU_RUNTIME_CACHE_CAPACITY": _KERNELS_KEPT,
        }
        compiled = _core().compile_model(_core().read_model(graph, weights), "CPU", settings)
        _all_compiled.add(compiled)
        return compiled
