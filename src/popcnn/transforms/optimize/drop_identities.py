from __future__ import annotations

from dataclasses import replace

from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import AsFloat, Concatenate, Pool, Slice, Upsample


def drop_identities(graph: Graph) -> Graph:
    """Reads past the layers that change nothing, such as a 1x1 pool. Outputs among them stay."""
    originals: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        operands = tuple(originals.get(name, name) for name in node.operands)
        if _changes_nothing(graph, node):
            originals[node.name] = operands[0]
        if node.name not in originals or node.name in graph.outputs:
            nodes.append(replace(node, operands=operands))
    return replace(graph, nodes=tuple(nodes))


def _changes_nothing(graph: Graph, node: Node) -> bool:
    if graph.types[node.name] != graph.types[node.operands[0]]:
        return False
    if isinstance(node.operation, Pool):
        return node.operation.window.size == (1, 1)
    return isinstance(node.operation, AsFloat | Concatenate | Slice | Upsample)
