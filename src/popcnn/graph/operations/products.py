"""Convolutions and dense layers: with +-1, float32 or int8 weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.graph.bits import Signs
from popcnn.graph.operations.base import (
    Operation,
    along_channels,
    require_byte,
    require_kind,
    require_map,
    require_per_channel,
)
from popcnn.graph.tensor import Array, Kind, TensorType
from popcnn.graph.window import Window


@dataclass(frozen=True, eq=False)
class Conv(Operation):
    """Cross-correlation with +-1 filters. Outside the map lies `pad_value`: 0, or a sign."""

    weights: Signs  # (out, height, width, in / groups)
    window: Window
    pad_value: int = 0
    groups: int = 1

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        require_map(x)
        self.window.require_overlap()
        if self.pad_value not in ((-1, 0, 1) if x.kind is Kind.BITS else (0,)):
            raise ModelError(
                f"it pads {x.kind.value} with {self.pad_value}. Bits can be padded with "
                f"-1, 0 or 1, and numbers with 0"
            )
        shape = _result_shape(x, self.weights.shape, self.window, self.groups)
        return _signed_sums(x, self.weights, shape)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        x, weights = operands[0].astype(_summing_dtype(result)), self.weights.values()
        return _correlate(x, weights, self.window, self.groups, result, self.pad_value)


@dataclass(frozen=True, eq=False)
class Dense(Operation):
    """A product of +-1 weights with a whole vector or map, so it needs no flatten before it."""

    weights: Signs  # (out, height, width, in); height and width are 1 for a vector

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        return _signed_sums(x, self.weights, _result_shape(x, self.weights.shape, None))

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        weights = self.weights.values().reshape(result.channels, -1)
        x = np.moveaxis(operands[0], 1, -1).reshape(len(operands[0]), weights.shape[1])
        x = x.astype(_summing_dtype(result))
        # A few rows at a time: as floats, a large layer's weights would take gigabytes.
        parts = np.array_split(weights, -(-weights.size // 2**22))
        return np.concatenate([x @ part.T.astype(x.dtype) for part in parts], axis=1)


@dataclass(frozen=True, eq=False)
class FloatProduct(Operation):
    """Cross-correlation plus a bias. With no window it is dense: it reads a whole vector or map."""

    weights: Array  # float32 (out, height, width, in / groups)
    bias: Array
    window: Window | None
    groups: int = 1

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        require_kind(x, Kind.FLOAT)
        _require_filters(self.weights, np.float32)
        if not np.isfinite(self.weights).all():
            raise ModelError("its weights hold NaN or infinity. Did training diverge?")
        sums = TensorType(
            Kind.FLOAT, _result_shape(x, self.weights.shape, self.window, self.groups)
        )
        require_per_channel("biases", self.bias, sums)
        return sums

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        sums = _correlate(
            operands[0].astype(np.float64), self.weights, self.window, self.groups, result
        )
        sums += along_channels(self.bias, sums)
        return sums


@dataclass(frozen=True, eq=False)
class ByteProduct(Operation):
    """Exact sums of `(byte - zero) * weight`. Taps outside the map contribute 0.

    With no window it is dense.
    """

    weights: Array  # int8 (out, height, width, in / groups)
    zero: int
    window: Window | None
    groups: int = 1

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        require_kind(x, Kind.BYTES)
        require_byte("zero point", self.zero)
        _require_filters(self.weights, np.int8)
        shape = _result_shape(x, self.weights.shape, self.window, self.groups)
        heaviest = int(np.abs(self.weights, dtype=np.int16).sum((1, 2, 3), np.int64).max())
        return TensorType(Kind.INTEGER, shape, heaviest * max(self.zero, 255 - self.zero))

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        x = operands[0].astype(np.float64) - self.zero
        return _correlate(x, self.weights, self.window, self.groups, result)


class WidenedSigns:
    """Marks a product that a pass made of a `Conv`. It is never in a model file."""


class SignsAsFloats(FloatProduct, WidenedSigns):
    pass


class SignsAsBytes(ByteProduct, WidenedSigns):
    pass


def _correlate(
    x: Array, weights: Array, window: Window | None, groups: int, result: TensorType, fill: int = 0
) -> Array:
    batch, (out, *_, depth) = len(x), weights.shape
    if window is None:
        rows = np.moveaxis(x, 1, -1).reshape(batch, weights[0].size)
        return np.asarray(rows @ weights.reshape(out, -1).T.astype(x.dtype))
    pixels = math.prod(result.extent)
    sums = np.zeros((batch, groups, out // groups, pixels), x.dtype)
    for row, column, met in window.slide(x, fill):
        filters = weights[:, row, column].reshape(groups, -1, depth).astype(x.dtype)
        values = met.reshape(batch, groups, depth, pixels)
        sums += filters * values if depth == 1 else filters @ values
    return sums.reshape(batch, *result.shape)


def _require_filters(weights: Array, dtype: type[np.generic]) -> None:
    if weights.dtype != dtype or weights.ndim != 4 or not weights.size:
        raise ModelError(
            f"its weights must be {np.dtype(dtype)} (out, height, width, in), "
            f"not {weights.dtype} of shape {weights.shape}"
        )


def _result_shape(
    x: TensorType, weights: tuple[int, ...], window: Window | None, groups: int = 1
) -> tuple[int, ...]:
    if window is not None:
        require_map(x)
    if groups < 1 or x.channels % groups or weights[0] % groups or (groups > 1 and not window):
        raise ModelError(
            f"{groups} groups do not divide its {x.channels} input channels and "
            f"{weights[0]} filters"
        )
    taps, depth = window.size if window else x.extent, x.channels // groups
    if weights[1:] != (*taps, depth):
        raise ModelError(
            f"its weights are (out, height, width, in) = {weights}, but it needs "
            f"{taps[0]}x{taps[1]} taps of {depth} input channels"
        )
    limits.SUM_TERMS.require(math.prod(weights[1:]), "each of its sums")
    return (weights[0], *window.output_extent(x.extent)) if window else weights[:1]


def _signed_sums(x: TensorType, weights: Signs, shape: tuple[int, ...]) -> TensorType:
    if x.kind is Kind.BITS:
        return TensorType(Kind.INTEGER, shape, math.prod(weights.shape[1:]))
    return TensorType(Kind.FLOAT, shape)


def _summing_dtype(result: TensorType) -> type[np.floating]:
    # Floats are summed in float64, so that the oracle does not depend on an order of summation.
    return np.float32 if result.kind is Kind.INTEGER else np.float64
