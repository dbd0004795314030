"""Element-wise operators: activations, arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from popcnn.formats.onnx.broadcasting import (
    activation,
    add,
    as_type,
    clipped,
    combine,
    divide,
    multiply,
    select,
    subtract,
    with_constants,
)
from popcnn.formats.onnx.file import number_type
from popcnn.formats.onnx.operators import Call, operator
from popcnn.formats.onnx.variables import Value, Variable, retyped
from popcnn.graph.operations import Affine, Leaky

# The operators that are one of the graph's `ACTIVATIONS`. Import and export both read this table.
ACTIVATIONS = {
    "Abs": "abs",
    "Ceil": "ceil",
    "Erf": "erf",
    "Exp": "exp",
    "Floor": "floor",
    "Log": "log",
    "Mish": "mish",
    "Round": "round",
    "Sigmoid": "sigmoid",
    "Sign": "sign",
    "Softplus": "softplus",
    "Sqrt": "sqrt",
    "Tanh": "tanh",
}
_BOOL = np.dtype(np.bool_)
_ARITHMETIC = {"Add": "add", "Sub": "subtract", "Mul": "multiply"}
_VARIADIC = {"Sum": "add", "Mean": "add", "Max": "maximum", "Min": "minimum"}
_PREDICATES = {
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "less",
    "GreaterOrEqual": "less_equal",
    "Equal": "equal",
    "And": "multiply",
    "Or": "maximum",
}


# Activations


@operator(*ACTIVATIONS)
def _activation(call: Call) -> Value:
    y = activation(ACTIVATIONS[call.op_type], call.variable())
    # Of those that ONNX defines for integers, only Erf gives fractions.
    return as_type(y, y.dtype) if call.op_type == "Erf" else y


@operator("Relu")
def _relu(call: Call) -> Value:
    return clipped(call.variable(), 0, None)


@operator("Clip")
def _clip(call: Call) -> Value:
    x, low, high = call.value(0), _limit(call, 1, "min"), _limit(call, 2, "max")
    if isinstance(x, Variable) and not (isinstance(low, Variable) or isinstance(high, Variable)):
        return clipped(
            x, None if low is None else float(low), None if high is None else float(high)
        )
    x = x if low is None else call.apply("Max", x, low)
    return x if high is None else call.apply("Min", x, high)


def _limit(call: Call, index: int, name: str) -> Value | None:
    """An attribute before opset 11, and an input since."""
    if name in call.attributes:
        return np.asarray(call.attribute(name), call.value(0).dtype)
    limit = call.optional(index)
    return limit if limit is None or limit.size > 1 else limit.reshape(())


@operator("LeakyRelu")
def _leaky(call: Call) -> Value:
    return with_constants(call.variable(), Leaky, call.attribute("alpha", 0.01))


@operator("PRelu")
def _prelu(call: Call) -> Value:
    x, slopes = call.variable(), call.value(1)
    if isinstance(slopes, Variable):
        return select(combine("less", x, 0), multiply(x, slopes), x)
    return with_constants(x, Leaky, slopes)


@operator("HardSigmoid")
def _hard_sigmoid(call: Call) -> Value:
    return _ramp(call.variable(), call.attribute("alpha", 0.2), call.attribute("beta", 0.5))


@operator("HardSwish")
def _hard_swish(call: Call) -> Value:
    x = call.variable()
    return multiply(x, _ramp(x, 1 / 6, 0.5))


def _ramp(x: Variable, slope: float, middle: float) -> Variable:
    return clipped(with_constants(x, Affine, slope, middle), 0, 1)


@operator("Swish")
def _swish(call: Call) -> Value:
    x, alpha = call.variable(), call.attribute("alpha", 1.0)
    return multiply(x, activation("sigmoid", x if alpha == 1 else multiply(x, alpha)))


@operator("Elu")
def _elu(call: Call) -> Value:
    return _exponential_below_zero(call.variable(), call.variable(), call.attribute("alpha", 1.0))


@operator("Celu")
def _celu(call: Call) -> Value:
    x, alpha = call.variable(), call.attribute("alpha", 1.0)
    return _exponential_below_zero(x, divide(x, alpha), alpha)


@operator("Selu")
def _selu(call: Call) -> Value:
    x, alpha = call.variable(), call.attribute("alpha", 1.67326319217681884765625)
    gamma = call.attribute("gamma", 1.05070102214813232421875)
    return multiply(_exponential_below_zero(x, x, alpha), gamma)


def _exponential_below_zero(x: Variable, exponent: Variable, alpha: float) -> Variable:
    below = multiply(subtract(activation("exp", exponent), 1), alpha)
    return select(combine("less", x, 0), below, x)


@operator("Gelu")
def _gelu(call: Call) -> Value:
    x = call.variable()
    if call.choice("approximate", "none", "tanh") == "tanh":
        cubic = add(x, multiply(multiply(multiply(x, x), x), 0.044715))
        step = activation("tanh", multiply(cubic, math.sqrt(2 / math.pi)))
    else:
        step = activation("erf", multiply(x, math.sqrt(0.5)))
    return multiply(x, with_constants(step, Affine, 0.5, 0.5))


@operator("Softsign")
def _softsign(call: Call) -> Value:
    return divide(call.variable(), add(activation("abs", call.variable()), 1))


@operator("ThresholdedRelu")
def _thresholded(call: Call) -> Value:
    x = call.variable()
    return select(combine("less", call.attribute("alpha", 1.0), x), x, 0)


@operator("Shrink")
def _shrink(call: Call) -> Value:
    x, bias, limit = call.variable(), call.attribute("bias", 0.0), call.attribute("lambd", 0.5)
    above = select(combine("less", limit, x), subtract(x, bias), 0)
    return as_type(select(combine("less", x, -limit), add(x, bias), above), x.dtype)


# Arithmetic


@operator(*_ARITHMETIC)
def _arithmetic(call: Call) -> Value:
    x, y = call.value(0), call.value(1)
    return _wrapped(combine(_ARITHMETIC[call.op_type], x, y), x.dtype)


@operator("Div")
def _divide(call: Call) -> Value:
    return as_type(divide(call.value(0), call.value(1)), call.value(0).dtype)


@operator("Pow")
def _power(call: Call) -> Value:
    x, exponent = call.value(0), call.value(1)
    if isinstance(x, Variable) and isinstance(exponent, np.ndarray) and exponent.size == 1:
        x = x.reshape((1,) * (exponent.ndim - x.ndim) + x.shape)
        if exponent.item() in (1, 2, 3):
            return functools.reduce(multiply, [x] * int(exponent.item()))
    power = combine("power", x, exponent)
    if x.dtype.kind != "f" and exponent.dtype.kind != "f":
        # A whole power may come out one unit in the last place below its integer.
        power = multiply(power, 1 + 2**-22)
    return as_type(power, x.dtype)


@operator("Mod")
def _remainder(call: Call) -> Value:
    x, y = call.value(0), call.value(1)
    is_shift = isinstance(y, np.ndarray) and ((abs(y) >= 1) & (np.frexp(abs(y))[0] == 0.5)).all()
    is_plain = x.dtype.kind != "f" or is_shift
    rest = _plain_remainder(x, y) if is_plain else _float_remainder(call, x, y)
    if not call.attribute("fmod", 0):  # the remainder takes the divisor's sign
        rest = select(combine("less", multiply(activation("sign", rest), y), 0), add(rest, y), rest)
    return replace(rest, dtype=x.dtype)


def _plain_remainder(x: Value, y: Value) -> Variable:
    """Exact for integers, and where the divisor is a whole power of two."""
    quotient = divide(x, y)
    whole = multiply(activation("floor", activation("abs", quotient)), activation("sign", quotient))
    return select(whole, subtract(x, multiply(whole, y)), x)


def _float_remainder(call: Call, x: Value, y: Value) -> Variable:
    """C's `fmod`, by long division: a multiple that is at least half the rest subtracts exactly."""
    divisor, limits = call.apply("Abs", retyped(y)), np.finfo(np.float32)
    least = limits.smallest_subnormal
    if isinstance(divisor, np.ndarray):
        least = divisor[divisor > 0].min(initial=limits.max)
    multiples = [divisor]
    for _ in range(limits.maxexp - int(np.frexp(least)[1])):
        multiples.append(call.apply("Mul", multiples[-1], 2))
    rest = call.apply("Abs", retyped(x))
    for multiple in reversed(multiples):
        rest = select(combine("less", rest, multiple), rest, subtract(rest, multiple))
    # What is left is no remainder if the divisor was 0, or the dividend infinite.
    rest = select(combine("less", rest, divisor), rest, np.nan)
    return multiply(rest, call.apply("Sign", retyped(x)))


