"""Traces a module to ONNX so that it takes images of any size, and runs the result."""

import importlib
import inspect
import io
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qd4v_core.errors import InputError, MissingFrameworkError
from qd4v_core.exporting.loops import looped
from qd4v_core.shrinking import is_out_of_memory
from qd4v_dense.pixels.grids import average_on_grid

_OPSET = 17  # the newest that torch 2.1 writes


def require_onnx() -> None:
    for name in ("onnx", "onnxruntime"):
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise MissingFrameworkError(
                f"{name} cannot be imported ({error}). In the checkout, run `make env`, or "
                '`pip install ".[export]"`.'
            ) from None


class Graph:
    """An ONNX model, which runs on the CPU when it is called. `model` is as it was traced, and
    `whole` has its loop over tiles, if it needs one.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.whole = model, looped(model)

    @cached_property
    def _session(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # torch runs in turn
        content = self.whole.SerializeToString()
        return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])

    def __call__(self, value: np.ndarray) -> dict[str, np.ndarray]:
        try:
            found = self._session.run(None, {self.model.graph.input[0].name: value})
        except Exception as error:  # its exceptions share no other base
            raise InputError(
                f"ONNX Runtime cannot run the exported model ({str(error)[:300]}). Use "
                "`qd4v predict`."
            ) from None
        return {own.name: x for own, x in zip(self.whole.graph.output, found, strict=True)}

    def as_bytes(self, metadata: Mapping[str, str]) -> bytes:
        import onnx

        onnx.helper.set_model_props(self.whole, dict(metadata))
        return self.whole.SerializeToString()


class _PoolByProducts(nn.Module):
    def __init__(self, size: Any) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return average_on_grid(x, self.size)


def trace_graph(module: nn.Module, example: Tensor, axes: Mapping[str, Mapping[int, str]]) -> Graph:
    """`axes` names the input and then the outputs, with their free axes. `module` is changed."""
    import onnx

    for parent in list(module.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.AdaptiveAvgPool2d) and child.output_size not in (1, (1, 1)):
                setattr(parent, name, _PoolByProducts(child.output_size))
    first, *others = axes
    options: dict[str, Any] = {"input_names": [first], "output_names": others, "dynamic_axes": axes}
    if "dynamo" in inspect.signature(torch.onnx.export).parameters:
        options["dynamo"] = False  # the tracer is the one exporter that both stacks have
    file: Any = io.BytesIO()
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            module = module.eval().to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
            torch.onnx.export(module, (example,), file, opset_version=_OPSET, **options)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0][:300]
        raise InputError(f"The model cannot be exported ({cause}). Use `qd4v predict`.") from None

    return Graph(onnx.load_from_string(file.getvalue()))
