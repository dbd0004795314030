"""Networks whose input is (H, W, C), as those from Keras are."""

from __future__ import annotations

from dataclasses import replace

from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import Rearrange

_MOST_COLOURS = 4


def turning_node(graph: Graph) -> Node | None:
    """The layer that puts the channels of a picture first, if none before it changes a shape."""
    source, *others = graph.inputs.values()
    if others or len(source.shape) != 3 or not source.shape[2] <= _MOST_COLOURS < source.shape[0]:
        return None
    height, width, colours = source.shape
    runs = ((colours, height * width), (1, colours)) if colours > 1 else ((source.size,), (1,))
    node = next((x for x in graph.nodes if graph.types[x.name].shape != source.shape), None)
    match node and node.operation:
        case Rearrange(shape, lengths, strides, 0) if (lengths, strides) == runs:
            return node if shape == (colours, height, width) else None
    return None


def with_channels_first(graph: Graph) -> Graph | None:
    """The graph that takes (C, H, W), if this one begins by turning its input into that."""
    turn, name = turning_node(graph), next(iter(graph.inputs))
    if turn is None or graph.only_reader(name) is not turn or turn.name in graph.outputs:
        return None
    nodes = (
        replace(node, operands=tuple(name if x == turn.name else x for x in node.operands))
        for node in graph.nodes
        if node is not turn
    )
    return Graph({name: graph.types[turn.name]}, tuple(nodes), graph.outputs)
