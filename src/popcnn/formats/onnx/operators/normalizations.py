"""Normalisations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats.onnx.calls import Call, axes_of, operator
from popcnn.formats.onnx.elementwise import (
    add,
    combine,
    curve,
    divide,
    multiply,
    select,
    subtract,
    with_constants,
)
from popcnn.formats.onnx.operators.reductions import averaged, summed
from popcnn.formats.onnx.operators.windows import Sweep
from popcnn.formats.onnx.storage import resampled
from popcnn.formats.onnx.variables import Value, Variable
from popcnn.graph.operations import Affine, Normalize
from popcnn.graph.tensor import Array

_Values = TypeVar("_Values", Array, Value)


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
    return add(with_constants(x, Normalize, mean, factor), bias)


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
    return with_constants(y, Affine, _by_channel(scale, x), _by_channel(bias, x))


@operator("LayerNormalization")
def _layer_norm(call: Call) -> tuple[Value, ...]:
    x, bias = call.variable(), call.optional(2)
    y, *statistics = _standardized(call, x, range(call.axis(-1), x.ndim))
    y = multiply(y, call.value(1))
    return (y if bias is None else add(y, bias)), *statistics


@operator("RMSNormalization")
def _root_mean_square_norm(call: Call) -> Value:
    x = call.variable()
    return multiply(
        multiply(x, _inverse_root(call, x, range(call.axis(-1), x.ndim))), call.value(1)
    )


@operator("MeanVarianceNormalization")
def _mean_variance_norm(call: Call) -> Value:
    x = call.variable()
    axes = axes_of(call.attribute("axes", [0, 2, 3]) or range(x.ndim), x.ndim)
    centred = subtract(x, averaged(x, axes))
    deviation = curve("sqrt", averaged(multiply(centred, centred), axes))
    return divide(centred, add(deviation, call.attribute("epsilon", 1e-9)))


@operator("LpNormalization")
def _unit_norm(call: Call) -> Value:
    x, axes = call.variable(), [call.axis(-1)]
    if call.attribute("p", 2) == 1:
        norm = summed(curve("abs", x), axes)
    else:
        norm = curve("sqrt", summed(multiply(x, x), axes))
    return divide(x, select(norm, norm, 1))


@operator("LRN")
def _local_response_norm(call: Call) -> Value:
    x, size = call.variable(), call.attribute("size")
    near = Sweep(x.shape[1], size, before=(size - 1) // 2, after=size // 2).positions()
    squares = resampled(multiply(x, x), 1, near, np.ones(1))
    alpha, bias = call.attribute("alpha", 1e-4), call.attribute("bias", 1.0)
    base = with_constants(squares, Affine, alpha / size, bias)
    return divide(x, combine("power", base, call.attribute("beta", 0.75)))


def _standardized(call: Call, x: Variable, axes: Sequence[int]) -> tuple[Variable, ...]:
    """The result, the mean, and the inverse of the standard deviation."""
    mean = averaged(x, axes)
    centred = subtract(x, mean)
    inverse = _inverse_root(call, centred, axes)
    return multiply(centred, inverse), mean, inverse


def _inverse_root(call: Call, x: Variable, axes: Sequence[int]) -> Variable:
    mean_square = averaged(multiply(x, x), axes)
    return divide(1, curve("sqrt", add(mean_square, call.attribute("epsilon", 1e-5))))


def _by_channel(values: _Values, x: Variable) -> _Values:
    """Lines the first axis of `values` up with the second of `x`."""
    return values.reshape((*values.shape, *[1] * (x.ndim - 1 - values.ndim)))
