"""Traces a module to ONNX so that it takes images of any size, and runs the result."""

import importlib
import inspect
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qd4v_pretrain.core.errors import InputError, MissingFrameworkError

_OPSET = 17  # the newest that torch 2.1 writes
_OPSET_WITH_ANTIALIAS = 18


def require_onnx() -> None:
    for name in ("onnx", "onnxruntime"):
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise MissingFrameworkError(
                f"{name} cannot be imported ({error}). In the checkout, run `make env`, or "
                '`pip install ".[export]"`.'
            ) from None


class _PoolByProducts(nn.Module):
    """Adaptive average pooling, for which ONNX has no operator where the input's size is free."""

    def __init__(self, size: Any) -> None:
        super().__init__()
        self.size = (size, size) if isinstance(size, int) else size

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = (self._bins(*sides) for sides in zip(self.size, x.shape[-2:], strict=True))
        return rows @ x @ columns.transpose(0, 1)

    @staticmethod
    def _bins(count: int, length: int) -> Tensor:
        """(count, length). A pixel is in every bin that it overlaps."""
        pixel, number = torch.arange(length), torch.arange(count)[:, None]
        inside = ((pixel + 1) * count > number * length) & (pixel * count < (number + 1) * length)
        return inside.float() / inside.float().sum(dim=1, keepdim=True)


def trace_graph(
    module: nn.Module,
    example: Tensor,
    axes: Mapping[str, Mapping[int, str]],
    *,
    antialias_first: bool,
    metadata: Mapping[str, str],
) -> bytes:
    """`axes` names the input and then the outputs, with their free axes. `module` is changed.

    torch cannot trace antialiasing, so `antialias_first` turns it on in the graph's first Resize.
    """
    import onnx

    for parent in list(module.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.AdaptiveAvgPool2d):
                setattr(parent, name, _PoolByProducts(child.output_size))
    first, *others = axes
    options: dict[str, Any] = {"input_names": [first], "output_names": others, "dynamic_axes": axes}
    if "dynamo" in inspect.signature(torch.onnx.export).parameters:
        options["dynamo"] = False  # the tracer is the one exporter that both stacks have
    file: Any = io.BytesIO()
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            torch.onnx.export(module.eval(), (example,), file, opset_version=_OPSET, **options)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0][:300]
        raise InputError(f"The model cannot be exported ({cause}). Use `qd4v predict`.") from None

    graph = onnx.load_from_string(file.getvalue())
    if antialias_first:
        graph = onnx.version_converter.convert_version(graph, _OPSET_WITH_ANTIALIAS)
        node = next(node for node in graph.graph.node if node.op_type == "Resize")
        node.attribute.append(onnx.helper.make_attribute("antialias", 1))
    onnx.helper.set_model_props(graph, dict(metadata))
    return graph.SerializeToString()


def run_graph(graph: bytes, inputs: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
        for value in inputs:
            yield session.run(None, {session.get_inputs()[0].name: value})
    except Exception as error:  # its exceptions share no other base
        raise InputError(
            f"ONNX Runtime cannot run the exported model ({str(error)[:300]}). Use `qd4v predict`."
        ) from None
