"""Folds a batch norm, or the pixels' normalisation, into the threshold that follows it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from popcnn.graph.bits import Signs
from popcnn.graph.graph import Graph, Node
from popcnn.graph.monotone import least_passing
from popcnn.graph.operations import Affine, Conv, Dense, Normalize, Threshold
from popcnn.graph.tensor import Array, Kind, TensorType

# Thresholds are float32, which holds every integer up to here.
_EXACT_INTEGERS = 2**24


def fold_into_threshold(graph: Graph) -> Graph:
    for name in [node.name for node in graph.nodes if isinstance(node.operation, Threshold)]:
        if replacements := _fold(graph, graph.producers[name]):
            graph = graph.with_nodes(replacements)
    return graph


def _fold(graph: Graph, threshold: Node) -> list[Node]:
    scaling = graph.producers.get(threshold.operands[0])
    if scaling is None or not isinstance(scaling.operation, Affine | Normalize):
        return []
    (source,) = scaling.operands
    integers = graph.types[source]
    if integers.kind is Kind.FLOAT or integers.bound >= _EXACT_INTEGERS:
        return []

    # A negative scale makes the bit fall as x rises. So search over -x there: bit = -x >= level.
    falling = scaling.operation.scale < 0
    direction = np.where(falling, -1, 1)
    vector = TensorType(Kind.FLOAT, (integers.channels,))

    def passes(x: Array) -> Array:
        scaled = scaling.operation.evaluate([(x * direction)[None]], vector)
        bits: Array = threshold.operation.evaluate([scaled], vector)[0] > 0
        return bits

    reach = np.full(integers.channels, 255 if integers.kind is Kind.PIXELS else integers.bound)
    levels = least_passing(passes, -reach, reach)

    def folded(levels: Array) -> Node:
        return Node(threshold.name, Threshold(levels.astype(np.float32)), (source,))

    if not falling.any():
        return [folded(levels)]

    # Negated filters give -x for free, if nothing else sees the sums.
    unshared = graph.only_reader(source) is scaling and graph.only_reader(scaling.name) is threshold
    product = graph.producers.get(source)
    if unshared and product and isinstance(product.operation, Conv | Dense):
        return [_negated(product, falling[:, None, None, None]), folded(levels)]

    # Otherwise -x >= level is the opposite of x >= 1 - level, and the readers can negate that bit.
    readers = graph.readers[threshold.name]
    if threshold.name in graph.outputs or not all(
        isinstance(reader.operation, Conv | Dense) for reader in readers
    ):
        return []
    opposite = folded(np.where(falling, 1 - levels, levels))
    return [opposite, *(_negated(reader, falling) for reader in readers)]


def _negated(product: Node, where: Array) -> Node:
    assert isinstance(product.operation, Conv | Dense)
    weights = Signs.from_positive(product.operation.weights.positive() ^ where)
    return replace(product, operation=replace(product.operation, weights=weights))
