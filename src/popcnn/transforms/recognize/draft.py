"""A graph while it is being rewritten."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import AsFloat, Operation
from popcnn.graph.tensor import TensorType


class Draft:
    """A name always means the same values, but a rewrite may compute them in another way."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._aliases: dict[str, str] = {}
        self.nodes: dict[str, Node] = {}
        self.types: dict[str, TensorType] = dict(graph.inputs)

    def visit(self) -> Iterator[Node]:
        """Copies the graph's nodes in, and gives each before the next is copied."""
        for node in self._graph.nodes:
            operands = (self._aliases.get(name, name) for name in node.operands)
            self.nodes[node.name] = Node(node.name, node.operation, tuple(operands))
            self.types[node.name] = self._graph.types[node.name]
            yield self.nodes[node.name]

    def operation(self, name: str) -> Operation | None:
        """What gives a tensor; None for an input."""
        return self.nodes[name].operation if name in self.nodes else None

    def define(self, name: str, operation: Operation, *operands: str) -> str:
        self.types[name] = operation.infer([self.types[operand] for operand in operands])
        self.nodes[name] = Node(name, operation, operands)
        return name

    def add(self, wanted: str, operation: Operation, *operands: str) -> str:
        """A new tensor, with a name like `wanted`."""
        while wanted in self.types or wanted in self._graph.types:
            wanted += "'"
        return self.define(wanted, operation, *operands)

    def define_chain(self, name: str, operations: Sequence[Operation], source: str) -> None:
        for number, operation in enumerate(operations[:-1]):
            source = self.add(f"{name}.{number}", operation, source)
        if operations:
            self.define(name, operations[-1], source)
        else:
            self.alias(name, source)

    def alias(self, name: str, equal: str) -> None:
        """The nodes yet to be visited read `equal` in place of the float tensor `name`."""
        self._aliases[name] = equal
        self.define(name, AsFloat(), equal)

    def finish(self) -> Graph:
        """The nodes that the outputs need, in the source's order, each after its new operands."""
        needed, waiting = set[str](), list(self._graph.outputs)
        while waiting:
            if (name := waiting.pop()) in self.nodes and name not in needed:
                needed.add(name)
                waiting += self.nodes[name].operands
        ordered: dict[str, Node] = {}
        waiting = [name for name in reversed(self.nodes) if name in needed]
        while waiting:
            node = self.nodes[waiting[-1]]
            if missing := [x for x in node.operands if x in needed and x not in ordered]:
                waiting += reversed(missing)
            else:
                ordered.setdefault(waiting.pop(), node)
        return Graph(self._graph.inputs, tuple(ordered.values()), self._graph.outputs)
