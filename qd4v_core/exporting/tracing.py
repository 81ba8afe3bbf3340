"""Traces a module to ONNX so that it takes images of any size, and runs the result."""

import inspect
import io
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qd4v_core.errors import InputError
from qd4v_core.exporting.loops import looped
from qd4v_core.exporting.runtime import Outputs, open_session, run_session
from qd4v_core.models.grid_pooling import average_on_grid
from qd4v_core.shrinking import is_out_of_memory

_OPSET = 17  # the newest that torch 2.1 writes


class Graph:
    """An ONNX model, which runs on the CPU when it is called. `model` is as it was traced, and
    `whole` has its loop over tiles, if it needs one.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.whole = model, looped(model)

    @cached_property
    def _session(self) -> Any:
        return open_session(self.whole.SerializeToString())

    def __call__(self, value: np.ndarray) -> Outputs:
        try:
            return run_session(self._session, value)
        except Exception as error:  # its exceptions share no other base
            raise InputError(
                f"ONNX Runtime cannot run the exported model ({str(error)[:300]}). Use "
                "`qd4v predict`."
            ) from None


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
