"""A pool ends its stage, so what follows one is moved before it where the result is the same."""

from __future__ import annotations

import math

import numpy as np

from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import (
    Affine,
    AsFloat,
    Clip,
    Leaky,
    MaxPool,
    Normalize,
    Operation,
    Quantize,
    Rescale,
    Threshold,
    WithConstant,
)
from popcnn.graph.tensor import Array, Kind
from popcnn.passes.magnitudes import magnitudes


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
            moves = bool(node.operation.factors.min() >= 0)
        elif isinstance(node.operation, AsFloat):
            moves = graph.types[node.operands[0]].kind is Kind.BITS
        else:
            slopes = slopes_of(node.operation)
            on_floats = graph.types[node.operands[0]].kind is Kind.FLOAT
            moves = on_floats and slopes is not None and bool((slopes > 0).all())
        if not moves:
            continue
        while swapped := _swapped(graph, graph.producers[name]):  # it may climb a chain of pools
            graph, name = graph.with_nodes(swapped), swapped[0].name
    return graph


def slopes_of(operation: Operation) -> Array | None:
    """For a monotone step: +1 where it never falls, -1 where it never rises, 0 where it is flat.

    Unless it is flat, it gives NaN for NaN alone.
    """
    match operation:
        case Affine(scale) | Normalize(_, scale):
            return np.asarray(np.sign(scale))
        case WithConstant("divide", values, False) if values.all() and np.isfinite(values).all():
            return np.asarray(np.sign(values))
        case Leaky(slopes) if (slopes > 0).all():
            return np.ones(1)
        case Clip():
            return np.ones(1)
    return None


def _swapped(graph: Graph, node: Node) -> list[Node]:
    pool = graph.producers.get(node.operands[0])
    if not (pool and isinstance(pool.operation, MaxPool) and graph.only_reader(pool.name)):
        return []
    first = Node(pool.name, node.operation, pool.operands)
    return [first, Node(node.name, pool.operation, (pool.name,))]