@operator(*_VARIADIC)
def _variadic(call: Call) -> Value:
    total, *others = call.values()
    for other in others:
        if isinstance(total, Variable) or isinstance(other, Variable):
            total = replace(combine(_VARIADIC[call.op_type], total, other), dtype=total.dtype)
        else:
            total = call.apply(call.op_type.replace("Mean", "Sum"), total, other)
    return divide(total, len(call.inputs)) if call.op_type == "Mean" else total


@operator("Neg")
def _negate(call: Call) -> Value:
    return _wrapped(multiply(call.variable(), -1), call.value(0).dtype)


@operator("Reciprocal")
def _reciprocal(call: Call) -> Value:
    return divide(1, call.variable())


# Comparisons, logic and casts


@operator(*_PREDICATES)
def _predicate(call: Call) -> Value:
    x, y = call.value(0), call.value(1)
    if call.op_type.startswith("Greater"):
        x, y = y, x
    return replace(combine(_PREDICATES[call.op_type], x, y), dtype=_BOOL)


@operator("Not")
def _not(call: Call) -> Value:
    return subtract(1, call.variable())


@operator("Xor")
def _differ(call: Call) -> Value:
    return _unequal(call.value(0), call.value(1))


@operator("IsNaN")
def _is_nan(call: Call) -> Value:
    return call.apply("Not", call.apply("Equal", call.value(0), call.value(0)))


