"""A pool ends its stage, so what follows one is moved before it where the result is the same."""

from __future__ import annotations

import math

from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import Clip, Leaky, MaxPool, Operation, Quantize, Threshold
from popcnn.passes.magnitudes import magnitudes


def pool_last(graph: Graph) -> Graph:
    """Activates, rounds or takes signs before a maximum: none of them changes which is largest.

    Floats that may be NaN are not made bits or bytes early, since one NaN hides its whole window.
    """
    bounds = magnitudes(graph)
    for name in list(graph.producers):
        node = graph.producers[name]
        narrows = isinstance(node.operation, Threshold | Quantize)
        if not (
            math.isfinite(bounds[node.operands[0]]) if narrows else keeps_order(node.operation)
        ):
            continue
        while swapped := _swapped(graph, graph.producers[name]):  # it may climb a chain of pools
            graph, name = graph.with_nodes(swapped), swapped[0].name
    return graph


def keeps_order(operation: Operation) -> bool:
    """Whether it is an activation that never falls, and gives NaN for NaN alone."""
    rising = isinstance(operation, Leaky) and bool((operation.slopes > 0).all())
    return rising or isinstance(operation, Clip)


def _swapped(graph: Graph, node: Node) -> list[Node]:
    pool = graph.producers.get(node.operands[0])
    if not (pool and isinstance(pool.operation, MaxPool) and graph.only_reader(pool.name)):
        return []
    first = Node(pool.name, node.operation, pool.operands)
    return [first, Node(node.name, pool.operation, (pool.name,))]
