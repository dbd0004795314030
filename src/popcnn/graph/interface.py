"""The shapes and types that a source model declares, where its graph's own cannot say them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from popcnn import limits
from popcnn.errors import InputError, ModelError
from popcnn.graph.graph import Graph
from popcnn.graph.tensor import Array, TensorType

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TYPES = ("float16", "float32", "float64", "bool", *_INTEGERS)


@dataclass(frozen=True)
class Port:
    shape: tuple[int, ...]  # as declared, for one image
    dtype: str

    def __post_init__(self) -> None:
        limits.DECLARED_AXES.require(len(self.shape), "an input or output")
        if self.dtype not in _TYPES or min(self.shape, default=1) < 1:
            raise ModelError(f"no input or output can be {self.dtype!r} of shape {self.shape}")


@dataclass(frozen=True)
class Interface:
    """With a batch, images lie one after another along each array's first axis.

    Without one, the arrays have exactly the declared shapes, or one more axis for several calls.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    has_batch: bool = True

    @classmethod
    def implied_by(cls, graph: Graph) -> Interface:
        def ports(names: Iterable[str]) -> tuple[Port, ...]:
            tensors = (graph.types[name] for name in names)
            return tuple(Port((1, *x.shape), x.format.dtype.name) for x in tensors)

        return cls(ports(graph.inputs), ports(graph.outputs))

    def is_implied_by(self, graph: Graph) -> bool:
        return self == self.implied_by(graph)

    def require_suits(self, graph: Graph) -> None:
        counts = (len(self.inputs), len(self.outputs))
        if counts != (len(graph.inputs), len(graph.outputs)) or any(
            math.prod(port.shape) != x.size for port, x in self._pairs(graph)
        ):
            raise ModelError("its declared inputs and outputs are not those of its graph")

    def is_one_call(self, inputs: Sequence[Any]) -> bool:
        """Whether the inputs have the declared shapes of a model without a batch."""
        declared = [port.shape for port in self.inputs]
        return not self.has_batch and [tuple(np.shape(x)) for x in inputs] == declared

    def for_graph(self, inputs: Sequence[Any], graph: Graph) -> list[Any]:
        """The inputs in the graph's shapes. One that is not as declared is left for its checks."""
        if len(inputs) != len(self.inputs):
            return list(inputs)
        is_one_call, arrays = self.is_one_call(inputs), []
        for x, port, source in zip(inputs, self.inputs, graph.inputs.values(), strict=True):
            shape = tuple(x.shape)
            if is_one_call:
                x = _reshaped(x, (1, *source.shape))
            elif shape and shape[1:] == port.shape[self.has_batch :]:
                x = _reshaped(x, (shape[0], *source.shape))
            elif not self.has_batch:
                found = [tuple(x.shape) for x in inputs]
                raise InputError(
                    f"the model's first axis is not a batch, so its inputs must have the shapes "
                    f"{[port.shape for port in self.inputs]}, not {found}"
                )
            arrays.append(x)
        return arrays

    def as_floats(self, inputs: Sequence[Array]) -> list[Array]:
        """Converts the integers and truths that the model declares."""
        whole = {index for index, port in enumerate(self.inputs) if "float" not in port.dtype}
        return [
            x.astype(np.float32) if index in whole and x.dtype.kind in "biu" else x
            for index, x in enumerate(inputs)
        ]

    def as_declared(self, outputs: Sequence[Any], is_one_call: bool) -> list[Any]:
        """GPU arrays keep the kernels' types, since a conversion would be one more launch."""
        arrays = []
        for y, port in zip(outputs, self.outputs, strict=True):
            shape, batch = port.shape, y.shape[0]
            if self.has_batch and batch != 1:
                shape = (batch * math.prod(shape[:1]), *shape[1:])
            elif not self.has_batch and not is_one_call:
                shape = (batch, *shape)
            y = _reshaped(y, shape)
            arrays.append(y.astype(port.dtype, copy=False) if isinstance(y, np.ndarray) else y)
        return arrays

    def with_rows(self, graph: Graph) -> Interface:
        """The same inputs, but outputs that have one row an image."""
        rows = [
            replace(port, shape=(1,) * self.has_batch + graph.types[name].shape)
            for port, name in zip(self.outputs, graph.outputs, strict=True)
        ]
        return replace(self, outputs=tuple(rows))

    def _pairs(self, graph: Graph) -> list[tuple[Port, TensorType]]:
        types = [graph.types[name] for name in (*graph.inputs, *graph.outputs)]
        return list(zip(self.inputs + self.outputs, types, strict=True))


def _reshaped(x: Any, shape: tuple[int, ...]) -> Any:
    return x if tuple(x.shape) == shape else x.reshape(shape)
