"""A network as named tensors and the operations between them."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from popcnn import limits
from popcnn.errors import ModelError, naming
from popcnn.graph.operations import Operation
from popcnn.graph.tensor import UINT8, TensorType


@dataclass(frozen=True, eq=False)
class Node:
    name: str  # of the layer, and of the tensor that it gives
    operation: Operation
    operands: tuple[str, ...]

    def infer(self, types: Mapping[str, TensorType]) -> TensorType:
        """The type of this node's result, given those of all earlier tensors."""
        with naming(f"layer {self.name!r}"):
            if self.name in types:
                raise ModelError("an earlier layer has the same name. Rename one of them")
            arity = self.operation.arity or max(len(self.operands), 1)
            if len(self.operands) != arity:
                raise ModelError(f"it takes {arity} inputs, not {self.operands}")
            for operand in self.operands:
                if operand not in types:
                    raise ModelError(f"it reads {operand!r}, which no earlier layer gives")
            return self.operation.infer([types[operand] for operand in self.operands])


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run. A graph that exists is well typed."""

    inputs: Mapping[str, TensorType]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    types: Mapping[str, TensorType] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        limits.OPERATIONS.require(len(self.nodes), "the model")
        types = dict(self.inputs)
        for node in self.nodes:
            types[node.name] = node.infer(types)
        object.__setattr__(self, "types", types)
        if not self.outputs:
            raise ModelError("a network needs at least one output")
        for output in self.outputs:
            if output not in self.producers:
                raise ModelError(f"the output {output!r} is not the name of a layer")

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def readers(self) -> Mapping[str, list[Node]]:
        readers: dict[str, list[Node]] = {name: [] for name in self.types}
        for node in self.nodes:
            for operand in node.operands:
                readers[operand].append(node)
        return readers

    def is_pixels(self, name: str) -> bool:
        """Whether it is an input of uint8, which a caller gives with its channels last."""
        return name in self.inputs and self.inputs[name].format == UINT8

    def only_reader(self, name: str) -> Node | None:
        """The one node that sees a tensor, if no other node and no caller does."""
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and name not in self.outputs else None


def unused_name(wanted: str, taken: Container[str]) -> str:
    """`wanted`, with primes if that is taken."""
    while wanted in taken:
        wanted += "'"
    return wanted
