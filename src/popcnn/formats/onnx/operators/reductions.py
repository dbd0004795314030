"""Reductions, ranks and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from popcnn.formats.onnx.calls import Call, axes_of, operator
from popcnn.formats.onnx.elementwise import (
    add,
    combine,
    curve,
    divide,
    multiply,
    subtract,
    truncated,
)
from popcnn.formats.onnx.operators import exact
from popcnn.formats.onnx.storage import Along, require_table_size, resampled, settled
from popcnn.formats.onnx.variables import Value, Variable
from popcnn.formats.onnx.views import Run, View, from_axes
from popcnn.graph.operations import AsFloat, MaxPool, MeanPool, Pool, Softmax, TopK
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.tensor import Array
from popcnn.graph.window import Window

Axes = Sequence[int]
# Back ends sum a pool's rows and columns in float32, in order. Longer ones go through tables.
LONGEST_MEAN_POOL = 512
_INDEX = np.dtype(np.int64)


def summed(x: Variable, axes: Axes) -> Variable:
    """Like the other reductions here, it leaves the axes in place with length 1."""
    means = _pooled(x, axes, MeanPool) if x.dtype.kind == "f" else x
    sums = _by_tables(means, axes, np.ones(1))
    return sums if means.size == x.size else multiply(sums, x.size // means.size)


def averaged(x: Variable, axes: Axes) -> Variable:
    means = _pooled(x, axes, MeanPool) if x.dtype.kind == "f" else x
    sums = _by_tables(means, axes, np.ones(1))
    return sums if sums.size == means.size else divide(sums, means.size // sums.size)


def largest(x: Variable, axes: Axes) -> Variable:
    return _by_tables(_pooled(x, axes, MaxPool), axes, None)


def _smallest(x: Variable, axes: Axes) -> Variable:
    return multiply(largest(multiply(x, -1), axes), -1)


def _multiplied(x: Variable, axes: Axes) -> Variable:
    """Multiplies an axis's halves together until one value is left."""
    for axis in axes:
        while (length := x.shape[axis]) > 1:
            half = -(-length // 2)
            require_table_size(half)
            partners = np.arange(half, 2 * half)
            others = resampled(x, axis, np.where(partners < length, partners, OUTSIDE), fill=1.0)
            x = multiply(x.pick(axis, range(half)), others)
    return x


def _log_sum_exp(x: Variable, axes: Axes) -> Variable:
    peak = combine("maximum", largest(x, axes), float(np.finfo(np.float32).min))
    return add(curve("log", summed(curve("exp", subtract(x, peak)), axes)), peak)


_REDUCTIONS: dict[str, Callable[[Variable, Axes], Variable]] = {
    "ReduceSum": summed,
    "ReduceMean": averaged,
    "ReduceMax": largest,
    "ReduceMin": _smallest,
    "ReduceProd": _multiplied,
    "ReduceL1": lambda x, axes: summed(curve("abs", x), axes),
    "ReduceL2": lambda x, axes: curve("sqrt", summed(multiply(x, x), axes)),
    "ReduceSumSquare": lambda x, axes: summed(multiply(x, x), axes),
    "ReduceLogSum": lambda x, axes: curve("log", summed(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


@operator(*_REDUCTIONS)
def _reduce(call: Call) -> Value:
    x, axes = call.value(0), call.setting(1, "axes", [])
    if not axes and not call.attribute("noop_with_empty_axes", 0):
        axes = range(x.ndim)
    axes = axes_of(axes, x.ndim)
    if isinstance(x, np.ndarray) and call.op_type in exact.REDUCTIONS:
        reduced = exact.REDUCTIONS[call.op_type](x, tuple(axes))
        return _as_kept(call, np.asarray(reduced, x.dtype), axes)
    y = _REDUCTIONS[call.op_type](call.variable(), axes)
    may_be_fraction = call.op_type in ("ReduceMean", "ReduceL2") or "Log" in call.op_type
    return _as_kept(call, truncated(y) if may_be_fraction and x.dtype.kind != "f" else y, axes)


@operator("ArgMax", "ArgMin")
def _position_of_extreme(call: Call) -> Value:
    x, axis = call.variable(), call.axis(0)
    x, length = x if call.op_type == "ArgMax" else multiply(x, -1), x.shape[axis]
    if call.attribute("select_last_index", 0):
        y = subtract(length - 1, _ranked(x.pick(axis, range(length)[::-1]), axis, 1)[1])
    else:
        y = _ranked(x, axis, 1)[1]
    return _as_kept(call, y, [axis])


@operator("TopK")
def _top(call: Call) -> tuple[Value, Value]:
    x, axis, (count,) = call.variable(), call.axis(-1), call.setting(1, "k")
    if call.attribute("largest", 1):
        return _ranked(x, axis, count)
    values, positions = _ranked(multiply(x, -1), axis, count)
    return multiply(values, -1), positions


@operator("Softmax", "LogSoftmax", "Hardmax")
def _softmax(call: Call) -> Value:
    x = call.variable()
    shape, axis = x.shape, call.axis(-1 if call.opset >= 13 else 1)
    if call.opset < 13:  # it worked on all the axes from `axis` on
        x = x.reshape((*shape[:axis], math.prod(shape[axis:])))
    if call.op_type == "Softmax":
        along = Along.channels(x, axis)
        y = along.result(along.tensor.then(Softmax()))
    elif call.op_type == "LogSoftmax":
        below = subtract(x, largest(x, [axis]))
        y = subtract(below, curve("log", summed(curve("exp", below), [axis])))
    else:
        require_table_size(x.shape[axis])
        numbers = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis))
        y = replace(combine("equal", _ranked(x, axis, 1)[1], numbers), dtype=x.dtype)
    return y.reshape(shape)


def _ranked(x: Variable, axis: int, count: int) -> tuple[Variable, Variable]:
    along = Along.channels(x, axis)
    positions = along.result(along.tensor.then(TopK(count, numbers=True)).then(AsFloat()))
    return along.result(along.tensor.then(TopK(count))), replace(positions, dtype=_INDEX)


def _as_kept(call: Call, y: Value, axes: Axes) -> Value:
    if call.attribute("keepdims", 1):
        return y
    return y.reshape([length for axis, length in enumerate(y.shape) if axis not in axes])


def _pooled(x: Variable, axes: Axes, pool: Callable[[Window], Pool]) -> Variable:
    """Reduces some of the axes by a global pool, if they are all the pixels of the stored map."""
    x = settled(x)
    runs, tensor = x.view.by_axis(), x.tensor
    is_too_long = pool is MeanPool and max(tensor.type.extent) > LONGEST_MEAN_POOL
    if runs is None or tensor.plane == 1 or is_too_long:
        return x
    axes = [axis for axis in axes if all(run.stride < tensor.plane for run in runs[axis])]
    reduced = View.of([tensor.plane], (run for axis in axes for run in runs[axis])).by_stride()
    if reduced != View.whole([tensor.plane]):
        return x
    shape = (tensor.type.channels, *tensor.type.extent)
    source = Variable.of(tensor, (tensor.batch, *shape)).stored_as(shape)
    kept = [
        [run if run.crosses_images else Run(run.length, run.stride // tensor.plane) for run in own]
        for own in ([] if axis in axes else own for axis, own in enumerate(runs))
    ]
    return Variable(source.then(pool(Window(tensor.type.extent))), from_axes(kept, 0), x.dtype)


def _by_tables(x: Variable, axes: Axes, weights: Array | None) -> Variable:
    for axis in axes:
        require_table_size(x.shape[axis])
        x = resampled(x, axis, np.arange(x.shape[axis])[None], weights)
    return x
