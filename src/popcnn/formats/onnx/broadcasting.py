"""Element-wise steps on variables, with ONNX's broadcasting.

They run on the values in their stored order, and the result keeps the view.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats.onnx.budget import require_table_size
from popcnn.formats.onnx.variables import (
    Run,
    Shape,
    Tensor,
    Value,
    Variable,
    as_dense,
    channel_view,
    in_stored_order,
    on_channels,
)
from popcnn.graph import operations as ops
from popcnn.graph.tensor import FLOAT32, LARGEST_FLOAT, Array, TensorType

Operand = Value | float
_COMMUTATIVE = ("add", "multiply", "minimum", "maximum", "equal")


def mapped(x: Variable, *operations: ops.Operation) -> Variable:
    x = as_dense(x)
    for operation in operations:
        x = replace(x, tensor=x.tensor.then(operation))
    return x


def activation(function: str, x: Variable) -> Variable:
    return mapped(x, ops.Activation(function))


def clipped(x: Variable, low: float | None, high: float | None) -> Variable:
    """A limit that no finite float32 passes is no limit. Of two out of order, `high` wins."""
    low = None if low is None or low <= -LARGEST_FLOAT else float(np.float32(low))
    high = None if high is None or high >= LARGEST_FLOAT else float(np.float32(high))
    if low is None and high is None:
        return x
    return mapped(x, ops.Clip(low if low is None or high is None else min(low, high), high))


def truncated(x: Variable) -> Variable:
    return mapped(x, ops.Truncate(), ops.AsFloat())


def as_type(x: Variable, dtype: np.dtype[Any]) -> Variable:
    """An integer type drops the fractions."""
    return replace(x if dtype.kind == "f" else truncated(x), dtype=dtype)


def combine(function: str, x: Operand, y: Operand) -> Variable:
    """One of the graph's `ARITHMETIC`. At least one operand is a variable."""
    if not isinstance(x, Variable):
        assert isinstance(y, Variable)
        return with_constants(y, lambda values: _constant_step(function, values, True), x)
    if not isinstance(y, Variable):
        return with_constants(x, lambda values: _constant_step(function, values, False), y)
    shape = _common_shape(x, y)
    if function in _COMMUTATIVE and x.size < y.size:
        x, y = y, x
    x, y = as_dense(x.broadcast_to(shape)), y.broadcast_to(shape)
    first = x.tensor
    if first.plane > 1 and (view := channel_view(y, x)) is not None:
        gate = (first.type.channels, *(1 for _ in y.tensor.shape[1:]))
        second = replace(y, view=view).stored_as(gate)
    else:
        second = in_stored_order(y, x).stored_as(first.shape)
    return replace(x, tensor=_combined(function, first, second))


add = functools.partial(combine, "add")
subtract = functools.partial(combine, "subtract")
multiply = functools.partial(combine, "multiply")
divide = functools.partial(combine, "divide")
less = functools.partial(combine, "less")


def select(condition: Operand, chosen: Operand, otherwise: Operand) -> Variable:
    operands = (condition, chosen, otherwise)
    shape = _common_shape(*operands)
    like = max((x for x in operands if isinstance(x, Variable)), key=lambda x: x.size)
    like = as_dense(like.broadcast_to(shape))
    spread = (x if isinstance(x, Variable) else combine("second", like, x) for x in operands)
    first, *others = (
        in_stored_order(x.broadcast_to(shape), like).stored_as(like.tensor.shape) for x in spread
    )
    return replace(like, tensor=first.then(ops.Select(), *others))


def with_constants(
    x: Variable, make: Callable[..., ops.Operation], *values: Array | float
) -> Variable:
    """Applies `make(*values)`, for which the values are brought to one a channel."""
    shape = _common_shape(x, *values)
    arrays = np.broadcast_arrays(*(_squeezed(value, len(shape)) for value in values))
    x = x.broadcast_to(shape)
    varying = [axis for axis, length in enumerate(arrays[0].shape) if length > 1]
    # The view of a stand-in for the values tells which of them meets which channel.
    stand_in = Variable.of(Tensor(TensorType(FLOAT32, (arrays[0].size,)), 1), arrays[0].shape)
    stand_in, stored = stand_in.broadcast_to(shape), as_dense(x)
    if (runs := _channel_runs(stand_in, stored)) is None:
        stored = on_channels(x, varying)
        runs = _channel_runs(stand_in, stored)
    assert runs is not None
    require_table_size(stored.tensor.type.channels)
    index = np.zeros(1, np.int64)
    for run in runs:
        index = (index[:, None] + np.arange(run.length) * run.stride).ravel()
    return mapped(stored, make(*(array.ravel()[index] for array in arrays)))


def _channel_runs(x: Variable, like: Variable) -> list[Run] | None:
    """Those of `x` along the channels of `like`, if it is the same at every pixel and image."""
    view = channel_view(x, like)
    axes = view.by_axis() if view else None
    return None if axes is None or any(run.stride for run in axes[0]) else axes[1]


def _common_shape(*values: Operand) -> Shape:
    shapes = [x.shape if isinstance(x, Variable) else np.shape(x) for x in values]
    lengths = [set(axis) for axis in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(axis - {1}) > 1 or 0 in axis for axis in lengths):
        raise ModelError(f"it cannot broadcast shapes {' and '.join(map(str, shapes))} together")
    return tuple(map(max, reversed(lengths)))


def _squeezed(value: Array | float, rank: int) -> Array:
    """As float32, with length 1 on each axis along which it does not change."""
    array = np.asarray(value, np.float32)
    array = array.reshape((1,) * (rank - array.ndim) + array.shape)
    for axis in range(rank):
        first = array.take([0], axis)
        if (array.view(np.uint32) == first.view(np.uint32)).all():
            array = first
    return array


def _constant_step(function: str, values: Array, value_first: bool) -> ops.Operation:
    ones = np.ones_like(values)
    if np.isfinite(values).all():
        if function == "add":
            return ops.Affine(ones, values)
        if function == "subtract":
            return ops.Affine(-ones, values) if value_first else ops.Affine(ones, -values)
        if function == "multiply":
            return ops.Affine(
                values, -0.0 * ones
            )  # adding +0 would lose the sign of a product of 0
        if function in ("minimum", "maximum") and (values == values[0]).all():
            limit = float(values[0])
            return ops.Clip(limit, None) if function == "maximum" else ops.Clip(None, limit)
    return ops.WithConstant(function, values, value_first)


def _combined(function: str, x: Tensor, y: Tensor) -> Tensor:
    if function == "add" and x.shape == y.shape:
        return x.then(ops.Add(x.type.channels), y)
    if function != "multiply":
        return x.then(ops.Combine(function), y)
    for gate, gated in ((x, y), (y, x)):
        match gate.operation:
            case ops.Activation("sigmoid") if gate.operands[0] is gated:
                return gated.then(ops.Activation("swish"))
    return x.then(ops.Combine("multiply"), y)
