"""The one convolution, for every format of input and weights. Dense is its whole-window case."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeGuard

import numpy as np

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.graph.operations.base import (
    Operation,
    along_channels,
    require_byte,
    require_format,
    require_map,
    require_per_channel,
)
from popcnn.graph.operations.integers import EXACT_IN_FLOAT32
from popcnn.graph.tensor import BINARY, FLOAT32, Array, Format, TensorType
from popcnn.graph.weights import Weights
from popcnn.graph.window import Window

_WEIGHTS_AT_ONCE = 2**22  # as floats, a large dense layer's binary weights would take gigabytes


@dataclass(frozen=True, eq=False)
class Conv(Operation):
    """Cross-correlation of `x - zero` with the weights, plus the bias.

    Integer weights on binary or unsigned input give exact integer sums, and all else gives floats.
    Outside the map, `x - zero` is `pad_value`. With no window it is dense: it reads a whole vector
    or map, and so needs no flatten.
    """

    weights: Weights  # (out, height, width, in / groups)
    window: Window | None
    groups: int = 1
    bias: Array = field(default_factory=lambda: np.zeros(0, np.float32))  # for float weights
    zero: int = 0  # for unsigned input
    pad_value: int = 0  # for binary input, it may be -1 or 1

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        self._require_formats(x)
        shape = self._result_shape(x)
        if x.format == BINARY or x.format.is_unsigned:
            reach = x.format.distance_from(self.zero)
            return TensorType(Format.symmetric(reach * int(self.weights.largest_total())), shape)
        sums = TensorType(FLOAT32, shape)
        if self.weights.format == FLOAT32:
            require_per_channel("biases", self.bias, sums)
            if not np.isfinite(self.weights.values()).all():
                raise ModelError("its weights hold NaN or infinity. Did training diverge?")
        return sums

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        # Floats are summed in float64, so that the reference has no order of summation.
        is_small = result.format.is_integer and result.bound <= EXACT_IN_FLOAT32
        x: Array = operands[0].astype(np.float32 if is_small else np.float64) - self.zero
        sums = self._slide(x, self.window, result) if self.window else self._multiply_whole(x)
        return sums + along_channels(self.bias, sums) if self.bias.size else sums

    def _multiply_whole(self, x: Array) -> Array:
        weights = self.weights.values().reshape(-1, self.weights.fan_in)
        rows = np.moveaxis(x, 1, -1).reshape(len(x), self.weights.fan_in)
        parts = np.array_split(weights, -(-weights.size // _WEIGHTS_AT_ONCE))
        return np.concatenate([rows @ part.T.astype(x.dtype) for part in parts], axis=1)

    def _slide(self, x: Array, window: Window, result: TensorType) -> Array:
        weights, groups, pixels = self.weights.values(), self.groups, math.prod(result.extent)
        batch, depth = len(x), weights.shape[-1]
        sums = np.zeros((batch, groups, len(weights) // groups, pixels), x.dtype)
        for row, column, met in window.slide(x, self.pad_value):
            filters = weights[:, row, column].reshape(groups, -1, depth).astype(x.dtype)
            values = met.reshape(batch, groups, depth, pixels)
            sums += filters * values if depth == 1 else filters @ values
        return sums.reshape(batch, *result.shape)

    def _require_formats(self, x: TensorType) -> None:
        if self.weights.format == FLOAT32:
            require_format(x, FLOAT32)
        elif self.weights.format == BINARY and self.window:
            self.window.require_overlap()
        require_byte("zero point", self.zero)
        if self.zero and not x.format.is_unsigned:
            raise ModelError(f"its input is {x.format.name}, which can have no zero point")
        if self.bias.size and self.weights.format != FLOAT32:
            raise ModelError("only float weights have a bias")
        if self.pad_value not in ((-1, 0, 1) if x.format == BINARY else (0,)):
            raise ModelError(
                f"it pads {x.format.name} with {self.pad_value}. Bits can be padded with "
                f"-1, 0 or 1, and numbers with 0"
            )

    def _result_shape(self, x: TensorType) -> tuple[int, ...]:
        shape, window, groups = self.weights.shape, self.window, self.groups
        if window is not None:
            require_map(x)
        if groups < 1 or x.channels % groups or shape[0] % groups or (groups > 1 and not window):
            raise ModelError(
                f"{groups} groups do not divide its {x.channels} input channels and "
                f"{shape[0]} filters"
            )
        taps, depth = window.size if window else x.extent, x.channels // groups
        if shape[1:] != (*taps, depth):
            raise ModelError(
                f"its weights are (out, height, width, in) = {shape}, but it needs "
                f"{taps[0]}x{taps[1]} taps of {depth} input channels"
            )
        limits.SUM_TERMS.require(self.weights.fan_in, "each of its sums")
        return (shape[0], *window.output_extent(x.extent)) if window else shape[:1]


def is_conv(operation: Operation | None, weights: Format) -> TypeGuard[Conv]:
    """Whether it is a convolution with weights of that format."""
    return isinstance(operation, Conv) and operation.weights.format == weights
