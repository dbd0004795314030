"""Maps that are read or written at run-time positions: `GridSample`, its grids, and `MaxUnpool`."""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.formats.onnx.broadcasting import (
    activation,
    add,
    as_type,
    clipped,
    combine,
    multiply,
    subtract,
)
from popcnn.formats.onnx.budget import require_constant_size, require_size
from popcnn.formats.onnx.operators import Call, apply, operator
from popcnn.formats.onnx.operators.indexing import nan_outside
from popcnn.formats.onnx.operators.windows import declared_sweeps
from popcnn.formats.onnx.positions import computed, gathered, scattered
from popcnn.formats.onnx.variables import DependsOnBatch, Value, Variable, retyped

_CUBIC = -0.75  # the slope of the kernel at a distance of 1
_TAPS = {"linear": 2, "bilinear": 2, "nearest": 1, "cubic": 4, "bicubic": 4}
_OPERATIONS_A_TAP = 8  # at least


@operator("GridSample", domains=("", "com.microsoft"))
def _sample(call: Call) -> Value:
    x, grid = call.variable() if call.is_constant else call.value(0), call.value(1)
    images, channels, *lengths = x.shape
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (images, len(lengths)):
        raise ModelError(f"its grid of shape {grid.shape} does not suit the shape {x.shape}")
    taps = _TAPS[call.choice("mode", *_TAPS)]
    limits.OPERATIONS.require(taps ** len(lengths) * _OPERATIONS_A_TAP)
    like = next(y for y in (x, grid) if isinstance(y, Variable))
    rows = grid.reshape((images, math.prod(grid.shape[1:-1]), len(lengths))).transpose((0, 2, 1))
    places = computed(retyped(rows), like)
    axes = []
    for axis, length in enumerate(lengths):
        field = len(lengths) - 1 - axis  # the grid has the last axis first
        stride = math.prod(lengths[axis + 1 :])
        own = _taps(call, places.pick(1, range(field, field + 1)), length, taps)
        axes.append(
            [(multiply(_padded(call, index, length), stride), weight) for index, weight in own]
        )
    source = computed(retyped(x).reshape((images, channels, math.prod(lengths))), like)
    terms = []
    for corner in itertools.product(*axes):
        indices, weights = zip(*corner, strict=True)
        values = gathered(source, functools.reduce(add, indices))
        terms.append(values if taps == 1 else multiply(values, functools.reduce(multiply, weights)))
    y = as_type(functools.reduce(add, terms), x.dtype)
    return y.reshape((images, channels, *grid.shape[1:-1]))


def _taps(
    call: Call, grid: Variable, length: int, taps: int
) -> list[tuple[Variable, Variable | None]]:
    """Each index along one axis, with its weight."""
    if call.attribute("align_corners", 0):
        place = multiply(add(grid, 1), (length - 1) / 2)
    else:
        place = multiply(subtract(multiply(add(grid, 1), length), 1), 0.5)
    if taps == 1:
        return [(activation("round", place), None)]
    first = activation("floor", place)
    past = subtract(place, first)
    left = subtract(1, past)
    if taps == 2:
        return [(first, left), (add(first, 1), past)]
    weights = _far(past), _near(past), _near(left), _far(left)
    return [(add(first, offset), weight) for offset, weight in enumerate(weights, -1)]


def _near(distance: Variable) -> Variable:
    return add(
        multiply(
            subtract(multiply(distance, _CUBIC + 2), _CUBIC + 3), multiply(distance, distance)
        ),
        1,
    )


def _far(excess: Variable) -> Variable:
    """At a distance of `1 + excess`."""
    rest = subtract(1, excess)
    return multiply(multiply(excess, _CUBIC), multiply(rest, rest))


def _padded(call: Call, index: Variable, length: int) -> Value:
    mode = call.choice("padding_mode", "zeros", "border", "reflection")
    if mode == "zeros":
        return nan_outside(index, length)
    if mode == "reflection" and length > 1:
        # The mirrors lie on the outer pixels' centres, or else on their edges.
        is_aligned = bool(call.attribute("align_corners", 0))
        period = 2 * (length - is_aligned)
        index = subtract(
            index, multiply(activation("floor", combine("divide", index, period)), period)
        )
        index = combine("minimum", index, subtract(period - (not is_aligned), index))
    return clipped(index, 0, length - 1)


@operator("AffineGrid")
def _transform_grid(call: Call) -> Value:
    matrices, (images, _, *lengths) = call.value(0), call.setting(1, "size")
    if matrices.shape != (images, len(lengths), len(lengths) + 1) or min(lengths, default=0) < 1:
        raise ModelError(f"its matrices of shape {matrices.shape} do not suit the size {lengths}")
    require_constant_size([*lengths, len(lengths) + 1], np.dtype(np.float64))
    ends = (1 if call.attribute("align_corners", 0) else 1 - 1 / length for length in lengths)
    axes = (np.linspace(-end, end, length) for end, length in zip(ends, lengths, strict=True))
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(lengths)])
    grid = apply("MatMul", matrices, points.reshape(len(points), -1).astype(matrices.dtype))
    return grid.transpose((0, 2, 1)).reshape((images, *lengths, len(lengths)))


@operator("MaxUnpool")
def _unpool(call: Call) -> Value:
    """Its indices count through the whole result, batch and all."""
    x, indices = call.variable() if call.is_constant else call.value(0), call.value(1)
    sweeps = declared_sweeps(call, call.attribute("kernel_shape"))
    lengths = [(s.length - 1) * s.stride + s.size - s.before - s.after for s in sweeps]
    shape = call.setting(2, "output_shape", [*x.shape[:2], *lengths])
    if indices.shape != x.shape or len(shape) != x.ndim or min(shape) < 1:
        raise ModelError(f"it cannot unpool {x.shape} by indices {indices.shape} to {tuple(shape)}")
    like = next(y for y in (x, indices) if isinstance(y, Variable))
    if like.tensor.batch > 1:
        raise DependsOnBatch
    require_size(shape)
    zeros = computed(np.zeros((1, 1, 1), x.dtype), like).broadcast_to((1, 1, math.prod(shape)))
    line = (1, 1, x.size)
    return scattered(zeros, indices.reshape(line), x.reshape(line)).reshape(shape)
