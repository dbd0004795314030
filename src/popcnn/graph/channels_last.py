"""Networks whose input is (H, W, C), as those from Keras are."""

from __future__ import annotations

from dataclasses import replace

from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import Rearrange

_MOST_COLOURS = 4


def inputs_turned_late(graph: Graph) -> frozenset[str]:
    """The inputs whose channels are put first only after other steps, pads or slices."""
    origins = {name: name for name in graph.inputs}
    late = set()
    for node in graph.nodes:
        name = node.operands[0]
        if name not in origins:
            continue
        source, result = graph.types[name].shape, graph.types[node.name].shape
        if _is_turn(graph, node):
            if name not in graph.inputs or graph.only_reader(name) is not node:
                late.add(origins[name])
        elif len(source) == len(result) and source[-1] == result[-1] and not _has_window(node):
            origins[node.name] = origins[name]
    return frozenset(late)


def with_channels_first(graph: Graph) -> Graph | None:
    """The graph that takes (C, H, W), if this one begins by turning its input into that."""
    name, *others = graph.inputs
    turn = graph.only_reader(name)
    if others or turn is None or not _is_turn(graph, turn) or turn.name in graph.outputs:
        return None
    height, _, colours = graph.inputs[name].shape
    if not colours <= _MOST_COLOURS < height:
        return None
    nodes = (
        replace(node, operands=tuple(name if x == turn.name else x for x in node.operands))
        for node in graph.nodes
        if node is not turn
    )
    return Graph({name: graph.types[turn.name]}, tuple(nodes), graph.outputs)


def _is_turn(graph: Graph, node: Node) -> bool:
    """Whether it makes (C, H, W) of (H, W, C)."""
    source, move = graph.types[node.operands[0]], node.operation
    if len(source.shape) != 3 or not isinstance(move, Rearrange):
        return False
    height, width, channels = source.shape
    runs = ((channels, height * width), (1, channels)) if channels > 1 else ((source.size,), (1,))
    is_whole = move.shape == (channels, height, width) and not move.offset
    return is_whole and (move.lengths, move.strides) == runs


def _has_window(node: Node) -> bool:
    """Such a layer has taken the first axis for the channels."""
    return getattr(node.operation, "window", None) is not None
