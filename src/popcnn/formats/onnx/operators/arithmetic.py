"""Element-wise operators: activations, arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from popcnn.errors import ModelError
from popcnn.formats.onnx.broadcasting import (
    activation,
    add,
    as_type,
    clipped,
    combine,
    divide,
    less,
    multiply,
    select,
    subtract,
    with_constants,
)
from popcnn.formats.onnx.budget import budget, require_constant_size
from popcnn.formats.onnx.constants import by_evaluator
from popcnn.formats.onnx.file import number_type
from popcnn.formats.onnx.operators import Call, apply, operator
from popcnn.formats.onnx.variables import Value, Variable, retyped
from popcnn.graph.operations import Affine, Leaky
from popcnn.graph.tensor import Array

_BOOL = np.dtype(np.bool_)

# Activations

# The operators that are one of the graph's `ACTIVATIONS`. Import and export both read this table.
ACTIVATIONS = {
    "Abs": "abs",
    "Ceil": "ceil",
    "Cos": "cos",
    "Erf": "erf",
    "Exp": "exp",
    "Floor": "floor",
    "Log": "log",
    "Mish": "mish",
    "Round": "round",
    "Sigmoid": "sigmoid",
    "Sign": "sign",
    "Sin": "sin",
    "Softplus": "softplus",
    "Sqrt": "sqrt",
    "Tanh": "tanh",
}
# Those of them that NumPy computes to the last bit, in a constant's own type.
_EXACT_ACTIVATIONS: dict[str, np.ufunc] = {
    "Abs": np.abs,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Floor": np.floor,
    "Round": np.rint,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
}


@operator(*ACTIVATIONS)
def _activation(call: Call) -> Value:
    (x,) = call.values(1)
    if call.is_constant and call.op_type in _EXACT_ACTIVATIONS:
        return _in_numpy(_EXACT_ACTIVATIONS[call.op_type], [x], x.dtype)
    y = activation(ACTIVATIONS[call.op_type], call.variable())
    # Of those that ONNX defines for integers, only Erf gives fractions.
    return as_type(y, y.dtype) if call.op_type == "Erf" else y


def _ramp(x: Variable, alpha: float, beta: float) -> Variable:
    return clipped(with_constants(x, Affine, alpha, beta), 0, 1)


def _swish(x: Variable, alpha: float) -> Variable:
    return multiply(x, activation("sigmoid", x if alpha == 1 else multiply(x, alpha)))


def _elu(x: Variable, exponent: Variable, alpha: float) -> Variable:
    below = multiply(subtract(activation("exp", exponent), 1), alpha)
    return select(less(x, 0), below, x)


def _shrink(x: Variable, bias: float, lambd: float) -> Variable:
    above = select(less(lambd, x), subtract(x, bias), 0)
    return as_type(select(less(x, -lambd), add(x, bias), above), x.dtype)


# For each other activation: its formula, and the defaults of the attributes that this takes.
_FORMULAS: dict[str, tuple[Callable[..., Variable], dict[str, float]]] = {
    "LeakyRelu": (lambda x, alpha: with_constants(x, Leaky, alpha), {"alpha": 0.01}),
    "ThresholdedRelu": (lambda x, alpha: select(less(alpha, x), x, 0), {"alpha": 1.0}),
    "HardSigmoid": (_ramp, {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": (lambda x: multiply(x, _ramp(x, 1 / 6, 0.5)), {}),
    "Swish": (_swish, {"alpha": 1.0}),
    "Softsign": (lambda x: divide(x, add(activation("abs", x), 1)), {}),
    "Shrink": (_shrink, {"bias": 0.0, "lambd": 0.5}),
    "Elu": (lambda x, alpha: _elu(x, x, alpha), {"alpha": 1.0}),
    "Celu": (lambda x, alpha: _elu(x, divide(x, alpha), alpha), {"alpha": 1.0}),
    "Selu": (
        lambda x, alpha, gamma: multiply(_elu(x, x, alpha), gamma),
        {"alpha": 1.67326319217681884765625, "gamma": 1.05070102214813232421875},
    ),
}


@operator(*_FORMULAS)
def _by_formula(call: Call) -> Value:
    formula, defaults = _FORMULAS[call.op_type]
    return formula(call.variable(), **{x: call.attribute(x, defaults[x]) for x in defaults})


def activate(name: str, x: Value, **settings: float) -> Value:
    """An activation that another operator names in an attribute."""
    if name == "Affine":
        return apply("Add", apply("Mul", x, settings.get("alpha", 1)), settings.get("beta", 0))
    if name == "ScaledTanh":
        curve = apply("Tanh", apply("Mul", x, settings.get("beta", 1)))
        return apply("Mul", curve, settings.get("alpha", 1))
    if name == "ParametricSoftplus":
        curve = apply("Softplus", apply("Mul", x, settings.get("beta", 1)))
        return apply("Mul", curve, settings.get("alpha", 1))
    if name not in (*ACTIVATIONS, *_FORMULAS, "Identity", "Relu"):
        raise ModelError(f"its activation {name!r} is not one that popcnn knows")
    return apply(name, x, **settings)


@operator("Clip")
def _clip(call: Call) -> Value:
    x, low, high = call.value(0), _limit(call, 1, "min"), _limit(call, 2, "max")
    if isinstance(x, Variable) and not (isinstance(low, Variable) or isinstance(high, Variable)):
        return clipped(x, *(None if limit is None else float(limit) for limit in (low, high)))
    x = x if low is None else apply("Max", x, low)
    return x if high is None else apply("Min", x, high)


def _limit(call: Call, index: int, name: str) -> Value | None:
    """An attribute before opset 11, and an input since."""
    if name in call.attributes:
        return np.asarray(call.attribute(name), call.value(0).dtype)
    limit = call.optional(index)
    return limit if limit is None or limit.size > 1 else limit.reshape(())


@operator("PRelu")
def _prelu(call: Call) -> Value:
    x, slopes = call.variable(), call.value(1)
    if isinstance(slopes, Variable):
        return select(less(x, 0), multiply(x, slopes), x)
    return with_constants(x, Leaky, slopes)


@operator("Gelu")
def _gelu(call: Call) -> Value:
    x = call.variable()
    if call.choice("approximate", "none", "tanh") == "tanh":
        cubic = add(x, multiply(multiply(multiply(x, x), x), 0.044715))
        step = activation("tanh", multiply(cubic, math.sqrt(2 / math.pi)))
    else:
        step = activation("erf", multiply(x, math.sqrt(0.5)))
    return multiply(x, with_constants(step, Affine, 0.5, 0.5))


# Arithmetic, comparisons and logic


def quotient(x: Array, y: Array) -> Array:
    """That of integers goes toward zero."""
    return np.asarray((x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y)


def _constant_power(x: Array, exponent: Array) -> Array:
    if x.dtype.kind in "iu" and exponent.dtype.kind in "iu" and (exponent >= 0).all():
        return np.asarray(x ** exponent.astype(x.dtype))
    return np.asarray(np.power(x, exponent, dtype=np.float64))


def _power(x: Value, exponent: Value) -> Variable:
    if isinstance(x, Variable) and isinstance(exponent, np.ndarray) and exponent.size == 1:
        x = x.reshape((1,) * (exponent.ndim - x.ndim) + x.shape)
        if exponent.item() in (1, 2, 3):
            return functools.reduce(multiply, [x] * int(exponent.item()))
    power = combine("power", x, exponent)
    if x.dtype.kind != "f" and exponent.dtype.kind != "f":
        # A whole power may come out one unit in the last place below its integer.
        power = multiply(power, 1 + 2**-22)
    return as_type(power, x.dtype)


def _unequal(x: Value, y: Value | float) -> Variable:
    return replace(subtract(1, combine("equal", x, y)), dtype=_BOOL)


# For each operator: its function for constants, and its function where an input is a variable.
_Table = dict[str, tuple[Callable[..., Array], Callable[..., Variable]]]
_UNARY: _Table = {
    "Neg": (np.negative, lambda x: _wrapped(multiply(x, -1), x.dtype)),
    "Reciprocal": (np.reciprocal, lambda x: divide(1, x)),
    "Relu": (lambda x: np.maximum(x, 0), lambda x: clipped(x, 0, None)),
    "Not": (np.logical_not, lambda x: subtract(1, x)),
}
_BINARY: _Table = {
    "Add": (np.add, lambda x, y: _wrapped(add(x, y), x.dtype)),
    "Sub": (np.subtract, lambda x, y: _wrapped(subtract(x, y), x.dtype)),
    "Mul": (np.multiply, lambda x, y: _wrapped(multiply(x, y), x.dtype)),
    "Div": (quotient, lambda x, y: as_type(divide(x, y), x.dtype)),
    "Pow": (_constant_power, _power),
}
_PREDICATES: _Table = {
    "Less": (np.less, less),
    "Greater": (np.greater, lambda x, y: less(y, x)),
    "LessOrEqual": (np.less_equal, lambda x, y: combine("less_equal", x, y)),
    "GreaterOrEqual": (np.greater_equal, lambda x, y: combine("less_equal", y, x)),
    "Equal": (np.equal, lambda x, y: combine("equal", x, y)),
    "And": (np.logical_and, multiply),
    "Or": (np.logical_or, lambda x, y: combine("maximum", x, y)),
    "Xor": (np.logical_xor, _unequal),
}
_VARIADIC: _Table = {
    "Sum": (np.add, add),
    "Max": (np.maximum, lambda x, y: combine("maximum", x, y)),
    "Min": (np.minimum, lambda x, y: combine("minimum", x, y)),
}
_ROWS = _UNARY | _BINARY | _PREDICATES | _VARIADIC
ELEMENTWISE = (
    *(*ACTIVATIONS, *_FORMULAS, *_ROWS),
    *("Cast", "Clip", "Gelu", "IsInf", "IsNaN", "Mean", "Mod", "PRelu", "Where"),
)


@operator(*_UNARY, *_BINARY, *_PREDICATES)
def _fixed_arity(call: Call) -> Value:
    return _by_row(call.op_type, *call.values(1 if call.op_type in _UNARY else 2))


@operator(*_VARIADIC)
def _variadic(call: Call) -> Value:
    return functools.reduce(functools.partial(_by_row, call.op_type), call.values())


def _by_row(op_type: str, *inputs: Value) -> Value:
    on_constants, on_variables = _ROWS[op_type]
    dtype = _BOOL if op_type in _PREDICATES else inputs[0].dtype
    if any(isinstance(x, Variable) for x in inputs):
        return replace(on_variables(*inputs), dtype=dtype)
    return _in_numpy(on_constants, inputs, dtype)


def _in_numpy(function: Callable[..., Array], inputs: Sequence[Any], dtype: np.dtype[Any]) -> Array:
    """An element-wise function of constants, which is charged to the budget first."""
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    require_constant_size(shape, inputs[-1].dtype)
    budget().folding.add(math.prod(shape) * len(inputs))
    return np.asarray(function(*inputs), dtype)


@operator("Mean")
def _mean(call: Call) -> Value:
    return apply("Div", apply("Sum", *call.inputs), len(call.inputs))


@operator("Mod")
def _remainder(call: Call) -> Value:
    (x, y), is_fmod = call.values(2), call.attribute("fmod", 0)
    if call.is_constant:
        return _in_numpy(np.fmod if is_fmod else np.mod, [x, y], x.dtype)
    is_shift = isinstance(y, np.ndarray) and ((abs(y) >= 1) & (np.frexp(abs(y))[0] == 0.5)).all()
    rest = _plain_remainder(x, y) if x.dtype.kind != "f" or is_shift else _float_remainder(x, y)
    if not is_fmod:  # the remainder takes the divisor's sign
        rest = select(less(multiply(activation("sign", rest), y), 0), add(rest, y), rest)
    return replace(rest, dtype=x.dtype)


def _plain_remainder(x: Value, y: Value) -> Variable:
    """Exact for integers, and where the divisor is a whole power of two."""
    ratio = divide(x, y)
    whole = multiply(activation("floor", activation("abs", ratio)), activation("sign", ratio))
    return select(whole, subtract(x, multiply(whole, y)), x)


def _float_remainder(x: Value, y: Value) -> Variable:
    """C's `fmod`, by long division: a multiple that is at least half the rest subtracts exactly."""
    divisor, limits = apply("Abs", retyped(y)), np.finfo(np.float32)
    least = limits.smallest_subnormal
    if isinstance(divisor, np.ndarray):
        least = divisor[divisor > 0].min(initial=limits.max)
    multiples = [divisor]
    for _ in range(limits.maxexp - int(np.frexp(least)[1])):
        multiples.append(apply("Mul", multiples[-1], 2))
    rest = apply("Abs", retyped(x))
    for multiple in reversed(multiples):
        rest = select(less(rest, multiple), rest, subtract(rest, multiple))
    # What is left is no remainder if the divisor was 0, or the dividend infinite.
    rest = select(less(rest, divisor), rest, np.nan)
    return multiply(rest, apply("Sign", retyped(x)))


