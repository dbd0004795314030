"""Operations on positions that are computed at run time.

A *position* is the number of a pixel, in row order, as a float32. Its fraction is dropped. One that
is negative, past the last pixel or NaN names no pixel, and touches no memory. A tensor of positions
has one channel for all channels of the values, or one for each.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.graph.operations.base import Operation, require_finite, require_format
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.tensor import FLOAT32, Array, TensorType

# Each is one of `ARITHMETIC`, of the value so far and the update.
REDUCTIONS = ("second", "add", "multiply", "maximum", "minimum")
CORNERS = 4  # of a box: its least y and x, then its greatest


@dataclass(frozen=True, eq=False)
class Gather(Operation):
    """Of `x` and `positions`: `y[c, i] = x[c, positions[c, i]]`, or 0 if that is no pixel."""

    arity = 2

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        x, positions = operands
        _require_positions(x, positions)
        return replace(x, shape=(x.channels, *positions.shape[1:]))

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        x, positions = map(_by_channel, operands)
        picked = np.take_along_axis(_with_spare_pixel(x), _whole(positions, x), axis=2)
        return picked.reshape(len(x), *result.shape)


@dataclass(frozen=True, eq=False)
class Scatter(Operation):
    """Of values, positions and updates: each update in turn is combined with the value it names."""

    arity = 3
    reduction: str = "second"

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        x, positions, updates = operands
        _require_positions(x, positions)
        require_format(updates, FLOAT32)
        if (updates.channels, updates.extent) != (x.channels, positions.extent):
            raise ModelError(
                f"its updates of shape {updates.shape} do not suit values of shape {x.shape} and "
                f"positions of shape {positions.shape}"
            )
        if self.reduction not in REDUCTIONS:
            raise ModelError(f"it has the unknown reduction {self.reduction!r}. Upgrade popcnn")
        return x

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        x, positions, updates = map(_by_channel, operands)
        y = _with_spare_pixel(x)
        starts = np.arange(0, y.size, y.shape[2]).reshape(*y.shape[:2], 1)
        targets, updates = (starts + _whole(positions, x)).ravel(), updates.ravel()
        if self.reduction == "second":
            targets, last = np.unique(targets[::-1], return_index=True)
            y.put(targets, updates[::-1][last])
        else:
            getattr(np, self.reduction).at(y.reshape(-1), targets, updates)
        return y[..., :-1].reshape(len(x), *result.shape)


@dataclass(frozen=True, eq=False)
class Suppress(Operation):
    """Greedy non-maximum suppression, of boxes and scores. Each pixel is a box.

    For each channel of the scores, it gives the positions of the first `count` boxes that are
    kept, and then `OUTSIDE`. Boxes are taken by falling score, and of equal scores the first comes
    first. One is dropped if its score is NaN, or its IoU with a kept one is above `overlap`.
    """

    arity = 2
    count: int
    overlap: float

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        boxes, scores = operands
        _require_positions(scores, scores)
        require_format(boxes, FLOAT32)
        require_finite("overlap", self.overlap)
        if (boxes.channels, boxes.extent) != (CORNERS, scores.extent):
            raise ModelError(f"its boxes {boxes.shape} do not suit its scores {scores.shape}")
        if not 1 <= self.count <= math.prod(scores.extent) or self.overlap < 0:
            raise ModelError(
                f"it keeps {self.count} of {math.prod(scores.extent)} boxes, at an IoU of "
                f"{self.overlap}"
            )
        return TensorType(FLOAT32, (scores.channels, self.count))

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        boxes, scores = map(_by_channel, operands)
        kept = np.full((len(boxes), *result.shape), OUTSIDE, np.float32)
        for image, channel in np.ndindex(*scores.shape[:2]):
            own = scores[image, channel]
            waiting = np.argsort(-own, kind="stable")[: np.count_nonzero(own == own)]
            for rank in range(self.count):
                if not len(waiting):
                    break
                kept[image, channel, rank], waiting = (best := waiting[0]), waiting[1:]
                ratios = _intersection_over_union(boxes[image][:, [best]], boxes[image][:, waiting])
                waiting = waiting[~(ratios > np.float32(self.overlap))]
        return kept


def _intersection_over_union(first: Array, second: Array) -> Array:
    """Kernels take the same float32 steps. It is 0 or NaN for boxes that do not meet."""

    def area(low: Array, high: Array) -> Array:
        height, width = np.maximum(high - low, 0)
        return np.asarray(height * width)

    shared = area(np.maximum(first[:2], second[:2]), np.minimum(first[2:], second[2:]))
    return np.asarray(shared / (area(first[:2], first[2:]) + area(second[:2], second[2:]) - shared))


def _require_positions(x: TensorType, positions: TensorType) -> None:
    require_format(x, FLOAT32)
    require_format(positions, FLOAT32)
    if positions.channels not in (1, x.channels):
        raise ModelError(f"its positions {positions.shape} do not suit its values {x.shape}")
    limits.POSITIONS.require(math.prod(x.extent))


def _by_channel(x: Array) -> Array:
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:]))


def _with_spare_pixel(x: Array) -> Array:
    return np.pad(x, ((0, 0), (0, 0), (0, 1)))


def _whole(positions: Array, x: Array) -> Array:
    """Those that name no pixel name the spare one."""
    pixels = x.shape[2]
    return np.where((positions >= 0) & (positions < pixels), positions, pixels).astype(np.intp)
