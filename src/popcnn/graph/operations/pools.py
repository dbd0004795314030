"""Maxima and means over windows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from popcnn.errors import ModelError
from popcnn.graph.operations.base import (
    Operation,
    require_format,
    require_integers,
    require_map,
)
from popcnn.graph.tensor import FLOAT32, Array, TensorType
from popcnn.graph.window import Window


@dataclass(frozen=True, eq=False)
class Pool(Operation):
    window: Window

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        require_map(x)
        if self.window.dilation != (1, 1):
            raise ModelError(f"only filters can be dilated, not a pool by {self.window.dilation}")
        self.window.require_overlap()
        return replace(x, shape=(x.channels, *self.window.output_extent(x.extent)))

    def _reduce(self, x: Array, result: TensorType, reduction: Callable[..., Array]) -> Array:
        # An axis at a time, on slices of the map: a window may be far larger than the map.
        window = self.window
        for axis in (0, 1):
            lines = np.moveaxis(x, 2 + axis, 0)
            starts = np.arange(result.extent[axis]) * window.stride[axis] - window.pad_before[axis]
            spans = (lines[max(at, 0) : at + window.size[axis]] for at in starts)
            x = np.stack([reduction(span, axis=0) for span in spans], axis=2 + axis)
        return x


@dataclass(frozen=True, eq=False)
class MaxPool(Pool):
    """The largest value under the window, which for bits is OR. Padding is ignored."""

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        return self._reduce(operands[0], result, np.max)


@dataclass(frozen=True, eq=False)
class MeanPool(Pool):
    """The sum under the window, over the cells inside the map or over the whole window."""

    counts_padding: bool = False

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        require_format(operands[0], FLOAT32)
        return super().infer(operands)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        x = operands[0].astype(np.float64)
        if self.counts_padding:
            return self._reduce(x, result, np.sum) / self.window.taps
        return self._reduce(x, result, np.mean)


@dataclass(frozen=True, eq=False)
class IntegerMean(Pool):
    """The exact mean of integers, to the nearest. Ties go up. It takes no padding."""

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        require_integers(operands[0])
        if self.window.is_padded:
            raise ModelError("a mean of integers cannot be padded")
        return super().infer(operands)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        total, taps = self._reduce(operands[0].astype(np.int64), result, np.sum), self.window.taps
        return np.asarray((total + taps // 2) // taps)
