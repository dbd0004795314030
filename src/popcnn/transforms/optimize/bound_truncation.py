from __future__ import annotations

import math
from dataclasses import replace

from popcnn.graph.graph import Graph
from popcnn.graph.operations import Truncate
from popcnn.transforms.optimize.magnitudes import magnitudes


def bound_truncation(graph: Graph) -> Graph:
    """Tightens the bound of a shortcut that comes from pixels, so that it is stored narrow."""
    bounds = magnitudes(graph)
    return graph.with_nodes(
        replace(node, operation=Truncate(math.ceil(bounds[node.operands[0]])))
        for node in graph.nodes
        if isinstance(node.operation, Truncate) and bounds[node.operands[0]] < node.operation.bound
    )
