"""The type of a value in a graph. Shapes leave out the batch, which is a run-time argument."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from popcnn import limits
from popcnn.errors import ModelError

Array = NDArray[Any]

MAX_ELEMENTS = limits.TENSOR_VALUES.most
MAX_RANK = 6
LARGEST_INTEGER = 2**31 - 1
LARGEST_FLOAT = float(np.finfo(np.float32).max)


class Kind(Enum):
    BITS = "bits"  # +1 or -1
    PIXELS = "uint8"
    BYTES = "int8"  # quantised numbers, from 0 to 255; each reader knows their zero point
    INTEGER = "integer"
    FLOAT = "float32"

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the arrays in which a caller passes or receives such values."""
        if self in (Kind.PIXELS, Kind.BYTES):
            return np.dtype(np.uint8)
        return np.dtype(np.int32 if self is Kind.INTEGER else np.float32)


@dataclass(frozen=True)
class TensorType:
    kind: Kind
    shape: tuple[int, ...]  # (C, H, W) for a map, (C,) for a vector; channels always come first
    bound: int = 0  # of integers: no value is larger in magnitude

    def __post_init__(self) -> None:
        if not 1 <= len(self.shape) <= MAX_RANK or min(self.shape) < 1:
            raise ModelError(
                f"a tensor's shape is 1 to {MAX_RANK} lengths, all at least 1, not {self.shape}"
            )
        limits.TENSOR_VALUES.require(self.size, f"a tensor of shape {self.shape}")
        if self.bound > LARGEST_INTEGER:
            raise ModelError(f"its sums can reach {self.bound:,}, which 32 bits cannot hold")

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
        if self.kind is Kind.INTEGER:
            return np.min_scalar_type(-self.bound - 1)
        return self.kind.dtype
