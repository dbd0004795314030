"""Fixed-point arithmetic, with no float in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from popcnn.errors import ModelError
from popcnn.graph.operations.base import Operation, along_channels, require_kind
from popcnn.graph.tensor import LARGEST_INTEGER, Array, Kind, TensorType

# Within these, no step overflows 64 bits.
MAX_BIAS, MAX_SHIFT = 2**61, 62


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
        require_kind(x, Kind.INTEGER, Kind.BYTES, Kind.PIXELS)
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
            return TensorType(Kind.BYTES, x.shape)
        ends = (self.finish(end) for end in self.reach(x))
        return TensorType(Kind.INTEGER, x.shape, max(map(abs, ends)))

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
        ends = (-x.bound, x.bound) if x.kind is Kind.INTEGER else (0, 255)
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
