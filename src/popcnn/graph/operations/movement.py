"""Operations that move values, or pick or mix those along one axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from popcnn.errors import ModelError
from popcnn.graph.operations.base import (
    Operation,
    require_finite,
    require_float_or_unsigned,
    require_format,
    require_map,
)
from popcnn.graph.tensor import FLOAT32, MAX_ELEMENTS, Array, Format, TensorType
from popcnn.graph.window import Pair

OUTSIDE = -1  # a position of a Resample
_MAX_AXES = 16


@dataclass(frozen=True, eq=False)
class Concatenate(Operation):
    """Along the channels."""

    arity = None

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        first = operands[0]
        require_float_or_unsigned(first)
        for other in operands[1:]:
            if not (first.format.is_unsigned and other.format.is_unsigned):
                require_format(other, first.format)
            if other.shape[1:] != first.shape[1:]:
                raise ModelError(
                    f"it joins a tensor of shape {first.shape} and one of shape {other.shape}. "
                    f"Their heights and widths must be equal"
                )
        widest = max(operands, key=lambda x: x.format.high)
        return replace(widest, shape=(sum(x.channels for x in operands), *first.shape[1:]))

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        return np.concatenate(operands, axis=1)


@dataclass(frozen=True, eq=False)
class Slice(Operation):
    """Channels `start` up to, but not including, `stop`."""

    start: int
    stop: int

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        require_float_or_unsigned(x)
        if not 0 <= self.start < self.stop <= x.channels:
            raise ModelError(
                f"it takes channels {self.start} up to {self.stop}, but its input has {x.channels}"
            )
        return replace(x, shape=(self.stop - self.start, *x.shape[1:]))

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        return operands[0][:, self.start : self.stop]


@dataclass(frozen=True, eq=False)
class Upsample(Operation):
    """Repeats each pixel."""

    factor: Pair

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        require_float_or_unsigned(x)
        require_map(x)
        if min(self.factor) < 1:
            raise ModelError(f"its factor must be at least 1, not {self.factor}")
        height, width = (x.extent[axis] * self.factor[axis] for axis in (0, 1))
        return replace(x, shape=(x.channels, height, width))

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        return operands[0].repeat(self.factor[0], axis=2).repeat(self.factor[1], axis=3)


@dataclass(frozen=True, eq=False)
class Rearrange(Operation):
    """Any reshape, transpose or strided slice of one image, whose values count in C, H, W order.

    As `index` runs over an array of shape `lengths`, the next result is value number
    `offset + sum(index * strides)`. The results are then viewed as `shape`.
    """

    shape: tuple[int, ...]
    lengths: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def transposing(
        cls, view: Sequence[int], order: Sequence[int], shape: Sequence[int]
    ) -> Rearrange:
        """NumPy's `x.reshape(view).transpose(order).reshape(shape)`."""
        strides = tuple(math.prod(view[axis + 1 :]) for axis in order)
        return cls(tuple(shape), tuple(view[axis] for axis in order), strides)

    @classmethod
    def reshaping(cls, shape: Sequence[int]) -> Rearrange:
        return cls(tuple(shape), (math.prod(shape),), (1,))

    def sources(self) -> Array:
        """For each result, the number of the value that it copies."""
        axes = np.indices(self.lengths, sparse=True)
        steps = (index * stride for index, stride in zip(axes, self.strides, strict=True))
        return np.asarray(sum(steps, np.int64(self.offset))).reshape(self.shape)

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        require_float_or_unsigned(x)
        result = replace(x, shape=self.shape)
        reaches = [(n - 1) * stride for n, stride in zip(self.lengths, self.strides, strict=False)]
        if not (
            1 <= len(self.lengths) == len(self.strides) <= _MAX_AXES
            and min(self.lengths) >= 1
            and max(map(abs, self.strides)) <= MAX_ELEMENTS
            and math.prod(self.lengths) == result.size
            and self.offset + sum(reach for reach in reaches if reach < 0) >= 0
            and self.offset + sum(reach for reach in reaches if reach > 0) < x.size
        ):
            raise ModelError(f"it cannot arrange a tensor of shape {x.shape} as {self.shape}")
        return result

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        (x,) = operands
        return np.asarray(x.reshape(len(x), math.prod(x.shape[1:]))[:, self.sources()])


@dataclass(frozen=True, eq=False)
class Resample(Operation):
    """Pads, gathers, resizes or pools one axis, by a table with a row for each result.

    A row names positions along the axis, and `OUTSIDE` reads as `fill`. The result is the sum of
    their values times `weights`, in float32 and in the row's order; or, with no weights, the
    largest. So one tap with no weights is a plain copy.
    """

    axis: int  # of one image: 0 is the channels
    positions: Array  # int32 (results, taps)
    weights: Array | None = None  # float32 (results, taps)
    fill: float = 0.0

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        require_format(x, FLOAT32)
        if math.isfinite(self.fill):
            require_finite("fill", self.fill)
        positions, weights = self.positions, self.weights
        if not (
            0 <= self.axis < len(x.shape)
            and positions.dtype == np.int32
            and positions.ndim == 2
            and positions.size
            and OUTSIDE <= positions.min() <= positions.max() < x.shape[self.axis]
            and (
                weights is None
                or (weights.dtype == np.float32 and weights.shape == positions.shape)
            )
        ):
            raise ModelError(f"its table does not suit axis {self.axis} of shape {x.shape}")
        return replace(x, shape=(*x.shape[: self.axis], len(positions), *x.shape[self.axis + 1 :]))

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        lines = np.moveaxis(operands[0], self.axis + 1, -1)
        filled = np.concatenate([lines, np.full_like(lines[..., :1], self.fill)], axis=-1)
        total = None
        for tap, positions in enumerate(self.positions.T):
            values = filled[..., positions]
            if self.weights is None:
                total = values if total is None else np.maximum(total, values)
            else:
                values *= self.weights[:, tap]
                total = values if total is None else total + values
        assert total is not None
        return np.moveaxis(total, -1, self.axis + 1)


@dataclass(frozen=True, eq=False)
class TopK(Operation):
    """The `count` largest channels of each pixel, largest first: their values, or their numbers.

    Of equal values the first channel comes first, and NaN counts as minus infinity.
    """

    count: int
    numbers: bool = False

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        require_format(x, FLOAT32)
        if not 1 <= self.count <= x.channels:
            raise ModelError(f"it takes the {self.count} largest of {x.channels} values")
        shape = (self.count, *x.shape[1:])
        return (
            TensorType(Format.symmetric(x.channels), shape)
            if self.numbers
            else replace(x, shape=shape)
        )

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        (x,) = operands
        order = np.argsort(-np.fmax(x, -np.inf), axis=1, kind="stable")[:, : self.count]
        return order if self.numbers else np.take_along_axis(x, order, axis=1)
