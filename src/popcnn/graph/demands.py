"""The memory and the work that a graph asks for, which a few bytes of a file can make vast."""

from __future__ import annotations

import math

from popcnn import limits
from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import Conv, Pool, Resample, TopK, is_conv
from popcnn.graph.tensor import FLOAT32

_LEAST_FILTERS = 32  # tables are filled up to whole vectors


def require_bearable(graph: Graph) -> None:
    limits.PORTS.require(len(graph.inputs) + len(graph.outputs))
    types, kept = graph.types, {*graph.inputs, *graph.outputs}
    # The caller holds the inputs and the outputs throughout.
    live = limits.Tally(limits.LIVE_VALUES)
    for name in (*graph.inputs, *graph.outputs):
        live.add(types[name].size, f"with {name!r}, the model")
    steps = limits.Tally(limits.IMAGE_STEPS)
    borders = limits.Tally(limits.BORDER_TABLES)
    for node in graph.nodes:
        subject = f"at layer {node.name!r}, the model"
        steps.add(steps_of(node, graph), subject)
        limits.BORDER_TABLE.require(sums := _border_sums(node, graph), f"layer {node.name!r}")
        borders.add(sums, subject)
        live.add(0 if node.name in kept else types[node.name].size, subject)
        limits.LIVE_VALUES.require(live.total + padding_of(node, graph), subject)
        for name in {node.name, *node.operands} - kept:
            if (graph.readers[name] or [node])[-1] is node:
                live.total -= types[name].size


def _border_sums(node: Node, graph: Graph) -> int:
    """Integer weights keep a sum for each filter and each way to overlap the padding."""
    operation, result = node.operation, graph.types[node.name]
    window = operation.window if isinstance(operation, Conv) else None
    if not window or is_conv(operation, FLOAT32):
        return 0
    rows, columns = (
        min((window.pad_before[axis] + window.pad_after[axis]) // window.stride[axis] + 1, length)
        for axis, length in enumerate(result.extent)
    )
    taps = rows * window.size[0] + columns * window.size[1]
    return rows * columns * max(result.channels, _LEAST_FILTERS) + taps


def padding_of(node: Node, graph: Graph) -> int:
    """How many values a convolution's padding adds to its input. Pools store none."""
    operation, source = node.operation, graph.types[node.operands[0]]
    if not isinstance(operation, Conv) or not operation.window:
        return 0
    sides = zip(operation.window.pad_before, source.extent, operation.window.pad_after, strict=True)
    return source.channels * math.prod(map(sum, sides)) - source.size


def steps_of(node: Node, graph: Graph) -> int:
    """How many values it reads for one image, counting each time."""
    source, result = graph.types[node.operands[0]], graph.types[node.name]
    match node.operation:
        case Conv(weights):
            return result.size * weights.fan_in
        case Pool(window):
            rows, columns = map(min, window.size, source.extent)
            return result.size * rows * columns
        case Resample(positions=positions):
            return result.size * len(positions[0])
        case TopK(count):
            return source.size * count
    return result.size
