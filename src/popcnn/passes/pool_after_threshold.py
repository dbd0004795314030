from __future__ import annotations

import math

from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import MaxPool, Threshold
from popcnn.passes.magnitudes import magnitudes


def pool_after_threshold(graph: Graph) -> Graph:
    """Pools bits in place of numbers: a maximum passes a threshold if any of its values does.

    Floats that may be NaN keep their order, since one NaN hides the other values of its window.
    """
    bounds = magnitudes(graph)
    for name in reversed(list(graph.producers)):  # so that a threshold climbs a chain of pools
        pool, threshold = graph.producers[name], graph.only_reader(name)
        if (
            isinstance(pool.operation, MaxPool)
            and math.isfinite(bounds[name])
            and threshold is not None
            and isinstance(threshold.operation, Threshold)
        ):
            first = Node(name, threshold.operation, pool.operands)
            graph = graph.with_nodes([first, Node(threshold.name, pool.operation, (name,))])
    return graph
