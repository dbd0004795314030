"""Writes the int8 graph. Values become bytes in the stage that computes them, then move as such."""

from __future__ import annotations

from collections.abc import Mapping

from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import Operation
from popcnn.transforms.optimize.drop_unused import drop_unused
from popcnn.transforms.quantize.selection import MOVERS, Selection
from popcnn.transforms.quantize.statistics import Statistics


def rewrite(graph: Graph, selection: Selection, statistics: Mapping[str, Statistics]) -> Graph:
    nodes: list[Node] = []
    floats = {name: name for name in graph.types}
    as_bytes: dict[str, str] = {}

    def add(name: str, operation: Operation, *operands: str) -> str:
        nodes.append(Node(name, operation, operands))
        return name

    def compute(node: Node) -> None:
        name, operands = node.name, [floats[x] for x in node.operands]
        if name in selection.products:
            (source,), stem = node.operands, name.removesuffix(".sums")
            grid = selection.grids[source]
            product, scaling = selection.products[name].operations(grid, statistics[source])
            sums = graph.unused_name(f"{name}.sums") if name == stem else name
            floats[name] = name if name == stem else graph.unused_name(f"{stem}.scaled")
            add(floats[name], scaling, add(sums, product, as_bytes[source]))
            return
        if shortcut := selection.shortcuts.get(name):
            widen = selection.grids[shortcut].to_floats(graph.types[shortcut].channels)
            widened = add(graph.unused_name(f"{name}.shortcut"), widen, as_bytes[shortcut])
            operands[node.operands.index(shortcut)] = widened
        add(name, node.operation, *operands)

    for name in graph.types:
        node = graph.producers.get(name)
        if node:
            compute(node)
        if name in selection.grids:
            as_bytes[name] = graph.unused_name(f"{name}.bytes")
            if node and isinstance(node.operation, MOVERS):
                add(as_bytes[name], node.operation, *(as_bytes[x] for x in node.operands))
            else:
                add(as_bytes[name], selection.grids[name].to_bytes(), floats[name])
    return drop_unused(Graph(graph.inputs, tuple(nodes), tuple(floats[x] for x in graph.outputs)))
