"""Quantises a graph's large products and convolutions to 8 bits, with ONNX Runtime's quantiser."""

import copy
import logging
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from qd4v_core.exporting.loops import sort_nodes
from qd4v_core.exporting.tracing import Graph

Images = Callable[[], Iterator[np.ndarray]]

_LEAST_CHANNELS = 16  # a layer that reads the image, or gives the classes, stays in float32
_BETWEEN = ("Relu", "Add", "MaxPool")  # are quantised too where they join convolutions


def quantised(whole: Graph, images: Images) -> Graph:
    """`images` gives those on which the activations' ranges are measured."""
    import onnx
    from onnxruntime import quantization

    model = copy.deepcopy(whole.model)
    weights = _weights_of(model.graph)
    layers = [node for node in model.graph.node if _is_large(node, weights)]
    _smooth(model, [node for node in layers if node.op_type == "MatMul"], weights, images)

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.images = images()

        def get_next(self) -> Any:
            return next(({model.graph.input[0].name: x} for x in self.images), None)

    with tempfile.TemporaryDirectory() as folder, _unheard():
        source, target = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantization.quantize_static(
            source,
            target,
            Reader(),
            op_types_to_quantize=["Conv", "MatMul", *_BETWEEN],
            nodes_to_quantize=_with_joins(model.graph, layers),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
        )
        small = onnx.load(target)
    sort_nodes(small.graph)  # the quantiser's own order overlooks what a loop's body reads
    del small.metadata_props[:]  # the quantiser's own, which are not JSON
    return Graph(small)


@contextmanager
def _unheard() -> Iterator[None]:
    """The quantiser gives advice through the root logger, which would get a handler for good."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


def _weights_of(graph: Any) -> dict[str, Any]:
    """By name. The tracer gives a layer that runs twice an alias of its weights, which goes."""
    weights = {own.name: own for own in graph.initializer}
    aliases = [x for x in graph.node if x.op_type == "Identity" and x.input[0] in weights]
    names = {node.output[0]: node.input[0] for node in aliases}
    for node in (node for node in graph.node if node.op_type in ("Conv", "MatMul")):
        node.input[1] = names.get(node.input[1], node.input[1])
    read = {name for node in graph.node for name in node.input}
    for node in (node for node in aliases if node.output[0] not in read):
        graph.node.remove(node)
    return weights


def _is_large(node: Any, weights: dict[str, Any]) -> bool:
    if node.op_type not in ("Conv", "MatMul") or (weight := weights.get(node.input[1])) is None:
        return False
    sides = list(weight.dims)
    if node.op_type == "MatMul":  # a ViT's table of positions is resized by one too
        return weight.data_type == weight.FLOAT and len(sides) == 2 and max(sides) <= 8 * min(sides)
    return min(sides[:2]) >= _LEAST_CHANNELS


def _with_joins(graph: Any, layers: list[Any]) -> list[str]:
    """Their names, and those of the nodes that read only what quantised convolutions give."""
    names, made = [node.name for node in layers], set[str]()
    for node in graph.node:
        if node.op_type in _BETWEEN and made.issuperset(node.input):
            names.append(node.name)
        if node.name in names and node.op_type != "MatMul":
            made.update(node.output)
    return names


def _smooth(model: Any, layers: list[Any], weights: dict[str, Any], images: Images) -> None:
    """A few channels of a transformer are many times as large as the rest, and would leave those no
    bits. As in SmoothQuant (Xiao et al., 2023), each channel's range is shared with its weights.
    """
    from onnx import helper, numpy_helper

    if not layers:
        return
    largest = _largest_inputs(model, layers, images)
    for name, own in largest.items():
        weight = numpy_helper.to_array(weights[name])
        own = own.clip(min=0.01 * np.median(own) + 1e-8)  # these images may not excite a channel
        scale = np.sqrt(own / np.abs(weight).max(axis=1).clip(min=1e-5))
        weights[name].CopyFrom(numpy_helper.from_array(weight * scale[:, None], name))
        model.graph.initializer.append(numpy_helper.from_array(1 / scale, f"{name}/smoothing"))
    chosen = {node.name for node in layers}
    for place, node in reversed(list(enumerate(model.graph.node))):
        if node.name in chosen:
            inputs = [node.input[0], f"{node.input[1]}/smoothing"]
            smoothed = f"{node.name}/smoothed"
            node.input[0] = smoothed
            model.graph.node.insert(place, helper.make_node("Mul", inputs, [smoothed], smoothed))


def _largest_inputs(model: Any, layers: list[Any], images: Images) -> dict[str, np.ndarray]:
    """By a weight's name, the largest magnitude that it meets in each channel."""
    from onnx import TensorProto, helper

    probe, found = copy.deepcopy(model), defaultdict[str, Any](float)
    graph = probe.graph
    del graph.output[:]
    for number, node in enumerate(layers):
        flat, size, largest = (f"{step} {number}" for step in ("flat", "size", "largest"))
        graph.node.append(helper.make_node("Flatten", node.input[:1], [flat], axis=-1))
        graph.node.append(helper.make_node("Abs", [flat], [size]))
        graph.node.append(helper.make_node("ReduceMax", [size], [largest], axes=[0], keepdims=0))
        graph.output.append(helper.make_tensor_value_info(largest, TensorProto.FLOAT, None))
    for outputs in map(Graph(probe), images()):
        for node, own in zip(layers, outputs.values(), strict=True):
            found[node.input[1]] = np.maximum(found[node.input[1]], own)
    return found
