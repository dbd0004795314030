from __future__ import annotations

from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import MaxPool, Threshold
from popcnn.graph.tensor import Kind


def pool_after_threshold(graph: Graph) -> Graph:
    """Pools bits in place of integers: a maximum passes a threshold if any of its values does.

    Floats keep their order, since one NaN hides the other values of its window.
    """
    for name in graph.producers:
        pool, threshold = graph.producers[name], graph.only_reader(name)
        if (
            isinstance(pool.operation, MaxPool)
            and graph.types[name].kind is Kind.INTEGER
            and threshold is not None
            and isinstance(threshold.operation, Threshold)
        ):
            first = Node(name, threshold.operation, pool.operands)
            graph = graph.with_nodes([first, Node(threshold.name, pool.operation, (name,))])
    return graph
