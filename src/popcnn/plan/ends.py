"""Rewrites at the inputs and outputs, which stages need because the caller owns that memory."""

from __future__ import annotations

from dataclasses import replace

from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import AsFloat, Concatenate, Rearrange, Slice, Upsample
from popcnn.plan.parts import parts_of


def without_last_reshapes(graph: Graph) -> Graph:
    """The caller's array holds a tensor's values in the same order, whatever its shape."""

    def stored(name: str) -> str:
        node = graph.producers[name]
        source = node.operands[0]
        match node.operation:
            case Rearrange(lengths=(length,), strides=(1,)) if length == graph.types[source].size:
                if source in graph.producers and not parts_of(node, graph.types, {}):
                    return source
        return name

    outputs = tuple(map(stored, graph.outputs))
    return graph if outputs == graph.outputs else replace(graph, outputs=outputs)


def copy_inputs_into_glue(graph: Graph) -> Graph:
    """A part is stored by the stage that computes it, and no stage computes an input."""
    nodes: list[Node] = []
    copies: dict[str, str] = {}
    for node in graph.nodes:
        is_glue = isinstance(node.operation, Concatenate | Slice | Upsample | Rearrange)
        if is_glue and parts_of(node, graph.types, {}):
            for name in node.operands:
                if name in graph.inputs and name not in copies:
                    copies[name] = graph.unused_name(f"{name}.copy")
                    nodes.append(Node(copies[name], AsFloat(), (name,)))
            node = replace(node, operands=tuple(copies.get(name, name) for name in node.operands))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes)) if copies else graph
