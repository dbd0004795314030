"""The operations that an epilogue is made of."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from popcnn.errors import ModelError
from popcnn.graph.operations.arithmetic import require_alike, spread_gate
from popcnn.graph.operations.base import (
    Operation,
    along_channels,
    require_byte,
    require_finite,
    require_kind,
    require_numbers,
    require_per_channel,
)
from popcnn.graph.tensor import Array, Kind, TensorType

TRUNCATE_LIMIT = 2**24


@dataclass(frozen=True, eq=False)
class Threshold(Operation):
    """+1 where `x >= level`, else -1. So the sign of 0 is +1, and that of NaN is -1."""

    levels: Array

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        require_numbers(x)
        if x.bound >= 2**30:  # kernels subtract the level in 32 bits
            raise ModelError(f"its input can reach {x.bound:,}, past the limit of 2**30")
        require_per_channel("thresholds", self.levels, x, allow_infinite=True)
        return TensorType(Kind.BITS, x.shape)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        (x,) = operands
        return np.where(x >= along_channels(self.levels, x), np.int8(1), np.int8(-1))


@dataclass(frozen=True, eq=False)
class Affine(Operation):
    """`x * scale + bias` in float32, rounded after each step: never a fused multiply-add."""

    scale: Array
    bias: Array

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        require_numbers(x)
        require_per_channel("scales", self.scale, x)
        require_per_channel("biases", self.bias, x)
        return TensorType(Kind.FLOAT, x.shape)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        x: Array = operands[0].astype(np.float32)
        x *= along_channels(self.scale, x)
        x += along_channels(self.bias, x)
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
        require_numbers(x)
        require_per_channel("means", self.mean, x)
        require_per_channel("scales", self.scale, x)
        return TensorType(Kind.FLOAT, x.shape)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        x: Array = operands[0].astype(np.float32)
        x -= along_channels(self.mean, x)
        x *= along_channels(self.scale, x)
        return x


@dataclass(frozen=True, eq=False)
class Add(Operation):
    """Adds the first `channels` channels of the second operand to those of the first."""

    arity = 2
    channels: int

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        x, shortcut = operands
        require_numbers(x)
        require_numbers(shortcut)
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
class Multiply(Operation):
    """By a tensor of the same shape, or by a gate: one value for each channel of each image."""

    arity = 2

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        return require_alike(operands, allow_gates=True)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        x, factor = operands
        return np.asarray(x * spread_gate(factor, x))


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


@dataclass(frozen=True, eq=False)
class Quantize(Operation):
    """`rint(x * factor) + zero`, saturated to a byte. Ties go to even, and NaN becomes byte 0."""

    factor: float
    zero: int

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        require_kind(operands[0], Kind.FLOAT)
        require_byte("zero point", self.zero)
        require_finite("factor", self.factor)
        if not np.float32(self.factor) > 0:
            raise ModelError(f"its factor must be positive, not {self.factor}")
        return TensorType(Kind.BYTES, operands[0].shape)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        steps = np.rint(operands[0] * np.float32(self.factor))
        return np.asarray(np.fmin(np.fmax(steps + self.zero, 0), 255))


@dataclass(frozen=True, eq=False)
class AsFloat(Operation):
    """The same values as float32. Bits become +1 and -1."""

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        return TensorType(Kind.FLOAT, operands[0].shape)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        return operands[0]
