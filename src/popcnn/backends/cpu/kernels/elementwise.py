"""Element-wise operations on one word of channels, in registers. None calls a library.

Operations on floats are expressions over `PRIMITIVES`. Those that take or give integers each have
a function in `_ON_INTEGERS`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from popcnn.backends.cpu.ir import F32, F64, I32, I64, Operand, Value, integer
from popcnn.backends.cpu.kernels.scope import Word, as_floats
from popcnn.backends.cpu.memory import number_type
from popcnn.graph import expressions
from popcnn.graph import operations as ops
from popcnn.graph.tensor import FLOAT32, Array, TensorType
from popcnn.plan.raw_sums import integer_levels

# Adding this rounds a small float to a whole number, ties to even, which the low bits then hold.
_ROUNDER = 1.5 * 2**23

_ALL_WHOLE = 2.0**23  # from here on, a float32 has no fraction

_LN2_HIGH = 355 / 512  # so few bits that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_TERMS = 7  # of Taylor's series: for |r| <= ln(2) / 2, the next is below 1e-8
_UNDERFLOWS, _OVERFLOWS = -87.3, 89.0
_SATURATES = 20.0  # exp(-20) is lost beside 1
_WIDE_ROUNDER, _WIDE_LIMIT = 1.5 * 2**52, 200.0  # float32 ends well inside exp(+-200)
_SMALLEST_NORMAL, _LIFT = 2.0**-126, 24  # in float32; 2**_LIFT makes any subnormal normal

_TURN_BITS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107  # 2**196 / (2 pi)

# `erf(x) = tanh(x p(x**2))`. This minimax fit of `p` is right to 1e-7; past it, erf rounds to 1.
_ERF_FIT_END = 4.0
_ERF_FIT = (
    *(1.12837927, 1.02769055e-1, -1.91826052e-4, -6.19790723e-4),
    *(8.76404326e-5, -5.66913878e-6, 1.41900955e-7),
)


@dataclass(frozen=True)
class Step:
    """An operation's operands in registers, with the graph's types for the first and the result."""

    word: Word
    operands: list[Value]
    source: TensorType
    result: TensorType


def compute(operation: ops.Operation, step: Step) -> Value:
    if not isinstance(operation, ops.Elementwise):
        return _ON_INTEGERS[type(operation)](operation, step)

    def constant(value: Array | float) -> Value:
        if isinstance(value, float):
            return step.word.scope.code.value(value, F32 * step.word.lanes)
        # An `Affine` with one term has an identity for the other, which LLVM then leaves out.
        for identity in (1.0, -0.0):
            if (value == identity).all() and (np.signbit(value) == np.signbit(identity)).all():
                return constant(identity)
        return step.word.floats(value)

    operands = [x.to(F32) for x in step.operands]
    return expressions.interpret(operation.expression, operands, constant, PRIMITIVES)


def _threshold(operation: ops.Threshold, step: Step) -> Value:
    (x,) = step.operands
    if step.source.format == FLOAT32:
        return step.word.bits(x >= step.word.floats(operation.levels))
    key, type = (operation, step.source), number_type(step.source)
    failing = step.word.table(key, lambda: integer_levels(operation, step.source) - 1, type)
    return step.word.bits(x.to(type) > failing)


def _add(operation: ops.Add, step: Step) -> Value:
    x, shortcut = (operand.to(number_type(step.result)) for operand in step.operands)
    if operation.channels == step.result.channels:
        return x + shortcut
    code, word = x.code, step.word
    left = code.value(operation.channels - word.channel, I64).to(I32).broadcast(word.lanes)
    return (code.vector(I32, range(word.lanes)) < left).choose(x + shortcut, x)


def _truncate(operation: ops.Truncate, step: Step) -> Value:
    (x,) = step.operands
    x = x.equals(x).choose(x, 0.0).minimum(operation.bound).maximum(-operation.bound)
    return x.to(I32).to(number_type(step.result))


def _quantize(operation: ops.Quantize, step: Step) -> Value:
    low, high = float(-operation.zero), float(operation.high - operation.zero)
    x = (step.operands[0] * float(operation.factor)).maximum(low).minimum(high)
    return (x + _ROUNDER).as_lanes(I32).to(number_type(step.result)) + operation.zero


def _rescale(operation: ops.Rescale, step: Step) -> Value:
    word, shift = step.word, operation.shift
    total, shifted = (I64 if is_wide else I32 for is_wide in operation.needs_64_bits(step.source))
    if shift >= 32 and word.scope.target.isa.vector_bytes >= 32:
        x = _high_words(operation, step.operands[0].to(I32), word).signed_shift(shift - 32)
    else:
        x = step.operands[0].to(I32).to(total) * word.integers(operation.factors, I32).to(total)
        x = (x + word.integers(operation.biases, total)).signed_shift(shift).to(shifted)
    least, most = (end >> shift for end in operation.reach(step.source))
    if least < operation.low:
        x = x.apply("smax", operation.low)
    if most > operation.high:
        x = x.apply("smin", operation.high)
    return x.to(number_type(step.result))


def _high_words(operation: ops.Rescale, x: Value, word: Word) -> Value:
    """Of `x * factor + bias`. x86 multiplies a vector's even lanes into 64 bits as they lie."""
    lanes, totals = x.type.lanes, []
    factors, biases = word.integers(operation.factors, I32), word.integers(operation.biases, I64)
    for odd in (0, 1):
        a, b = ((y.as_lanes(I64) << 32 * (1 - odd)).signed_shift(32) for y in (x, factors))
        totals.append((a * b + biases.shuffle(range(odd, lanes, 2))).as_lanes(I32))
    picks = (lane + (lanes if lane % 2 else 1) for lane in range(lanes))
    return totals[0].shuffle(picks, totals[1])


