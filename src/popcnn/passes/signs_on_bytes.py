from __future__ import annotations

import numpy as np

from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import Conv, Dense, Normalize, Truncate
from popcnn.graph.operations.products import SignsAsBytes
from popcnn.graph.tensor import Kind
from popcnn.passes.drop_unused import drop_unused


def signs_on_bytes(graph: Graph) -> Graph:
    """Gives the whole sums of +-1 filters over bytes, less a zero point, to the int8 kernels."""
    widened = [found for node in graph.nodes if (found := _widened(graph, node))]
    return drop_unused(graph.with_nodes(widened)) if widened else graph


def _widened(graph: Graph, node: Node) -> Node | None:
    sums = graph.producers.get(node.operands[0])
    centred = graph.producers.get(sums.operands[0]) if sums else None
    if not (sums and centred and isinstance(node.operation, Truncate)):
        return None
    signs, centring = sums.operation, centred.operation
    if not (isinstance(signs, Conv | Dense) and isinstance(centring, Normalize)):
        return None
    source, zero = graph.types[centred.operands[0]], int(centring.mean[0].clip(0, 255))
    if (
        source.kind is not Kind.BYTES
        or (centring.mean != zero).any()
        or (centring.scale != 1).any()
    ):
        return None
    weights = signs.weights.values().astype(np.int8)
    if weights[0].size * max(zero, 255 - zero) > node.operation.bound:
        return None
    window, groups = (signs.window, signs.groups) if isinstance(signs, Conv) else (None, 1)
    return Node(node.name, SignsAsBytes(weights, zero, window, groups), centred.operands)
