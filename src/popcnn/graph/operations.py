"""Every operation, with its shape rule (`infer`) and its meaning in NumPy (`evaluate`).

Arrays are NCHW or NC, of their kind's `dtype`. Class and field names are part of the model file.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from popcnn.errors import ModelError
from popcnn.graph.bits import Signs
from popcnn.graph.tensor import Array, Kind, TensorType
from popcnn.graph.window import Window

# Sums of this many signs, or fewer, are exact in float32.
MAX_FAN_IN = 2**24
TRUNCATE_LIMIT = 2**24


class Operation(ABC):
    arity: ClassVar[int] = 1

    @abstractmethod
    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        """The result's type; a `ModelError` if the operands do not suit."""

    @abstractmethod
    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        """The result, in any NumPy type that holds it."""


@dataclass(frozen=True, eq=False)
class Conv(Operation):
    """Cross-correlation with +-1 filters. Taps outside the map contribute 0."""

    weights: Signs  # (out, height, width, in)
    window: Window

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        _require_map(x)
        return _product_type(x, self.weights, self.window.size, self.window.output_extent(x.extent))

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        weights = self.weights.values()
        x = operands[0].astype(_summing_dtype(result))
        sums = np.zeros((len(x), *result.extent, result.channels), x.dtype)
        for row, column, met in self.window.slide(x):
            sums += np.tensordot(met, weights[:, row, column].astype(x.dtype), axes=(1, 1))
        return sums.transpose(0, 3, 1, 2)


