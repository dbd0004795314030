"""Builds a graph layer by layer, checking each layer as it is added."""

from popcnn.graph.builder.core import Tensor, build_graph
from popcnn.graph.builder.elementwise import Elementwise
from popcnn.graph.builder.glue import Glue
from popcnn.graph.builder.pools import Pools
from popcnn.graph.builder.products import Products

__all__ = ["GraphBuilder", "Tensor", "build_graph"]


class GraphBuilder(Products, Elementwise, Pools, Glue):
    """Layers that need floats convert bits and integers themselves."""
