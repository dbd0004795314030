"""Activations, and other functions of one number."""

from __future__ import annotations

import math

import numpy as np

from popcnn.formats.onnx.calls import Call, operator
from popcnn.formats.onnx.elementwise import (
    add,
    as_type,
    clipped,
    combine,
    curve,
    divide,
    multiply,
    select,
    subtract,
    with_constants,
)
from popcnn.formats.onnx.variables import Value, Variable
from popcnn.graph.operations import Affine, Leaky


@operator("Sigmoid", "Tanh", "Mish", "Softplus", "Exp", "Log", "Erf", "Sqrt")
@operator("Abs", "Floor", "Ceil", "Round", "Sign")
def _curve(call: Call) -> Value:
    y = curve(call.op_type.lower(), call.variable())
    return as_type(y, y.dtype) if call.op_type == "Erf" else y  # it alone gives integers fractions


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


@operator("Swish")
def _swish(call: Call) -> Value:
    x, alpha = call.variable(), call.attribute("alpha", 1.0)
    return multiply(x, curve("sigmoid", x if alpha == 1 else multiply(x, alpha)))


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


@operator("Gelu")
def _gelu(call: Call) -> Value:
    x = call.variable()
    if call.choice("approximate", "none", "tanh") == "tanh":
        cubic = add(x, multiply(multiply(multiply(x, x), x), 0.044715))
        step = curve("tanh", multiply(cubic, math.sqrt(2 / math.pi)))
    else:
        step = curve("erf", multiply(x, math.sqrt(0.5)))
    return multiply(x, with_constants(step, Affine, 0.5, 0.5))


@operator("Softsign")
def _softsign(call: Call) -> Value:
    return divide(call.variable(), add(curve("abs", call.variable()), 1))


@operator("ThresholdedRelu")
def _thresholded(call: Call) -> Value:
    x = call.variable()
    return select(combine("less", call.attribute("alpha", 1.0), x), x, 0)


@operator("Shrink")
def _shrink(call: Call) -> Value:
    x, bias, limit = call.variable(), call.attribute("bias", 0.0), call.attribute("lambd", 0.5)
    above = select(combine("less", limit, x), subtract(x, bias), 0)
    return as_type(select(combine("less", x, -limit), add(x, bias), above), x.dtype)


def _ramp(x: Variable, slope: float, middle: float) -> Variable:
    return clipped(with_constants(x, Affine, slope, middle), 0, 1)


def _exponential_below_zero(x: Variable, exponent: Variable, alpha: float) -> Variable:
    below = multiply(subtract(curve("exp", exponent), 1), alpha)
    return select(combine("less", x, 0), below, x)
