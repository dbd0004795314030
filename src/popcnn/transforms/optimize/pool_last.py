"""A pool ends its stage, so what follows one is moved before it where the result is the same."""

from __future__ import annotations

import math

from popcnn.graph.graph import Graph, Node
from popcnn.graph.monotone import never_falls
from popcnn.graph.operations import (
    AsFloat,
    MaxPool,
    Quantize,
    Rescale,
    Threshold,
)
from popcnn.graph.tensor import BINARY, FLOAT32
from popcnn.transforms.optimize.magnitudes import magnitudes


def pool_last(graph: Graph) -> Graph:
    """Scales, activates, rounds or takes signs before a maximum, if the largest stays the largest.

    Floats that may be NaN are not made bits or bytes early, since one NaN hides its whole window.
    """
    bounds = magnitudes(graph)
    for name in list(graph.producers):
        node = graph.producers[name]
        if isinstance(node.operation, Threshold | Quantize):
            moves = math.isfinite(bounds[node.operands[0]])
        elif isinstance(node.operation, Rescale):
            moves = never_falls(node.operation)
        elif isinstance(node.operation, AsFloat):
            moves = graph.types[node.operands[0]].format == BINARY
        else:
            on_floats = graph.types[node.operands[0]].format == FLOAT32
            moves = on_floats and never_falls(node.operation)
        if not moves:
            continue
        while swapped := _swapped(graph, graph.producers[name]):  # it may climb a chain of pools
            graph, name = graph.with_nodes(swapped), swapped[0].name
    return graph


def _swapped(graph: Graph, node: Node) -> list[Node]:
    pool = graph.producers.get(node.operands[0])
    if not (pool and isinstance(pool.operation, MaxPool) and graph.only_reader(pool.name)):
        return []
    first = Node(pool.name, node.operation, pool.operands)
    return [first, Node(node.name, pool.operation, (pool.name,))]
