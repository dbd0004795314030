"""Work on a concatenation needs a stage of its own. Work on its parts joins their stages."""

from __future__ import annotations

import itertools
from dataclasses import replace

from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.window import MAX_FUSED_TAPS
from popcnn.transforms.optimize.constants import with_constants
from popcnn.transforms.optimize.drop_unused import drop_unused

_OPEN_ENDED = (ops.Conv, ops.Elementwise, ops.Quantize, ops.Add)


def concatenate_last(graph: Graph) -> Graph:
    """Pools or activates the parts of a concatenation, and joins the results."""
    for name in list(graph.producers):
        node = graph.producers[name]
        joined = graph.producers.get(node.operands[0])
        if not (joined and isinstance(joined.operation, ops.Concatenate)):
            continue
        sources = [graph.producers.get(part) for part in joined.operands]
        if _would_fuse(graph, node) and all(
            x and isinstance(x.operation, _OPEN_ENDED) for x in sources
        ):
            at = graph.nodes.index(node)
            nodes = (*graph.nodes[:at], *_on_parts(graph, node, joined), *graph.nodes[at + 1 :])
            graph = replace(graph, nodes=nodes)
    return drop_unused(graph)


def _would_fuse(graph: Graph, node: Node) -> bool:
    if not isinstance(node.operation, ops.Pool):
        return (
            isinstance(node.operation, ops.Elementwise | ops.Quantize) and len(node.operands) == 1
        )
    window, extent = node.operation.window, graph.types[node.operands[0]].extent
    # A larger pool gets its own stage, and one is better than one a part.
    return window.is_tiling and window.covers(extent) and window.taps <= MAX_FUSED_TAPS


def _on_parts(graph: Graph, node: Node, joined: Node) -> list[Node]:
    edges = itertools.accumulate((graph.types[x].channels for x in joined.operands), initial=0)
    parts = [
        Node(graph.unused_name(f"{node.name}.part{number}"), _narrowed(node, *channels), (name,))
        for number, (name, channels) in enumerate(
            zip(joined.operands, itertools.pairwise(edges), strict=True)
        )
    ]
    return [*parts, Node(node.name, joined.operation, tuple(part.name for part in parts))]


def _narrowed(node: Node, start: int, stop: int) -> ops.Operation:
    """The operation for these channels alone."""
    return with_constants(node.operation, lambda values: values[start:stop])
