"""Element-wise operations that take or give integers. Each back end writes these itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from popcnn.errors import ModelError
from popcnn.graph.operations.base import (
    Operation,
    along_channels,
    require_byte,
    require_finite,
    require_format,
    require_integers,
    require_numbers,
    require_per_channel,
)
from popcnn.graph.tensor import (
    BINARY,
    FLOAT32,
    LARGEST_INTEGER,
    UINT8,
    Array,
    Format,
    TensorType,
)

EXACT_IN_FLOAT32 = 2**24
# Within these, no step of a Rescale overflows 64 bits.
MAX_BIAS, MAX_SHIFT = 2**61, 62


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
        return TensorType(BINARY, x.shape)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        (x,) = operands
        return np.where(x >= along_channels(self.levels, x), np.int8(1), np.int8(-1))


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
        if x.format.is_int32 and shortcut.format.is_int32:
            return TensorType(Format.symmetric(x.bound + shortcut.bound), x.shape)
        return TensorType(FLOAT32, x.shape)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        total, shortcut = (operand.astype(result.format.dtype) for operand in operands)
        total[:, : self.channels] += shortcut[:, : self.channels]
        return total


@dataclass(frozen=True, eq=False)
class Truncate(Operation):
    """Floats to integers, toward zero. It saturates at +-`bound`, and NaN becomes 0."""

    bound: int = EXACT_IN_FLOAT32

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        if x.format != FLOAT32:
            raise ModelError(f"only floats can be truncated, and its input is {x.format.name}")
        if not 0 <= self.bound <= EXACT_IN_FLOAT32:
            raise ModelError(f"its bound is from 0 to {EXACT_IN_FLOAT32:,}, not {self.bound}")
        return TensorType(Format.symmetric(self.bound), x.shape)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        truncated: Array = np.trunc(np.nan_to_num(operands[0]))
        return truncated.clip(-self.bound, self.bound)


@dataclass(frozen=True, eq=False)
class Quantize(Operation):
    """`rint(x * factor) + zero`, saturated to 0 and `high`. Ties go to even, and NaN gives 0."""

    factor: float
    zero: int
    high: int = UINT8.high

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        require_format(operands[0], FLOAT32)
        require_byte("zero point", self.zero)
        require_byte("highest level", self.high, low=1)
        require_finite("factor", self.factor)
        if not np.float32(self.factor) > 0:
            raise ModelError(f"its factor must be positive, not {self.factor}")
        return TensorType(Format(0, self.high), operands[0].shape)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        steps = np.rint(operands[0] * np.float32(self.factor))
        return np.asarray(np.fmin(np.fmax(steps + self.zero, 0), self.high))


@dataclass(frozen=True, eq=False)
class AsFloat(Operation):
    """The same values as float32. Bits become +1 and -1."""

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        return TensorType(FLOAT32, operands[0].shape)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        return operands[0]


@dataclass(frozen=True, eq=False)
class Rescale(Operation):
    """`(x * factor + bias) >> shift`, exactly, and then saturated to the range `low` to `high`.

    The shift floors. Half a step in the bias makes it round, and zero points go there too.
    """

    factors: Array  # int32; one, or one a channel
    biases: Array  # int64; likewise
    shift: int
    low: int
    high: int
    gives_bytes: bool = False

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        require_integers(x)
        _require_table("factors", self.factors, np.int32, x)
        _require_table("biases", self.biases, np.int64, x)
        if not -MAX_BIAS <= self.biases.min() <= self.biases.max() <= MAX_BIAS:
            raise ModelError("its biases must be at most 2**61 in magnitude")
        if not 0 <= self.shift <= MAX_SHIFT:
            raise ModelError(f"its shift is from 0 to {MAX_SHIFT}, not {self.shift}")
        least, most = (0, 255) if self.gives_bytes else (-LARGEST_INTEGER, LARGEST_INTEGER)
        if not least <= self.low <= self.high <= most:
            raise ModelError(
                f"its limits must be in order, from {least:,} to {most:,}, "
                f"not {self.low:,} and {self.high:,}"
            )
        if self.gives_bytes:
            return TensorType(UINT8, x.shape)
        ends = (self.finish(end) for end in self.reach(x))
        return TensorType(Format.symmetric(max(map(abs, ends))), x.shape)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        x: Array = operands[0].astype(np.int64)
        x *= along_channels(self.factors, x)
        x += along_channels(self.biases, x)
        return np.asarray(np.clip(x >> self.shift, self.low, self.high))

    def finish(self, total: int) -> int:
        """The result for a value of `x * factor + bias`."""
        return min(max(total >> self.shift, self.low), self.high)

    def reach(self, x: TensorType) -> tuple[int, int]:
        """The least and the greatest `x * factor + bias`."""
        ends = (x.format.low, x.format.high)
        totals = np.array(ends, np.int64)[:, None] * self.factors + self.biases
        return int(totals.min()), int(totals.max())

    def needs_64_bits(self, x: TensorType) -> tuple[bool, bool]:
        """Before the shift, and after it. Only the total counts: its terms may wrap round."""
        largest = max(map(abs, self.reach(x)))
        return largest > LARGEST_INTEGER or self.shift > 31, largest >> self.shift > LARGEST_INTEGER


def _require_table(what: str, values: Array, dtype: type[np.generic], x: TensorType) -> None:
    if values.dtype != dtype or values.shape not in ((1,), (x.channels,)):
        raise ModelError(
            f"it needs 1 or {x.channels} {np.dtype(dtype)} {what}, "
            f"not {values.dtype} of shape {values.shape}"
        )
