"""The one way to edit a graph.

A pass is a function from graph to graph. It visits each node once, in order, and applies a rule,
which may compute that node's tensor in another way. A rule that needs no other state is written as

    @as_pass
    def merge_relus(rewriter: Rewriter, node: Node) -> None:
        before = rewriter.nodes.get(node.operands[0])
        if before and is_relu(before) and is_relu(node):
            rewriter.define(node.name, node.operation, *before.operands)

Any other pass makes a `Rewriter`, loops over `visit()` and returns `finish()`. Rules never order
or delete nodes, and the graph is built once, at the end. So the cost is linear in its size.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from popcnn.errors import naming
from popcnn.graph.graph import Graph, Node, unused_name
from popcnn.graph.operations import AsFloat, Operation
from popcnn.graph.tensor import TensorType


class Rewriter:
    """A graph while it is being edited.

    `nodes` and `types` show every edit so far. `original` shows none, and knows who reads a tensor.
    """

    def __init__(self, graph: Graph) -> None:
        self.original = graph
        self.nodes = dict(graph.producers)
        self.types = dict(graph.types)
        self.outputs = list(graph.outputs)
        self._unvisited = iter(graph.nodes)
        self._redirected: dict[str, str] = {}

    def visit(self) -> Iterator[Node]:
        """Each of the original nodes, as the edits so far have left it. Added ones are skipped."""
        for original in self._unvisited:
            # It goes to the end, so `nodes` ends up in the order of visits and additions.
            node = self.nodes[original.name] = self.nodes.pop(original.name)
            operands = tuple(self._redirected.get(name, name) for name in node.operands)
            if operands != node.operands or any(
                self.types[name] != self.original.types.get(name) for name in operands
            ):
                self.define(node.name, node.operation, *operands)
            yield self.nodes[node.name]

    def operation(self, name: str) -> Operation | None:
        """What gives a tensor; None for an input."""
        return self.nodes[name].operation if name in self.nodes else None

    def define(self, name: str, operation: Operation, *operands: str) -> str:
        """Computes the tensor `name` in this way. Its node may be visited already, or not yet."""
        with naming(f"layer {name!r}"):
            self.types[name] = operation.infer([self.types[operand] for operand in operands])
        self.nodes[name] = Node(name, operation, operands)
        return name

    def add(self, wanted: str, operation: Operation, *operands: str) -> str:
        """A new tensor. Its name is `wanted`, with primes if that is taken."""
        return self.define(unused_name(wanted, self.types), operation, *operands)

    def define_chain(self, name: str, operations: Sequence[Operation], source: str) -> None:
        """Computes `name` from `source`, through new tensors `name.0`, `name.1` and so on."""
        for number, operation in enumerate(operations[:-1]):
            source = self.add(f"{name}.{number}", operation, source)
        if operations:
            self.define(name, operations[-1], source)
        else:
            self.alias(name, source)

    def define_input(self, name: str, tensor: TensorType) -> None:
        """Gives an input another type."""
        self.types[name] = tensor

    def redirect(self, name: str, other: str) -> None:
        """The nodes yet to be visited read `other` in place of `name`. Outputs stay as they are."""
        self._redirected[name] = other

    def alias(self, name: str, equal: str) -> None:
        """Redirects the readers of a float tensor. If it is an output, it becomes a copy."""
        self.redirect(name, equal)
        self.define(name, AsFloat(), equal)

    def finish(self) -> Graph:
        """The edited graph, without the nodes that have lost their readers.

        A layer that was unused to begin with stays, since a trace shows it. The order is the
        original one. An added node follows the one that was being visited, unless that reads it.
        """
        for _ in self.visit():
            pass
        graph, outputs = self.original, tuple(self.outputs)
        unread = {name for name in graph.producers if not graph.readers[name]} - set(graph.outputs)
        nodes = self._in_order(ancestors(self.nodes, [*outputs, *unread]))
        inputs = {name: self.types[name] for name in graph.inputs}
        if (inputs, nodes, outputs) == (graph.inputs, graph.nodes, graph.outputs):
            return graph
        return Graph(inputs, nodes, outputs)

    def _in_order(self, names: set[str]) -> tuple[Node, ...]:
        """As in `nodes`, but a node's operands are moved before it where they come later."""
        ordered: dict[str, Node] = {}
        stack = [name for name in reversed(self.nodes) if name in names]
        while stack:
            node = self.nodes[stack[-1]]
            if missing := [x for x in node.operands if x in self.nodes and x not in ordered]:
                stack += reversed(missing)
            else:
                ordered.setdefault(stack.pop(), node)
        return tuple(ordered.values())


def as_pass(rule: Callable[[Rewriter, Node], None]) -> Callable[[Graph], Graph]:
    """The pass that applies a rule to each node."""

    @functools.wraps(rule)
    def apply(graph: Graph) -> Graph:
        rewriter = Rewriter(graph)
        for node in rewriter.visit():
            rule(rewriter, node)
        return rewriter.finish()

    return apply


def drop_unused(graph: Graph) -> Graph:
    """Removes the nodes on which no output depends."""
    needed = ancestors(graph.producers, graph.outputs)
    nodes = tuple(node for node in graph.nodes if node.name in needed)
    return graph if nodes == graph.nodes else replace(graph, nodes=nodes)


def ancestors(
    nodes: Mapping[str, Node], names: Sequence[str], through: tuple[type, ...] = (Operation,)
) -> set[str]:
    """The tensors `names`, and all that lead to them `through` operations of these types."""
    found, waiting = set(names), list(names)
    while waiting:
        node = nodes.get(waiting.pop())
        if node and isinstance(node.operation, through):
            waiting += set(node.operands) - found
            found.update(node.operands)
    return found
