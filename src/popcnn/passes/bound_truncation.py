from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from popcnn.graph.graph import Graph
from popcnn.graph.operations import Conv, Normalize, Truncate
from popcnn.graph.tensor import Kind

_ROUNDING_ALLOWANCE = 1.01


def bound_truncation(graph: Graph) -> Graph:
    """Tightens the bound of a shortcut that comes from pixels, so that it is stored narrow."""
    magnitudes: dict[str, float] = {}
    tightened = []
    for node in graph.nodes:
        source = node.operands[0]
        match node.operation:
            case Normalize(mean, scale) if graph.types[source].kind is Kind.PIXELS:
                ends = (np.array([[0.0], [255.0]]) - mean) * scale
                magnitudes[node.name] = float(np.abs(ends).max())
            case Conv(weights) if source in magnitudes:
                magnitudes[node.name] = magnitudes[source] * math.prod(weights.shape[1:])
            case Truncate(bound) if source in magnitudes:
                reach = math.ceil(min(magnitudes[source] * _ROUNDING_ALLOWANCE, bound))
                tightened.append(replace(node, operation=Truncate(reach)))
    return graph.with_nodes(tightened)
