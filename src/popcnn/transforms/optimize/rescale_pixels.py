from __future__ import annotations

from dataclasses import replace

import numpy as np

from popcnn.graph.graph import Graph
from popcnn.graph.operations import Normalize, Quantize, Rescale


def rescale_pixels(graph: Graph) -> Graph:
    """Gives integer arithmetic the pixels themselves, where floats would only lead back to them."""
    return graph.with_nodes(
        replace(node, operands=pixels)
        for node in graph.nodes
        if isinstance(node.operation, Rescale) and (pixels := _same_pixels(graph, node.operands[0]))
    )


def _same_pixels(graph: Graph, name: str) -> tuple[str, ...]:
    last = graph.producers.get(name)
    first = graph.producers.get(last.operands[0]) if last else None
    if not (first and last and graph.is_pixels(first.operands[0])):
        return ()
    if not (isinstance(first.operation, Normalize) and isinstance(last.operation, Quantize)):
        return ()
    x = every_pixel = np.arange(256)[:, None].repeat(graph.types[name].channels, axis=1)
    for node in (first, last):
        with np.errstate(all="ignore"):
            x = node.operation.evaluate([x], graph.types[node.name])
    return first.operands if np.array_equal(x, every_pixel) else ()
