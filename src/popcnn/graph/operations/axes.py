"""Operations that pick or mix the values along one axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from popcnn.errors import ModelError
from popcnn.graph.operations.base import Operation, require_finite, require_kind
from popcnn.graph.tensor import Array, Kind, TensorType

OUTSIDE = -1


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
        require_kind(x, Kind.FLOAT)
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
        require_kind(x, Kind.FLOAT)
        if not 1 <= self.count <= x.channels:
            raise ModelError(f"it takes the {self.count} largest of {x.channels} values")
        shape = (self.count, *x.shape[1:])
        return (
            TensorType(Kind.INTEGER, shape, x.channels) if self.numbers else replace(x, shape=shape)
        )

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        (x,) = operands
        order = np.argsort(-np.fmax(x, -np.inf), axis=1, kind="stable")[:, : self.count]
        return order if self.numbers else np.take_along_axis(x, order, axis=1)
