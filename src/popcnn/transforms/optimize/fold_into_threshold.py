"""Folds a batch norm, an activation or the pixels' normalisation into the next threshold."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from popcnn.graph.graph import Graph, Node
from popcnn.graph.monotone import exact_slopes, least_passing
from popcnn.graph.operations import AsFloat, Operation, Threshold, is_conv
from popcnn.graph.tensor import BINARY, FLOAT32, Array, TensorType
from popcnn.transforms.optimize.drop_unused import drop_unused
from popcnn.transforms.optimize.magnitudes import magnitudes
from popcnn.transforms.optimize.negation import negated, readers_can_negate

# Thresholds are float32, which holds every integer up to here.
_EXACT_INTEGERS = 2**24


def fold_into_threshold(graph: Graph) -> Graph:
    bounds = magnitudes(graph)
    for name in [node.name for node in graph.nodes if isinstance(node.operation, Threshold)]:
        if replacements := _fold(graph, graph.producers[name], bounds):
            graph = graph.with_nodes(replacements)
    return drop_unused(graph)


def _fold(graph: Graph, threshold: Node, bounds: Mapping[str, float]) -> list[Node]:
    chain, scalings = _scalings_before(graph, threshold)
    if not scalings:
        return []
    source, finite = chain[0], math.isfinite(bounds[chain[-1]])
    slopes = np.ones(graph.types[source].channels)
    for scaling in scalings:
        slopes *= 1 if (own := exact_slopes(scaling)) is None else own
    if not finite and not slopes.all():
        return []  # infinity times 0 is NaN, so that bit is not monotone
    # The search is over ranks: an integer is its own, and floats are counted from 0 in order.
    if graph.types[source].format == FLOAT32:
        value_of, reach = _float_of_rank, int(np.float32(bounds[source]).view(np.int32))
    elif bounds[source] < _EXACT_INTEGERS:
        value_of, reach = _integer_of_rank, int(bounds[source])
    else:
        return []

    # A negative scale makes the bit fall as x rises. So search over -x there: bit = -x >= level.
    falling = slopes < 0
    direction = np.where(falling, -1, 1)
    channels = graph.types[source].channels
    vector = TensorType(FLOAT32, (channels,))

    def passes(ranks: Array) -> Array:
        x = value_of(ranks * direction)[None]
        for operation in (*scalings, threshold.operation):
            x = operation.evaluate([x], vector).astype(np.float32)
        return np.asarray(x[0] > 0)

    levels = least_passing(passes, np.full(channels, -reach), np.full(channels, reach))
    if np.isnan(value_of(levels)).any():
        return []  # not even infinity passes, and no level says that

    def folded(levels: Array) -> Node:
        return Node(threshold.name, Threshold(value_of(levels)), (source,))

    if not falling.any():
        return [folded(levels)]

    # Negated filters give -x for free, if nothing else sees the sums.
    unshared = all(map(graph.only_reader, chain))
    product = graph.producers.get(source)
    if unshared and product and is_conv(product.operation, BINARY):
        return [negated(product, falling[:, None, None, None]), folded(levels)]

    # Otherwise -x >= level is the opposite of x >= 1 - level, and the readers can negate that bit.
    # NaN fails both tests, so it must not occur.
    if not (finite and readers_can_negate(graph, threshold.name)):
        return []
    opposite = folded(np.where(falling, 1 - levels, levels))
    return [opposite, *(negated(reader, falling) for reader in graph.readers[threshold.name])]


def _scalings_before(graph: Graph, threshold: Node) -> tuple[list[str], list[Operation]]:
    """The run of scalings that ends at a threshold, such as a bias and a norm, and its tensors."""
    chain, scalings = list(threshold.operands), list[Operation]()
    node = graph.producers.get(chain[0])
    while node and (exact_slopes(node.operation) is not None or _widens_integers(graph, node)):
        chain.insert(0, node.operands[0])
        scalings.insert(0, node.operation)
        node = graph.producers.get(chain[0])
    return chain, scalings


def _widens_integers(graph: Graph, node: Node) -> bool:
    source = graph.types[node.operands[0]]
    return isinstance(node.operation, AsFloat) and source.format.is_int32


def _integer_of_rank(ranks: Array) -> Array:
    return ranks.astype(np.float32)


def _float_of_rank(ranks: Array) -> Array:
    """A positive float's bits, read as an integer, count the floats below it."""
    sizes = np.abs(ranks).astype(np.int32).view(np.float32)
    return np.where(ranks < 0, -sizes, sizes)