@operator("IsInf")
def _is_infinite(call: Call) -> Value:
    above, below = (
        call.apply("Equal", call.value(0), limit if call.attribute(flag, 1) else np.nan)
        for limit, flag in ((np.inf, "detect_positive"), (-np.inf, "detect_negative"))
    )
    return call.apply("Or", above, below)


@operator("Where")
def _where(call: Call) -> Value:
    chosen = call.value(1)
    return replace(select(call.value(0), chosen, call.value(2)), dtype=chosen.dtype)


@operator("Cast")
def _cast(call: Call) -> Value:
    return _converted(call.variable(), number_type(call.attribute("to")))


@operator("CastLike")
def _cast_like(call: Call) -> Value:
    code = helper.np_dtype_to_tensor_dtype(call.value(1).dtype)
    return call.apply("Cast", call.value(0), to=code, **call.attributes)


def _converted(x: Variable, dtype: np.dtype[Any]) -> Variable:
    if dtype.kind == "f" or np.can_cast(x.dtype, dtype):
        return replace(x, dtype=dtype)
    if dtype == _BOOL:
        return _unequal(x, 0)
    return as_type(x, dtype) if x.dtype.kind == "f" else _wrapped(x, dtype)


def _unequal(x: Value, y: Value | float) -> Variable:
    return replace(subtract(1, combine("equal", x, y)), dtype=_BOOL)


def _wrapped(x: Variable, dtype: np.dtype[Any]) -> Variable:
    """8- and 16-bit integers wrap around. Wider ones pass float32's exact range before they do."""
    if dtype.kind in "iu" and dtype.itemsize <= 2:
        period = 256**dtype.itemsize
        periods = activation("floor", multiply(subtract(x, np.iinfo(dtype).min), 1 / period))
        x = subtract(x, multiply(periods, period))
    return replace(x, dtype=dtype)
