"""Turns a graph that was traced for the first of some tiles into one that goes through them all."""

import copy
from collections.abc import Iterable
from typing import Any

# A traced module's last outputs: a row for each tile, the first of those, and what it gave.
TILES, TILE, ROWS = MARKS = ("all tiles", "one tile", "found in a tile")


def looped(flat: Any) -> Any:
    """What lies between `TILE` and `ROWS` becomes a Loop, and later nodes get every tile's rows."""
    from onnx import TensorProto, helper

    if ROWS not in [x.name for x in flat.graph.output]:
        return flat
    graph = (model := copy.deepcopy(flat)).graph
    nodes, outputs = list(graph.node), [x for x in graph.output if x.name not in MARKS]
    makers = {name: index for index, node in enumerate(nodes) for name in node.output}

    def needed_for(names: Iterable[str], given: str) -> set[int]:
        found, waiting = set[int](), list(names)
        while waiting:
            if (name := waiting.pop()) != given and name in makers and makers[name] not in found:
                found.add(makers[name])
                waiting += _reads(nodes[makers[name]])
        return found

    outside = needed_for([TILES, *(x.name for x in outputs)], ROWS)
    inside = needed_for([ROWS], TILE) - outside
    before = outside & needed_for([ROWS], "")
    steps = [copy.deepcopy(nodes[index]) for index in sorted(inside)]
    steps[-1].output[0] = "its rows"

    def value(name: str, kind: int, shape: Any = None) -> Any:
        return helper.make_tensor_value_info(name, kind, shape)

    def rows(name: str) -> Any:
        return helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, None)

    node = helper.make_node
    body = helper.make_graph(
        [
            node("Gather", [TILES, "turn"], [TILE]),
            *steps,
            node("SequenceInsert", ["so far", "its rows"], ["with those"]),
            node("Identity", ["going"], ["still going"]),
        ],
        "a tile",
        [
            value("turn", TensorProto.INT64, []),
            value("going", TensorProto.BOOL, []),
            rows("so far"),
        ],
        [value("still going", TensorProto.BOOL, []), rows("with those")],
    )
    loop = [
        node("Shape", [TILES], ["tiles' shape"], end=1),
        node("Squeeze", ["tiles' shape"], ["turns"]),
        node(
            "Constant", [], ["always"], value=helper.make_tensor("", TensorProto.BOOL, [], [True])
        ),
        node("SequenceEmpty", [], ["no rows"], dtype=TensorProto.FLOAT),
        node("Loop", ["turns", "always", "no rows"], ["each tile's rows"], body=body),
        node("ConcatFromSequence", ["each tile's rows"], [ROWS], axis=0),
    ]
    early, late = ([nodes[index] for index in sorted(own)] for own in (before, outside - before))
    whole = helper.make_graph(
        [*early, *loop, *late], graph.name, graph.input, outputs, graph.initializer
    )
    graph.CopyFrom(whole)
    return model


def _reads(node: Any) -> list[str]:
    """With what its own subgraphs read."""
    inner = (own for attribute in node.attribute for own in attribute.g.node)
    return [*node.input, *(name for own in inner for name in _reads(own))]
