"""The public builder."""

from __future__ import annotations

from popcnn.graph.builder import GraphBuilder, Tensor, build_graph
from popcnn.graph.network import Network
from popcnn.model import Model


class Builder(GraphBuilder):
    """Builds a model layer by layer. Each method takes tensors and returns a new one.

    >>> builder = Builder()
    >>> x = builder.input((3, 32, 32))
    >>> x = builder.sign(builder.binary_conv(x, filters, padding=1), thresholds)
    >>> model = builder.build(builder.binary_dense(x, weights))
    """

    def build(self, *outputs: Tensor) -> Model:
        return Model(Network(build_graph(self, *outputs)))
