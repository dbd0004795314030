"""The exponential and the activations made of it, to a few units in the last place."""

from __future__ import annotations

import math
from collections.abc import Callable

from popcnn.backends.cpu.ir import I32, Value

# Adding this rounds a small float to a whole number, ties to even, which the low bits then hold.
ROUNDER = 1.5 * 2**23

_LN2_HIGH = 355 / 512  # so few bits that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_TERMS = 7  # of Taylor's series: for |r| <= ln(2) / 2, the next is below 1e-8
_UNDERFLOWS, _OVERFLOWS = -87.3, 89.0
_SATURATES = 20.0  # exp(-20) is lost beside 1


def clip(x: Value, low: Value | float | None, high: Value | float | None) -> Value:
    """NaN stays NaN."""
    if low is not None:
        limit = x.code.value(low, x.type)
        x = (limit > x).choose(limit, x)
    if high is not None:
        limit = x.code.value(high, x.type)
        x = (limit < x).choose(limit, x)
    return x


def exp(x: Value) -> Value:
    """Results too small for a normal float32 are 0."""
    half_power, rest = _split(clip(x, _UNDERFLOWS, _OVERFLOWS))
    two = x.code.value(2.0, x.type)
    return rest.multiply_add(two, two) * half_power


def sigmoid(x: Value) -> Value:
    return 1.0 / (exp(0.0 - x) + 1.0)


def _swish(x: Value) -> Value:
    return x / (exp(0.0 - x) + 1.0)


def _tanh(x: Value) -> Value:
    """From `exp(2x) - 1`, formed so that nothing cancels near 0."""
    half_power, rest = _split(clip(x + x, -_SATURATES, _SATURATES))
    power = half_power + half_power
    grown = power.multiply_add(rest, power - 1.0)
    return grown / (grown + 2.0)


def _mish(x: Value) -> Value:
    """`tanh(log(1 + e))` is `n / (n + 2)`, with `n = e (e + 2)`."""
    e = exp(clip(x, None, _SATURATES))
    n = e * (e + 2.0)
    return x * (n / (n + 2.0))


def _split(x: Value) -> tuple[Value, Value]:
    """`2**(n - 1)` and `exp(r) - 1`, where `x = n ln(2) + r`. Halved, 2**128 fits a float."""

    def constant(number: float) -> Value:
        return x.code.value(number, x.type)

    rounded = x.multiply_add(constant(1 / math.log(2)), constant(ROUNDER))
    n = rounded - ROUNDER
    r = n.multiply_add(constant(-_LN2_LOW), n.multiply_add(constant(-_LN2_HIGH), x))
    series = constant(1 / math.factorial(_TERMS))
    for term in range(_TERMS - 1, 0, -1):
        series = series.multiply_add(r, constant(1 / math.factorial(term)))
    return ((rounded.as_lanes(I32) + 126) << 23).view(x.type), series * r


CURVES: dict[str, Callable[[Value], Value]] = {
    "sigmoid": sigmoid,
    "tanh": _tanh,
    "swish": _swish,
    "mish": _mish,
}