@dataclass(frozen=True, eq=False)
class Dense(Operation):
    """A product of +-1 weights with a whole vector or map, so it needs no flatten before it."""

    weights: Signs  # (out, height, width, in); height and width are 1 for a vector

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        return _product_type(operands[0], self.weights, operands[0].extent, ())

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        weights = self.weights.values().reshape(result.channels, -1)
        x = np.moveaxis(operands[0], 1, -1).reshape(len(operands[0]), weights.shape[1])
        x = x.astype(_summing_dtype(result))
        # A few rows at a time: as floats, a large layer's weights would take gigabytes.
        parts = np.array_split(weights, -(-weights.size // 2**22))
        return np.concatenate([x @ part.T.astype(x.dtype) for part in parts], axis=1)


@dataclass(frozen=True, eq=False)
class MaxPool(Operation):
    """The largest value under the window, which for bits is OR. Padding is ignored."""

    window: Window

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        _require_map(x)
        return replace(x, shape=(x.channels, *self.window.output_extent(x.extent)))

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        # An axis at a time, on slices of the map: a window may be far larger than the map.
        x, window = operands[0], self.window
        for axis in (0, 1):
            lines = np.moveaxis(x, 2 + axis, 0)
            starts = np.arange(result.extent[axis]) * window.stride[axis] - window.pad_before[axis]
            maxima = [lines[max(at, 0) : at + window.size[axis]].max(axis=0) for at in starts]
            x = np.stack(maxima, axis=2 + axis)
        return x


@dataclass(frozen=True, eq=False)
class Threshold(Operation):
    """+1 where `x >= level`, else -1. So the sign of 0 is +1, and that of NaN is -1."""

    levels: Array

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        _require_numbers(x)
        _require_per_channel("thresholds", self.levels, x, allow_infinite=True)
        return TensorType(Kind.BITS, x.shape)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        (x,) = operands
        return np.where(x >= _along_channels(self.levels, x), np.int8(1), np.int8(-1))


@dataclass(frozen=True, eq=False)
class Affine(Operation):
    """`x * scale + bias` in float32, rounded after each step: never a fused multiply-add."""

    scale: Array
    bias: Array

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        _require_numbers(x)
        _require_per_channel("scales", self.scale, x)
        _require_per_channel("biases", self.bias, x)
        return TensorType(Kind.FLOAT, x.shape)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        x: Array = operands[0].astype(np.float32)
        x *= _along_channels(self.scale, x)
        x += _along_channels(self.bias, x)
        return x


@dataclass(frozen=True, eq=False)
class Normalize(Operation):
    """`(x - mean) * scale` in float32: from pixels to the network's input."""

    mean: Array
    scale: Array

    @property
    def pixel_magnitude(self) -> float:
        """No result for a pixel is larger in magnitude."""
        return float(np.abs((np.array([[0.0], [255.0]]) - self.mean) * self.scale).max())

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        _require_numbers(x)
        _require_per_channel("means", self.mean, x)
        _require_per_channel("scales", self.scale, x)
        return TensorType(Kind.FLOAT, x.shape)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        x: Array = operands[0].astype(np.float32)
        x -= _along_channels(self.mean, x)
        x *= _along_channels(self.scale, x)
        return x


@dataclass(frozen=True, eq=False)
class Add(Operation):
    """Adds the first `channels` channels of the second operand to those of the first."""

    arity = 2
    channels: int

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        x, shortcut = operands
        _require_numbers(x)
        _require_numbers(shortcut)
        if x.shape[1:] != shortcut.shape[1:]:
            raise ModelError(
                f"it adds a tensor of shape {shortcut.shape} to one of shape {x.shape}. "
                f"Their heights and widths must be equal"
            )
        if not 1 <= self.channels <= min(x.channels, shortcut.channels):
            raise ModelError(
                f"it adds {self.channels} channels of a tensor that has {shortcut.channels} "
                f"to one that has {x.channels}"
            )
        if x.kind is shortcut.kind is Kind.INTEGER:
            return TensorType(Kind.INTEGER, x.shape, x.bound + shortcut.bound)
        return TensorType(Kind.FLOAT, x.shape)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        total, shortcut = (operand.astype(result.kind.dtype) for operand in operands)
        total[:, : self.channels] += shortcut[:, : self.channels]
        return total


@dataclass(frozen=True, eq=False)
class Truncate(Operation):
    """Floats to integers, toward zero. It saturates at +-`bound`, and NaN becomes 0."""

    bound: int = TRUNCATE_LIMIT

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        if x.kind is not Kind.FLOAT:
            raise ModelError(f"only floats can be truncated, and its input is {x.kind.value}")
        if not 0 <= self.bound <= TRUNCATE_LIMIT:
            raise ModelError(f"its bound is from 0 to {TRUNCATE_LIMIT:,}, not {self.bound}")
        return TensorType(Kind.INTEGER, x.shape, self.bound)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        truncated: Array = np.trunc(np.nan_to_num(operands[0]))
        return truncated.clip(-self.bound, self.bound)


OPERATIONS: tuple[type[Operation], ...] = (
    Add,
    Affine,
    Conv,
    Dense,
    MaxPool,
    Normalize,
    Threshold,
    Truncate,
)


def _product_type(
    x: TensorType, weights: Signs, taps: tuple[int, int], extent: tuple[int, ...]
) -> TensorType:
    if weights.shape[1:] != (*taps, x.channels):
        raise ModelError(
            f"its weights are (out, height, width, in) = {weights.shape}, but it needs "
            f"{taps[0]}x{taps[1]} taps of {x.channels} input channels"
        )
    fan_in = weights.size // weights.shape[0]
    if fan_in > MAX_FAN_IN:
        raise ModelError(f"each output sums {fan_in:,} values, past the limit of {MAX_FAN_IN:,}")
    shape = (weights.shape[0], *extent)
    if x.kind is Kind.BITS:
        return TensorType(Kind.INTEGER, shape, fan_in)
    return TensorType(Kind.FLOAT, shape)


def _summing_dtype(result: TensorType) -> type[np.floating]:
    # Floats are summed in float64, so that the oracle does not depend on an order of summation.
    return np.float32 if result.kind is Kind.INTEGER else np.float64


def _along_channels(values: Array, x: Array) -> Array:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _require_map(x: TensorType) -> None:
    if len(x.shape) != 3:
        raise ModelError(f"it needs a map, but its input is a vector of {x.channels} values")


def _require_numbers(x: TensorType) -> None:
    if x.kind is Kind.BITS:
        raise ModelError("it needs numbers, but its input is bits. Put a product before it")


def _require_per_channel(
    what: str, values: Array, x: TensorType, allow_infinite: bool = False
) -> None:
    if values.dtype != np.float32 or values.shape != (x.channels,):
        raise ModelError(
            f"it needs {x.channels} float32 {what}, one a channel, "
            f"not {values.dtype} of shape {values.shape}"
        )
    bad = np.isnan(values) if allow_infinite else ~np.isfinite(values)
    if bad.any():
        channel = int(bad.argmax())
        raise ModelError(f"its {what} hold {values[channel]} at channel {channel}")
