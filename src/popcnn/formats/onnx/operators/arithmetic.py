"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from popcnn.formats.onnx.calls import Call, operator
from popcnn.formats.onnx.elementwise import (
    add,
    as_type,
    combine,
    curve,
    divide,
    multiply,
    select,
    subtract,
)
from popcnn.formats.onnx.quantized import retyped
from popcnn.formats.onnx.reading import number_type
from popcnn.formats.onnx.variables import Value, Variable

BOOL = np.dtype(np.bool_)
_ARITHMETIC = {"Add": "add", "Sub": "subtract", "Mul": "multiply"}
_FOLDS = {"Sum": "add", "Mean": "add", "Max": "maximum", "Min": "minimum"}
_TESTS = {
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "less",
    "GreaterOrEqual": "less_equal",
    "Equal": "equal",
    "And": "multiply",
    "Or": "maximum",
}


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
        # A whole power may come out a last place short of its integer.
        power = multiply(power, 1 + 2**-22)
    return as_type(power, x.dtype)


@operator("Mod")
def _remainder(call: Call) -> Value:
    x, y = call.value(0), call.value(1)
    is_shift = isinstance(y, np.ndarray) and ((abs(y) >= 1) & (np.frexp(abs(y))[0] == 0.5)).all()
    is_plain = x.dtype.kind != "f" or is_shift
    rest = _plain_remainder(x, y) if is_plain else _float_remainder(call, x, y)
    if not call.attribute("fmod", 0):  # the remainder takes the divisor's sign
        rest = select(combine("less", multiply(curve("sign", rest), y), 0), add(rest, y), rest)
    return replace(rest, dtype=x.dtype)


def _plain_remainder(x: Value, y: Value) -> Variable:
    """Exact for integers, and where the divisor is a whole power of two."""
    quotient = divide(x, y)
    whole = multiply(curve("floor", curve("abs", quotient)), curve("sign", quotient))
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


@operator(*_FOLDS)
def _fold_inputs(call: Call) -> Value:
    total, *others = (call.value(index) for index in range(len(call.inputs)))
    for other in others:
        if isinstance(total, Variable) or isinstance(other, Variable):
            total = replace(combine(_FOLDS[call.op_type], total, other), dtype=total.dtype)
        else:
            total = call.apply(call.op_type.replace("Mean", "Sum"), total, other)
    return divide(total, len(call.inputs)) if call.op_type == "Mean" else total


@operator("Neg")
def _negate(call: Call) -> Value:
    return _wrapped(multiply(call.variable(), -1), call.value(0).dtype)


@operator("Reciprocal")
def _reciprocal(call: Call) -> Value:
    return divide(1, call.variable())


@operator(*_TESTS)
def _test(call: Call) -> Value:
    x, y = call.value(0), call.value(1)
    if call.op_type.startswith("Greater"):
        x, y = y, x
    return replace(combine(_TESTS[call.op_type], x, y), dtype=BOOL)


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
    if dtype == BOOL:
        return _unequal(x, 0)
    return as_type(x, dtype) if x.dtype.kind == "f" else _wrapped(x, dtype)


def _unequal(x: Value, y: Value | float) -> Variable:
    return replace(subtract(1, combine("equal", x, y)), dtype=BOOL)


def _wrapped(x: Variable, dtype: np.dtype[Any]) -> Variable:
    """Short integers wrap round. Longer ones would leave float32's whole numbers first."""
    if dtype.kind in "iu" and dtype.itemsize <= 2:
        period = 256**dtype.itemsize
        laps = curve("floor", multiply(subtract(x, np.iinfo(dtype).min), 1 / period))
        x = subtract(x, multiply(laps, period))
    return replace(x, dtype=dtype)
