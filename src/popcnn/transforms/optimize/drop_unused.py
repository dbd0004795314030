from __future__ import annotations

from dataclasses import replace

from popcnn.graph.graph import Graph


def drop_unused(graph: Graph) -> Graph:
    """Removes the nodes on which no output depends."""
    needed = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node.name in needed:
            needed.update(node.operands)
    return replace(graph, nodes=tuple(node for node in graph.nodes if node.name in needed))
