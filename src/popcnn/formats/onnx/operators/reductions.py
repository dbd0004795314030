"""Operators that work along whole axes: reductions, ranks, softmax and normalisations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats.onnx.broadcasting import (
    activation,
    add,
    as_type,
    combine,
    divide,
    multiply,
    select,
    subtract,
    with_constants,
)
from popcnn.formats.onnx.budget import require_table_size
from popcnn.formats.onnx.constants import by_evaluator
from popcnn.formats.onnx.operators import Call, axes_of, operator
from popcnn.formats.onnx.operators.arithmetic import quotient
from popcnn.formats.onnx.variables import (
    Along,
    Run,
    Value,
    Variable,
    View,
    as_dense,
    from_axes,
    resampled,
)
from popcnn.graph import operations as ops
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.tensor import Array
from popcnn.graph.window import Window

Axes = Sequence[int]
# Back ends sum a pool's rows and columns in float32, in order. Longer ones go through tables.
LONGEST_MEAN_POOL = 512
_RUNNING_TAPS = 8
_INDEX = np.dtype(np.int64)
_Values = TypeVar("_Values", Array, Value)


# Reductions


def summed(x: Variable, axes: Axes) -> Variable:
    """Like the other reductions here, it leaves the axes in place with length 1."""
    means = _pooled(x, axes, ops.MeanPool) if x.dtype.kind == "f" else x
    sums = _by_tables(means, axes, np.ones(1))
    return sums if means.size == x.size else multiply(sums, x.size // means.size)


def averaged(x: Variable, axes: Axes) -> Variable:
    means = _pooled(x, axes, ops.MeanPool) if x.dtype.kind == "f" else x
    sums = _by_tables(means, axes, np.ones(1))
    return sums if sums.size == means.size else divide(sums, means.size // sums.size)


def largest(x: Variable, axes: Axes) -> Variable:
    return _by_tables(_pooled(x, axes, ops.MaxPool), axes, None)


def _smallest(x: Variable, axes: Axes) -> Variable:
    return multiply(largest(multiply(x, -1), axes), -1)


def _multiplied(x: Variable, axes: Axes) -> Variable:
    """Multiplies the first half of an axis by the second until one value is left."""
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
    return add(activation("log", summed(activation("exp", subtract(x, peak)), axes)), peak)


def _pooled(x: Variable, axes: Axes, pool: Callable[[Window], ops.Pool]) -> Variable:
    """Reduces some of the axes by a global pool, if they are all the pixels of the stored map."""
    x = as_dense(x)
    runs, tensor = x.view.by_axis(), x.tensor
    is_too_long = pool is ops.MeanPool and max(tensor.type.extent) > LONGEST_MEAN_POOL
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


def _constant_sum(x: Array, axes: tuple[int, ...]) -> Array:
    return np.asarray(x.sum(axes, np.float64 if x.dtype.kind == "f" else None, keepdims=True))


def _constant_mean(x: Array, axes: tuple[int, ...]) -> Array:
    sums = _constant_sum(x, axes)
    return quotient(sums, np.asarray(math.prod(x.shape[axis] for axis in axes), sums.dtype))


_REDUCTIONS: dict[str, Callable[[Variable, Axes], Variable]] = {
    "ReduceSum": summed,
    "ReduceMean": averaged,
    "ReduceMax": largest,
    "ReduceMin": _smallest,
    "ReduceProd": _multiplied,
    "ReduceL1": lambda x, axes: summed(activation("abs", x), axes),
    "ReduceL2": lambda x, axes: activation("sqrt", summed(multiply(x, x), axes)),
    "ReduceSumSquare": lambda x, axes: summed(multiply(x, x), axes),
    "ReduceLogSum": lambda x, axes: activation("log", summed(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}
# The same in a constant's own type, since a shape needs all 64 bits of an integer.
_CONSTANT_REDUCTIONS: dict[str, Callable[[Array, tuple[int, ...]], Array]] = {
    "ReduceSum": _constant_sum,
    "ReduceMean": _constant_mean,
    "ReduceMax": lambda x, axes: x.max(axes, keepdims=True),
    "ReduceMin": lambda x, axes: x.min(axes, keepdims=True),
    "ReduceProd": lambda x, axes: x.prod(axes, keepdims=True),
    "ReduceL1": lambda x, axes: _constant_sum(np.abs(x), axes),
    "ReduceL2": lambda x, axes: np.sqrt(_constant_sum(x * x, axes)),
    "ReduceSumSquare": lambda x, axes: _constant_sum(x * x, axes),
}


@operator(*_REDUCTIONS)
def _reduce(call: Call) -> Value:
    x, axes = call.value(0), call.setting(1, "axes", [])
    if not axes and not call.attribute("noop_with_empty_axes", 0):
        axes = range(x.ndim)
    axes = axes_of(axes, x.ndim)
    if isinstance(x, np.ndarray) and call.op_type in _CONSTANT_REDUCTIONS:
        reduced = _CONSTANT_REDUCTIONS[call.op_type](x, tuple(axes))
        return _with_keepdims(call, np.asarray(reduced, x.dtype), axes)
    y = _REDUCTIONS[call.op_type](call.variable(), axes)
    may_be_fraction = call.op_type in ("ReduceMean", "ReduceL2") or "Log" in call.op_type
    return _with_keepdims(call, as_type(y, x.dtype) if may_be_fraction else y, axes)


def _with_keepdims(call: Call, y: Value, axes: Axes) -> Value:
    if call.attribute("keepdims", 1):
        return y
    return y.reshape([length for axis, length in enumerate(y.shape) if axis not in axes])


@operator("CumSum")
def _accumulate(call: Call) -> Value:
    x = call.value(0)
    if not isinstance(x, Variable):
        return by_evaluator(call)[0]
    (axis,) = axes_of(call.setting(1, "axis"), x.ndim)
    length = x.shape[axis]
    order = range(length)[:: -1 if call.attribute("reverse", 0) else 1]
    x = x.pick(axis, order)
    if call.attribute("exclusive", 0):
        require_table_size(length)
        x = resampled(x, axis, np.arange(OUTSIDE, length - 1))
    return running_sums(x, axis).pick(axis, order)


def running_sums(x: Variable, axis: int) -> Variable:
    """Each pass adds a few of the last pass's sums, and so reaches that many times as far back."""
    length, reach = x.shape[axis], 1
    while reach < length:
        taps = min(-(-length // reach), _RUNNING_TAPS)
        require_table_size(length * taps)
        positions = np.arange(length)[:, None] - np.arange(taps)[::-1] * reach
        x, reach = resampled(x, axis, np.maximum(positions, OUTSIDE), np.ones(1)), reach * taps
    return x


# Ranks and softmax


@operator("ArgMax", "ArgMin")
def _position_of_extreme(call: Call) -> Value:
    x, axis = call.variable(), call.axis(0)
    x, length = x if call.op_type == "ArgMax" else multiply(x, -1), x.shape[axis]
    if call.attribute("select_last_index", 0):
        y = subtract(length - 1, _ranked(x.pick(axis, range(length)[::-1]), axis, 1)[1])
    else:
        y = _ranked(x, axis, 1)[1]
    return _with_keepdims(call, y, [axis])


@operator("TopK")
def _top(call: Call) -> tuple[Value, Value]:
    x, axis, (count,) = call.variable(), call.axis(-1), call.setting(1, "k")
    if call.attribute("largest", 1):
        return _ranked(x, axis, count)
    values, positions = _ranked(multiply(x, -1), axis, count)
    return multiply(values, -1), positions


def _ranked(x: Variable, axis: int, count: int) -> tuple[Variable, Variable]:
    along = Along.channels(x, axis)
    positions = along.result(along.tensor.then(ops.TopK(count, numbers=True)).then(ops.AsFloat()))
    return along.result(along.tensor.then(ops.TopK(count))), replace(positions, dtype=_INDEX)


@operator("Softmax", "LogSoftmax", "Hardmax")
def _softmax(call: Call) -> Value:
    x = call.variable()
    shape, axis = x.shape, call.axis(-1 if call.opset >= 13 else 1)
    if call.opset < 13:  # it worked on all the axes from `axis` on
        x = x.reshape((*shape[:axis], math.prod(shape[axis:])))
    if call.op_type == "Softmax":
        along = Along.channels(x, axis)
        y = along.result(along.tensor.then(ops.Softmax()))
    elif call.op_type == "LogSoftmax":
        below = subtract(x, largest(x, [axis]))
        y = subtract(below, activation("log", summed(activation("exp", below), [axis])))
    else:
        require_table_size(x.shape[axis])
        positions = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis))
        y = replace(combine("equal", _ranked(x, axis, 1)[1], positions), dtype=x.dtype)
    return y.reshape(shape)


