"""The memory and the work that a graph asks for, which a few bytes of a file can make vast."""

from __future__ import annotations

from popcnn import limits
from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import ByteProduct, Conv, Dense, FloatProduct, Pool, Resample, TopK


def require_bearable(graph: Graph) -> None:
    limits.PORTS.require(len(graph.inputs) + len(graph.outputs))
    types, kept = graph.types, {*graph.inputs, *graph.outputs}
    # The caller holds the inputs and the outputs throughout.
    live = limits.Tally(limits.LIVE_VALUES)
    for name in (*graph.inputs, *graph.outputs):
        live.add(types[name].size, f"with {name!r}, the model")
    steps = limits.Tally(limits.IMAGE_STEPS)
    for node in graph.nodes:
        subject = f"at layer {node.name!r}, the model"
        steps.add(steps_of(node, graph), subject)
        live.add(0 if node.name in kept else types[node.name].size, subject)
        for name in {node.name, *node.operands} - kept:
            if (graph.readers[name] or [node])[-1] is node:
                live.total -= types[name].size


def steps_of(node: Node, graph: Graph) -> int:
    """How many values it reads for one image, counting each time."""
    source, result = graph.types[node.operands[0]], graph.types[node.name]
    match node.operation:
        case Conv(weights) | Dense(weights) | FloatProduct(weights) | ByteProduct(weights):
            return result.size * (weights.size // result.channels)
        case Pool(window):
            rows, columns = map(min, window.size, source.extent)
            return result.size * rows * columns
        case Resample(positions=positions):
            return result.size * len(positions[0])
        case TopK(count):
            return source.size * count
    return result.size
