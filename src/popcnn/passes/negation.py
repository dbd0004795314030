"""Negates +-1 filters, which is how passes flip a bit for free. It rewrites no graph itself."""

from __future__ import annotations

from dataclasses import replace

from popcnn.graph.bits import Signs
from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import Conv, Dense
from popcnn.graph.tensor import Array


def readers_can_negate(graph: Graph, bits: str) -> bool:
    """Whether all who see these bits could take some channels negated."""
    # A sign in the padding would not be negated with the map.
    return bits not in graph.outputs and all(
        isinstance(reader, Dense)
        or (isinstance(reader, Conv) and not reader.pad_value and reader.groups == 1)
        for reader in (node.operation for node in graph.readers[bits])
    )


def negated(product: Node, where: Array) -> Node:
    """`where` lines up with the weights: (out, height, width, in)."""
    assert isinstance(product.operation, Conv | Dense)
    weights = Signs.from_positive(product.operation.weights.positive() ^ where)
    return replace(product, operation=replace(product.operation, weights=weights))
