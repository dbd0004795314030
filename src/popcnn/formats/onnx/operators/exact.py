"""Plain arithmetic on constants, in their own types: shapes need all 64 bits of an integer.

These operators mean the same in every opset. Any with settings to interpret has one translation,
which serves constants and variables.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from onnx import helper

from popcnn.formats.onnx.allowance import allowance
from popcnn.formats.onnx.calls import Call, on_constants
from popcnn.formats.onnx.variables import Value, require_constant_size
from popcnn.graph.tensor import Array


def _quotient(x: Array, y: Array) -> Array:
    """That of integers goes toward zero."""
    return np.asarray((x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y)


def _power(x: Array, y: Array) -> Array:
    if x.dtype.kind in "iu" and y.dtype.kind in "iu" and (y >= 0).all():
        return np.asarray(x ** y.astype(x.dtype))
    return np.asarray(np.power(x, y, dtype=np.float64))


def _chained(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    return lambda *inputs: functools.reduce(function, inputs)


_NUMBERS: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _quotient,
    "Pow": _power,
    "Sum": _chained(np.add),
    "Max": _chained(np.maximum),
    "Min": _chained(np.minimum),
    "Mean": lambda *inputs: _chained(np.add)(*inputs) / len(inputs),
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Sqrt": np.sqrt,
    "Abs": np.abs,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Sign": np.sign,
}
_TRUTHS: dict[str, Callable[..., Array]] = {
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Equal": np.equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Not": np.logical_not,
}


def _sum(x: Array, axes: tuple[int, ...]) -> Array:
    return np.asarray(x.sum(axes, np.float64 if x.dtype.kind == "f" else None, keepdims=True))


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    sums = _sum(x, axes)
    return _quotient(sums, np.asarray(math.prod(x.shape[axis] for axis in axes), sums.dtype))


# For the translation, which finds the axes. They stay in place with length 1.
REDUCTIONS: dict[str, Callable[[Array, tuple[int, ...]], Array]] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceMax": lambda x, axes: x.max(axes, keepdims=True),
    "ReduceMin": lambda x, axes: x.min(axes, keepdims=True),
    "ReduceProd": lambda x, axes: x.prod(axes, keepdims=True),
    "ReduceL1": lambda x, axes: _sum(np.abs(x), axes),
    "ReduceL2": lambda x, axes: np.sqrt(_sum(x * x, axes)),
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}


@on_constants(*_NUMBERS, *_TRUTHS)
def _elementwise(call: Call) -> Value:
    inputs, function = _broadcast_inputs(call), (_NUMBERS | _TRUTHS)[call.op_type]
    if isinstance(function, np.ufunc) and len(inputs) != function.nin:  # it would write the next
        raise ValueError(f"it takes {function.nin} inputs, not {len(inputs)}")
    return np.asarray(function(*inputs), bool if call.op_type in _TRUTHS else inputs[0].dtype)


@on_constants("Mod")
def _remainder(call: Call) -> Value:
    x, y = _broadcast_inputs(call)
    return np.asarray(np.fmod(x, y) if call.attribute("fmod", 0) else np.mod(x, y), x.dtype)


@on_constants("Where")
def _where(call: Call) -> Value:
    condition, chosen, otherwise = _broadcast_inputs(call)
    return np.asarray(np.where(condition, chosen, otherwise), chosen.dtype)


@on_constants("Cast")
def _cast(call: Call) -> Value:
    """NumPy has no rules for strings, or for floats and integers of a few bits."""
    x, dtype = call.constant(0), np.dtype(helper.tensor_dtype_to_np_dtype(call.attribute("to")))
    if not all(kind.kind in "biuf" and kind.isbuiltin == 1 for kind in (x.dtype, dtype)):
        return call.evaluated()[0]
    require_constant_size(x.shape, dtype)
    return x.astype(dtype)


@on_constants("MatMul")
def _matmul(call: Call) -> Value:
    left, right = call.constant(0), call.constant(1)
    stack = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = (*stack, *left.shape[-2:-1], *right.shape[1:][-1:])
    require_constant_size(shape, left.dtype)
    allowance().folding.add(math.prod(shape) * left.shape[-1])
    return np.asarray(left @ right, left.dtype)


def _broadcast_inputs(call: Call) -> list[Array]:
    """Refused if they broadcast to too large a result."""
    inputs = [call.constant(index) for index in range(len(call.inputs))]
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    require_constant_size(shape, inputs[-1].dtype)
    allowance().folding.add(math.prod(shape) * len(inputs))
    return inputs