_ON_INTEGERS: dict[type[ops.Operation], Callable[[Any, Step], Value]] = {
    ops.Add: _add,
    ops.AsFloat: lambda _, step: as_floats(step.operands[0], step.source),
    ops.Quantize: _quantize,
    ops.Rescale: _rescale,
    ops.Threshold: _threshold,
    ops.Truncate: _truncate,
}


def _at_least(x: Value, limit: Operand) -> Value:
    """NaN stays NaN, here and in `_at_most`."""
    return x.code.value(limit, x.type).maximum(x)


def _at_most(x: Value, limit: Operand) -> Value:
    return x.code.value(limit, x.type).minimum(x)


def _clip(x: Value, low: float, high: float) -> Value:
    return _at_most(_at_least(x, low), high)


def exp(x: Value) -> Value:
    """Results too small for a normal float32 are 0."""
    half_power, rest = _split(_clip(x, _UNDERFLOWS, _OVERFLOWS))
    return rest.multiply_add(2.0, 2.0) * half_power


def _wide_exp(x: Value) -> Value:
    """Of float64, to 1e-12, for a result that is then rounded to float32."""
    if x.type.bits == F32.bits:
        return exp(x)
    x = _clip(x, -_WIDE_LIMIT, _WIDE_LIMIT)
    rounded = x * (1 / math.log(2)) + _WIDE_ROUNDER
    r = x - (rounded - _WIDE_ROUNDER) * math.log(2)
    series = _polynomial(r, [1 / math.factorial(term) for term in range(11)])
    return series * ((rounded.as_lanes(I64) + 1023) << 52).view(x.type)


def _wide_log(x: Value) -> Value:
    """The logarithm of float32, in the widest float. In float64 it is right to 1e-12."""
    element, wide = x.code.widest_float, x.to(x.code.widest_float)
    words, places = integer(element.bits), np.finfo(element.dtype).nmant
    bits = wide.as_lanes(words)
    if element == F32:
        lifted = (x * 2.0**_LIFT).as_lanes(I32) - (_LIFT << places)
        bits = (x < _SMALLEST_NORMAL).choose(lifted, bits)
    sqrt_half = int(np.array(math.sqrt(0.5), element.dtype).view(words.dtype))
    exponent = (bits - sqrt_half).signed_shift(places)
    near_one = (bits - (exponent << places)).view(wide.type)
    result = _log1p(near_one - 1.0) + exponent.to(I32).to(element) * math.log(2)
    result = (x < math.inf).choose(result, wide)
    return (x >= 0.0).choose(x.differs(0.0).choose(result, -math.inf), math.nan)


def _tanh(x: Value) -> Value:
    """From `exp(2x) - 1`, formed so that nothing cancels near 0."""
    half_power, rest = _split(_clip(x + x, -_SATURATES, _SATURATES))
    power = half_power + half_power
    grown = power.multiply_add(rest, power - 1.0)
    return grown / (grown + 2.0)


def _softplus(x: Value) -> Value:
    return _at_least(x, 0.0) + _log1p(exp(-abs(x)))


def _erf(x: Value) -> Value:
    x = _clip(x, -_ERF_FIT_END, _ERF_FIT_END)
    return _tanh(x * _polynomial(x * x, _ERF_FIT))