@operator("IsNaN")
def _is_nan(call: Call) -> Value:
    return apply("Not", apply("Equal", call.value(0), call.value(0)))


@operator("IsInf")
def _is_infinite(call: Call) -> Value:
    above, below = (
        apply("Equal", call.value(0), limit if call.attribute(flag, 1) else np.nan)
        for limit, flag in ((np.inf, "detect_positive"), (-np.inf, "detect_negative"))
    )
    return apply("Or", above, below)


@operator("Where")
def _where(call: Call) -> Value:
    inputs, dtype = call.values(3), call.value(1).dtype
    return (
        _in_numpy(np.where, inputs, dtype) if call.is_constant else retyped(select(*inputs), dtype)
    )


# Casts


@operator("Cast")
def _cast(call: Call) -> Value:
    if not isinstance(x := call.value(0), Variable):
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(call.attribute("to")))
        # NumPy has no rules for strings, or for floats and integers of a few bits.
        if not all(kind.kind in "biuf" and kind.isbuiltin == 1 for kind in (x.dtype, dtype)):
            return by_evaluator(call)[0]
        require_constant_size(x.shape, dtype)
        return x.astype(dtype)
    dtype = number_type(call.attribute("to"))
    if dtype.kind == "f" or np.can_cast(x.dtype, dtype):
        return replace(x, dtype=dtype)
    if dtype == _BOOL:
        return _unequal(x, 0)
    return as_type(x, dtype) if x.dtype.kind == "f" else _wrapped(x, dtype)


@operator("CastLike")
def _cast_like(call: Call) -> Value:
    code = helper.np_dtype_to_tensor_dtype(call.value(1).dtype)
    return apply("Cast", call.value(0), to=code, **call.attributes)


def _wrapped(x: Variable, dtype: np.dtype[Any]) -> Variable:
    """8- and 16-bit integers wrap around. Wider ones pass float32's exact range before they do."""
    if dtype.kind in "iu" and dtype.itemsize <= 2:
        period = 256**dtype.itemsize
        periods = activation("floor", multiply(subtract(x, np.iinfo(dtype).min), 1 / period))
        x = subtract(x, multiply(periods, period))
    return replace(x, dtype=dtype)
