"""The type of a value in a graph. Shapes leave out the batch, which is a run-time argument."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from popcnn import limits
from popcnn.errors import ModelError

Array = NDArray[Any]

MAX_ELEMENTS = limits.TENSOR_VALUES.most
MAX_RANK = 6
FEW_BITS = 4  # the widest operand of a few-bit layer
LARGEST_INTEGER = 2**31 - 1
LARGEST_FLOAT = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Format:
    """What a tensor or a layer's weights can hold: the integers from `low` to `high`, `step` apart.

    A step of 0 means float32. How values are stored is each back end's choice.
    """

    low: int
    high: int
    step: int = 1

    @classmethod
    def symmetric(cls, bound: int) -> Format:
        """All the integers that are no larger in magnitude."""
        return cls(-bound, bound)

    @property
    def is_integer(self) -> bool:
        return self.step > 0

    @property
    def is_unsigned(self) -> bool:
        """Whether these are quantised values of up to 8 bits. Their readers know the zero point."""
        return (self.low, self.step) == (0, 1) and 1 <= self.high <= 255

    @property
    def is_int32(self) -> bool:
        """Whether these are integers of no narrow format, such as a layer's sums."""
        return self not in _NAMES and not self.is_unsigned

    @property
    def is_few_bit(self) -> bool:
        return self.is_integer and self.bits <= FEW_BITS

    @property
    def count(self) -> int:
        """How many integers there are."""
        return (self.high - self.low) // self.step + 1

    @property
    def bits(self) -> int:
        return (self.count - 1).bit_length()

    @property
    def name(self) -> str:
        return f"uint{self.bits}" if self.is_unsigned else _NAMES.get(self, "integer")

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the arrays in which a caller passes or receives such values."""
        return np.dtype(np.uint8 if self.is_unsigned else np.int32 if self.is_int32 else np.float32)

    def digits_of(self, weights: Array) -> Array:
        """`(weights - low) // step` as uint8. The subtraction wraps, so it needs no wider type."""
        distances = weights.astype(np.int8, copy=False) - np.int8(self.low)
        return distances.view(np.uint8) // self.step

    def weights_of(self, digits: Array) -> Array:
        """The inverse of `digits_of`, as int8."""
        return (digits * self.step).view(np.int8) + self.low

    def distance_from(self, zero: int) -> int:
        """The largest, of any of its values."""
        return max(self.high - zero, zero - self.low)

    def holds(self, other: Format) -> bool:
        if not (self.is_integer and other.is_integer):
            return not self.is_integer
        on_grid = other.step % self.step == (other.low - self.low) % self.step == 0
        return on_grid and self.low <= other.low and other.high <= self.high


FLOAT32 = Format(0, 0, step=0)
BINARY = Format(-1, 1, step=2)
UINT8 = Format(0, 255)  # pixels too
INT8 = Format(-128, 127)  # of weights
TERNARY = Format(-1, 1)  # of weights
_NAMES = {FLOAT32: "float32", BINARY: "bits", INT8: "int8"}


@dataclass(frozen=True)
class TensorType:
    format: Format
    shape: tuple[int, ...]  # (C, H, W) for a map, (C,) for a vector; channels always come first

    def __post_init__(self) -> None:
        if not 1 <= len(self.shape) <= MAX_RANK or min(self.shape) < 1:
            raise ModelError(
                f"a tensor's shape is 1 to {MAX_RANK} lengths, all at least 1, not {self.shape}"
            )
        limits.TENSOR_VALUES.require(self.size, f"a tensor of shape {self.shape}")
        if self.bound > LARGEST_INTEGER:
            raise ModelError(f"its sums can reach {self.bound:,}, which 32 bits cannot hold")

    @property
    def bound(self) -> int:
        """Of integers: no value is larger in magnitude."""
        return max(-self.format.low, self.format.high)

    @property
    def channels(self) -> int:
        return self.shape[0]

    @property
    def extent(self) -> tuple[int, int]:
        """Height and width; a vector is a map of one pixel, and middle axes count as rows."""
        return (math.prod(self.shape[1:-1]), self.shape[-1]) if len(self.shape) > 1 else (1, 1)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def narrowest_dtype(self) -> np.dtype[Any]:
        """The smallest type that holds every reachable number."""
        if self.format.is_int32:
            return np.min_scalar_type(-self.bound - 1)
        return self.format.dtype
