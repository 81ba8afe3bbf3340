"""Turns a graph that was traced for the first of some tiles into one that goes through them all."""

import copy
from collections.abc import Iterable
from graphlib import TopologicalSorter
from typing import Any

# A traced module's last outputs: a row for each tile, the first of those, and what it gave.
TILES, TILE, ROWS = MARKS = ("all tiles", "one tile", "found in a tile")
# In place of rows, a tile may give a batch of maps of one size. That loop needs no sequences, which
# several runtimes lack.
MAPS = "maps of a tile"
MAP_MARKS = (TILES, TILE, MAPS)


def looped(flat: Any) -> Any:
    """What lies between `TILE` and `ROWS` or `MAPS` becomes a Loop, and later nodes get all the
    tiles' results, joined along the first axis.
    """
    from onnx import TensorProto, helper

    names = [x.name for x in flat.graph.output]
    if (result := next((x for x in (ROWS, MAPS) if x in names), None)) is None:
        return flat
    graph = (model := copy.deepcopy(flat)).graph
    nodes, outputs = (
        list(graph.node),
        [x for x in graph.output if x.name not in (TILES, TILE, result)],
    )
    makers = {name: index for index, node in enumerate(nodes) for name in node.output}

    def needed_for(names: Iterable[str], given: str) -> set[int]:
        found, waiting = set[int](), list(names)
        while waiting:
            if (name := waiting.pop()) != given and name in makers and makers[name] not in found:
                found.add(makers[name])
                waiting += _reads(nodes[makers[name]])
        return found

    outside = needed_for([TILES, *(x.name for x in outputs)], result)
    inside = needed_for([result], TILE) - outside
    before = outside & needed_for([result], "")
    steps = [copy.deepcopy(nodes[index]) for index in sorted(inside)]
    steps[-1].output[0] = "its result"

    def value(name: str, kind: int, shape: Any = None) -> Any:
        return helper.make_tensor_value_info(name, kind, shape)

    def rows(name: str) -> Any:
        return helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, None)

    def constant(name: str, kind: int, shape: list[int], values: list[Any]) -> Any:
        return node("Constant", [], [name], value=helper.make_tensor("", kind, shape, values))

    node = helper.make_node
    if result == ROWS:
        steps.append(node("SequenceInsert", ["so far", "its result"], ["with those"]))
        carried, given = [rows("so far")], rows("with those")
        first = [node("SequenceEmpty", [], ["no rows"], dtype=TensorProto.FLOAT)]
        last = [node("ConcatFromSequence", ["each tile's"], [ROWS], axis=0)]
    else:
        carried, given, first = [], value("its result", TensorProto.FLOAT, [None] * 4), []
        last = [
            node("Shape", ["each tile's"], ["a map's shape"], start=2),
            constant("any number", TensorProto.INT64, [1], [-1]),
            node("Concat", ["any number", "a map's shape"], ["maps' shape"], axis=0),
            node("Reshape", ["each tile's", "maps' shape"], [MAPS]),
        ]
    # ONNX Runtime rearranges a convolution's weights only if they belong to its own graph.
    read_outside = {name for index in outside for name in _reads(nodes[index])}
    body = helper.make_graph(
        [
            node("Gather", [TILES, "turn"], [TILE]),
            *steps,
            node("Identity", ["going"], ["still going"]),
        ],
        "a tile",
        [value("turn", TensorProto.INT64, []), value("going", TensorProto.BOOL, []), *carried],
        [value("still going", TensorProto.BOOL, []), given],
        [x for x in graph.initializer if x.name not in read_outside],
    )
    loop = [
        node("Shape", [TILES], ["tiles' shape"], end=1),
        node("Squeeze", ["tiles' shape"], ["turns"]),
        constant("always", TensorProto.BOOL, [], [True]),
        *first,
        node(
            "Loop", ["turns", "always", *(x.output[0] for x in first)], ["each tile's"], body=body
        ),
        *last,
    ]
    early, late = ([nodes[index] for index in sorted(own)] for own in (before, outside - before))
    weights = [x for x in graph.initializer if x.name in read_outside]
    whole = helper.make_graph([*early, *loop, *late], graph.name, graph.input, outputs, weights)
    graph.CopyFrom(whole)
    return model


def sort_nodes(graph: Any) -> None:
    """In place, so that each comes after all that it or its subgraphs read."""
    nodes = [copy.deepcopy(node) for node in graph.node]
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = {i: [makers[x] for x in _reads(node) if x in makers] for i, node in enumerate(nodes)}
    del graph.node[:]
    graph.node.extend(nodes[index] for index in TopologicalSorter(needs).static_order())


def _reads(node: Any) -> list[str]:
    """With what its own subgraphs read."""
    inner = (own for attribute in node.attribute for own in attribute.g.node)
    return [*node.input, *(name for own in inner for name in _reads(own))]
