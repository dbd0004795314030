"""Negates +-1 filters, which is how passes flip a bit for free. It rewrites no graph itself."""

from __future__ import annotations

from dataclasses import replace

from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import Conv
from popcnn.graph.tensor import Array
from popcnn.graph.weights import Weights


def readers_can_negate(graph: Graph, bits: str) -> bool:
    """Whether all who see these bits could take some channels negated."""
    # A sign in the padding would not be negated with the map.
    return bits not in graph.outputs and all(
        isinstance(reader, Conv) and not reader.pad_value and reader.groups == 1
        for reader in (node.operation for node in graph.readers[bits])
    )


def negated(product: Node, where: Array) -> Node:
    """`where` lines up with the weights: (out, height, width, in)."""
    assert isinstance(product.operation, Conv)
    weights = Weights.of(product.operation.weights.positive() ^ where)
    return replace(product, operation=replace(product.operation, weights=weights))