# Normalisations


@operator("BatchNormalization")
def _batch_norm(call: Call) -> Value:
    """The mean goes first, so that a value equal to it gives exactly the bias."""
    if call.attribute("training_mode", 0):
        raise ModelError("it is in training mode. Export the model in evaluation mode")
    x = call.variable()
    scale, bias, mean, variance = (
        np.asarray(_by_channel(call.constant(index), x), np.float32) for index in range(1, 5)
    )
    factor = scale / np.sqrt(variance + np.float32(call.attribute("epsilon", 1e-5)))
    return add(with_constants(x, ops.Normalize, mean, factor), bias)


@operator("InstanceNormalization")
def _instance_norm(call: Call) -> Value:
    x = call.variable()
    y = _standardized(call, x, range(2, x.ndim))[0]
    return add(multiply(y, _by_channel(call.value(1), x)), _by_channel(call.value(2), x))


@operator("GroupNormalization")
def _group_norm(call: Call) -> Value:
    x, groups = call.variable(), call.attribute("num_groups")
    grouped = x.reshape((x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    y = _standardized(call, grouped, range(2, grouped.ndim))[0].reshape(x.shape)
    # Before opset 21 there was a scale and a bias for each group.
    scale, bias = (np.repeat(c, x.shape[1] // c.size) for c in map(call.constant, (1, 2)))
    return with_constants(y, ops.Affine, _by_channel(scale, x), _by_channel(bias, x))


@operator("LayerNormalization")
def _layer_norm(call: Call) -> tuple[Value, ...]:
    x, bias = call.variable(), call.optional(2)
    y, *statistics = _standardized(call, x, range(call.axis(-1), x.ndim))
    y = multiply(y, call.value(1))
    return (y if bias is None else add(y, bias)), *statistics


@operator("RMSNormalization")
def _root_mean_square_norm(call: Call) -> Value:
    x = call.variable()
    y = multiply(x, _inverse_root(call, x, range(call.axis(-1), x.ndim)))
    return multiply(y, call.value(1))


@operator("MeanVarianceNormalization")
def _mean_variance_norm(call: Call) -> Value:
    x = call.variable()
    axes = axes_of(call.attribute("axes", [0, 2, 3]) or range(x.ndim), x.ndim)
    centred = subtract(x, averaged(x, axes))
    deviation = activation("sqrt", averaged(multiply(centred, centred), axes))
    return divide(centred, add(deviation, call.attribute("epsilon", 1e-9)))


@operator("LpNormalization")
def _unit_norm(call: Call) -> Value:
    x, axes = call.variable(), [call.axis(-1)]
    norm = _REDUCTIONS["ReduceL1" if call.attribute("p", 2) == 1 else "ReduceL2"](x, axes)
    return divide(x, select(norm, norm, 1))


def _standardized(call: Call, x: Variable, axes: Sequence[int]) -> tuple[Variable, ...]:
    """The result, the mean, and the inverse of the standard deviation."""
    mean = averaged(x, axes)
    centred = subtract(x, mean)
    inverse = _inverse_root(call, centred, axes)
    return multiply(centred, inverse), mean, inverse


def _inverse_root(call: Call, x: Variable, axes: Sequence[int]) -> Variable:
    mean_square = averaged(multiply(x, x), axes)
    return divide(1, activation("sqrt", add(mean_square, call.attribute("epsilon", 1e-5))))


def _by_channel(values: _Values, x: Variable) -> _Values:
    """Lines the first axis of `values` up with the second of `x`."""
    return values.reshape((*values.shape, *[1] * (x.ndim - 1 - values.ndim)))
