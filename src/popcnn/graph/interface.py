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
_BYTES = {"int8": range(-128, 128), "uint8": range(256)}
LEAST_SCALE = 1e-37  # its reciprocal is a float32 too


@dataclass(frozen=True)
class Port:
    shape: tuple[int, ...]  # as declared, for one image
    dtype: str
    # Of a quantised one: the caller's integer `q` is the graph's `(q - zero) * scale`.
    scale: float = 0.0
    zero: int = 0

    def __post_init__(self) -> None:
        limits.DECLARED_AXES.require(len(self.shape), "an input or output")
        if self.dtype not in _TYPES or min(self.shape, default=1) < 1:
            raise ModelError(f"no input or output can be {self.dtype!r} of shape {self.shape}")
        is_byte = self.dtype in _BYTES and self.zero in _BYTES[self.dtype]
        if self.scale and not (is_byte and LEAST_SCALE <= self.scale <= 1 / LEAST_SCALE):
            raise ModelError(
                f"no {self.dtype} input or output can have the scale {self.scale} and the zero "
                f"point {self.zero}"
            )

    @property
    def byte_zero(self) -> int:
        """The zero point, as the graph's unsigned bytes have it."""
        return self.zero - _BYTES[self.dtype].start

    def takes(self, x: Array) -> bool:
        """Whether it is a batch of just this type and shape."""
        return bool(x.dtype == self.dtype) and x.shape[1:] == self.shape[1:]

    def to_floats(self, x: Array) -> Array:
        """From the integers or truths that it declares. Floats are the graph's own values."""
        if "float" in self.dtype or x.dtype.kind not in "biu":
            return x
        if self.scale and x.dtype != self.dtype and x.dtype.name in _BYTES:
            raise InputError(
                f"an input is {x.dtype}, but the model takes {self.dtype} or floats. For pixels, "
                f"use model.with_preprocessing(mean=..., scale=...)"
            )
        floats = x.astype(np.float32)
        if self.scale:
            floats -= self.zero
            floats *= self.scale
        return floats

    def from_graph(self, y: Array) -> Array:
        if self.scale:
            levels = _BYTES[self.dtype]
            y = np.fmin(np.fmax(np.rint(y / self.scale) + self.zero, levels[0]), levels[-1])
        return y.astype(self.dtype, copy=False)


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
        return [*map(Port.to_floats, self.inputs, inputs), *inputs[len(self.inputs) :]]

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
            arrays.append(port.from_graph(y) if isinstance(y, np.ndarray) else y)
        return arrays

    def with_rows(self, graph: Graph) -> Interface:
        """The same inputs, but dequantised outputs that have one row an image."""
        rows = [
            replace(port, shape=(1,) * self.has_batch + graph.types[name].shape)
            for port, name in zip(self.dequantized().outputs, graph.outputs, strict=True)
        ]
        return replace(self, outputs=tuple(rows))

    def dequantized(self) -> Interface:
        """With floats in place of quantised integers."""
        inputs, outputs = (
            tuple(Port(x.shape, "float32") if x.scale else x for x in ports)
            for ports in (self.inputs, self.outputs)
        )
        return Interface(inputs, outputs, self.has_batch)

    def _pairs(self, graph: Graph) -> list[tuple[Port, TensorType]]:
        types = [graph.types[name] for name in (*graph.inputs, *graph.outputs)]
        return list(zip(self.inputs + self.outputs, types, strict=True))


def _reshaped(x: Any, shape: tuple[int, ...]) -> Any:
    return x if tuple(x.shape) == shape else x.reshape(shape)
