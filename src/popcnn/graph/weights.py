"""A layer's weights, each stored at its own width."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.graph.tensor import BINARY, FLOAT32, INT8, Array, Format

_FORMATS = {"bool": BINARY, "int8": INT8, "float32": FLOAT32}


@dataclass(frozen=True, eq=False)
class Weights:
    """Binary ones are packed: bit `i % 8` of byte `i // 8` is set where value `i` is +1."""

    format: Format
    shape: tuple[int, ...]
    data: Array

    def __post_init__(self) -> None:
        limits.DECLARED_AXES.require(len(self.shape), "the shape of its weights")
        if self.format not in _FORMATS.values():
            raise ModelError(f"its weights are of the unknown {self.format}. Upgrade popcnn")
        if min(self.shape, default=0) < 1:
            raise ModelError(f"weights of shape {self.shape} are empty")
        is_packed = self.format == BINARY
        dtype = np.dtype("uint8" if is_packed else self.format.name)
        shape = (-(-self.size // 8),) if is_packed else self.shape
        if (self.data.dtype, self.data.shape) != (dtype, shape):
            raise ModelError(
                f"weights of shape {self.shape} take {math.prod(shape):,} of {dtype}, "
                f"but there is {self.data.dtype} of shape {self.data.shape}"
            )

    @classmethod
    def of(cls, values: Array) -> Weights:
        """From float32, from int8, or from booleans that are true for +1."""
        format = _FORMATS[values.dtype.name]
        if format == BINARY:
            return cls(format, values.shape, np.packbits(values, axis=None, bitorder="little"))
        return cls(format, values.shape, np.ascontiguousarray(values))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def fan_in(self) -> int:
        """The weights of one filter."""
        return math.prod(self.shape[1:])

    def values(self) -> Array:
        """As float32 or int8. It may be `data` itself."""
        if self.format != BINARY:
            return self.data
        values = self.positive().view(np.int8)
        values += values
        values -= 1
        return values

    def largest_total(self) -> float:
        """Of the magnitudes in one filter."""
        if self.format == BINARY:
            return self.fan_in
        sizes = np.abs(self.data).reshape(len(self.data), -1)
        if self.format == INT8:  # -128 is its own magnitude, and 128 as an unsigned byte
            return float(sizes.view(np.uint8).sum(1, np.uint32).max())  # within `SUM_TERMS`
        return float(sizes.sum(1, np.float64).max())

    def rearranged(self, move: Callable[[Array], Array]) -> Weights:
        return Weights.of(move(self.positive() if self.format == BINARY else self.data))

    def positive(self) -> Array:
        """Of binary weights, a new boolean array: true for +1."""
        bits = np.unpackbits(self.data, count=self.size, bitorder="little")
        return bits.view(np.bool_).reshape(self.shape)

    def tap_bytes(self) -> Array:
        """Of binary weights, the last axis in whole bytes with 0 to spare. It may be a view."""
        if self.shape[-1] % 8:
            return np.packbits(self.positive(), axis=-1, bitorder="little")
        return self.data.reshape(*self.shape[:-1], -1)