def _sine(x: Value, shift: float = 0.0) -> Value:
    """Of `x` plus `shift` turns. Whole turns are dropped exactly, however large `x` is."""
    turns = _fraction(reduce(operator.add, map(_fraction, _in_turns(x))) + shift)
    size = abs(turns)
    angle = size.minimum(0.5 - size).apply("copysign", turns) * math.tau
    series = [(-1) ** term / math.factorial(2 * term + 1) for term in range(_TERMS)]
    return (angle * _polynomial(angle * angle, series)).to(F32)


def _in_turns(x: Value) -> list[Value]:
    """Terms that add up to `x / (2 pi)`: its exact products with pieces of that factor's bits."""

    def pieces(bits: int, count: int) -> list[float]:
        ends = range(bits, bits * count + 1, bits)
        return [(_TURN_BITS >> 196 - end & 2**bits - 1) / 2**end for end in ends]

    if x.code.widest_float == F64:
        wide = x.to(F64)
        return [wide * piece for piece in pieces(28, 7)]
    products = {piece: x * piece for piece in pieces(24, 6)}
    return [*products.values(), *(x.apply("fma", piece, -y) for piece, y in products.items())]


def _fraction(x: Value) -> Value:
    """A float less its nearest integer."""
    all_whole = 2.0 ** np.finfo(x.type.dtype).nmant
    rounder = x.code.value(all_whole, x.type).apply("copysign", x)
    return x - (abs(x) < all_whole).choose(x + rounder - rounder, x)


def _log1p(x: Value) -> Value:
    """From -0.3 to 1, by the series of `2 atanh(x / (x + 2))`."""
    ratio = x / (x + 2.0)
    return ratio * _polynomial(ratio * ratio, [2 / odd for odd in range(1, 16, 2)])


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant comes first."""
    *lower, total = (x.code.value(number, x.type) for number in coefficients)
    for coefficient in reversed(lower):
        total = total.multiply_add(x, coefficient)
    return total


def _split(x: Value) -> tuple[Value, Value]:
    """`2**(n - 1)` and `exp(r) - 1`, where `x = n ln(2) + r`. Halved, 2**128 fits a float."""
    rounded = x.multiply_add(1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = n.multiply_add(-_LN2_LOW, n.multiply_add(-_LN2_HIGH, x))
    series = _polynomial(r, [1 / math.factorial(term + 1) for term in range(_TERMS)])
    return ((rounded.as_lanes(I32) + 126) << 23).view(x.type), series * r


def _round(x: Value) -> Value:
    """Ties go to even. LLVM's own rounding would call the C library on the oldest CPUs."""
    size = abs(x)
    return (size < _ALL_WHOLE).choose(size + _ALL_WHOLE - _ALL_WHOLE, size).apply("copysign", x)


def _floor(x: Value) -> Value:
    nearest = _round(x)
    return (nearest > x).choose(nearest - 1.0, nearest)


def _sign(x: Value) -> Value:
    one = x.code.value(1.0, x.type)
    return x.equals(x).choose((x > 0.0).choose(one, 0.0) - (x < 0.0).choose(one, 0.0), x)


def _power(x: Value, y: Value) -> Value:
    """As C's `pow`. In the widest float, since the exponential magnifies the logarithm's error."""
    size, half = abs(x), y * 0.5
    result = _wide_exp(_wide_log(size) * y.to(x.code.widest_float)).to(F32)
    result = (size.equals(1.0) & y.equals(y)).choose(size, result)
    is_whole = _round(y).equals(y)
    result = (is_whole & _round(half).differs(half)).choose(result.apply("copysign", x), result)
    result = (is_whole | (x >= 0.0) | x.equals(-math.inf)).choose(result, math.nan)
    return (y.differs(0.0) & x.differs(1.0)).choose(result, 1.0)


PRIMITIVES: dict[str, Callable[..., Value]] = {
    "negate": operator.neg,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "minimum": lambda x, y: ((x < y) | x.differs(x)).choose(x, y),
    "maximum": lambda x, y: ((x > y) | x.differs(x)).choose(x, y),
    "at_most": _at_most,
    "at_least": _at_least,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.equals,
    "where": Value.choose,
    "abs": abs,
    "sign": _sign,
    "floor": _floor,
    "round": _round,
    "sqrt": lambda x: x.apply("sqrt"),
    "exp": exp,
    "fast_exp": exp,
    "fast_divide": operator.truediv,
    "log": lambda x: _wide_log(x).to(F32),
    "softplus": _softplus,
    "tanh": _tanh,
    "erf": _erf,
    "power": _power,
    "sin": _sine,
    "cos": lambda x: _sine(x, 0.25),
}
