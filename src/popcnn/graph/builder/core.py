"""A builder's record of tensors and nodes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from popcnn.errors import ModelError, naming
from popcnn.graph import operations as ops
from popcnn.graph.builder import arguments
from popcnn.graph.graph import Graph, Node
from popcnn.graph.tensor import FLOAT32, TensorType


@dataclass(frozen=True)
class Tensor:
    """A layer's output, to pass to later layers. Its shape leaves out the batch."""

    name: str
    shape: tuple[int, ...]


class Core:
    def __init__(self) -> None:
        self._inputs: dict[str, TensorType] = {}
        self._nodes: list[Node] = []
        self._types: dict[str, TensorType] = {}
        self._tensors: dict[str, Tensor] = {}

    def input(self, shape: Sequence[int], *, name: str | None = None) -> Tensor:
        """A float32 input of shape (C, H, W) or (C,)."""
        name = self._name(name, "input")
        if name in self._types:
            raise ModelError(f"input {name!r}: an earlier layer has the same name")
        lengths = arguments.integers(shape, "shape")
        if len(lengths) not in (1, 3):
            raise ModelError(
                f"an input's shape is (channels, height, width) or (channels,), not {lengths}"
            )
        self._inputs[name] = self._types[name] = TensorType(FLOAT32, lengths)
        return self._tensor(name)

    def _graph(self, outputs: Sequence[Tensor]) -> Graph:
        if not all(map(self._owns, outputs)):
            raise ModelError("each output must be a tensor that this builder returned")
        return Graph(dict(self._inputs), tuple(self._nodes), tuple(x.name for x in outputs))

    def _add(self, name: str, make: Callable[[], ops.Operation], *operands: Tensor) -> Tensor:
        with naming(f"layer {name!r}"):
            if not all(map(self._owns, operands)):
                raise ModelError("its input must be a tensor that this builder returned")
            node = Node(name, make(), tuple(x.name for x in operands))
        self._types[name] = node.infer(self._types)
        self._nodes.append(node)
        return self._tensor(name)

    def _add_on_floats(
        self, name: str, make: Callable[[], ops.Operation], *operands: Tensor
    ) -> Tensor:
        return self._add(name, make, *map(self._as_floats, operands))

    def _as_floats(self, x: Tensor) -> Tensor:
        if not self._owns(x) or self._types[x.name].format == FLOAT32:
            return x
        return self._add(self._name(None, f"{x.name}.floats"), ops.AsFloat, x)

    def _tensor(self, name: str) -> Tensor:
        return self._tensors.setdefault(name, Tensor(name, self._types[name].shape))

    def _owns(self, x: object) -> bool:
        # By identity: two builders give their layers the same names.
        return isinstance(x, Tensor) and self._tensors.get(x.name) is x

    def _name(self, given: str | None, stem: str) -> str:
        if given is not None:
            return str(given)
        numbered = (f"{stem}{number}" for number in itertools.count(1))
        return next(name for name in numbered if name not in self._types)


def build_graph(builder: Core, *outputs: Tensor) -> Graph:
    return builder._graph(outputs)
