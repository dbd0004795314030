"""The arithmetic of `graph.operations.arithmetic`, and the curves that are exact, in registers."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from popcnn.backends.cpu import curves
from popcnn.backends.cpu.ir import F32, F64, Value

_ALL_WHOLE = 2.0**23  # from here on, a float32 has no fraction


def _truth(test: Value) -> Value:
    return test.choose(test.code.value(1.0, F32 * test.type.lanes), 0.0)


def _round(x: Value) -> Value:
    """Ties go to even. LLVM's own rounding would call the C library on the oldest CPUs."""
    size = abs(x)
    return (size < _ALL_WHOLE).choose(size + _ALL_WHOLE - _ALL_WHOLE, size).with_sign_of(x)


def _floor(x: Value) -> Value:
    nearest = _round(x)
    return (nearest > x).choose(nearest - 1.0, nearest)


def _power(x: Value, y: Value) -> Value:
    """As C's `pow`. In float64, since the exponential magnifies the logarithm's error."""
    size, half = abs(x), y * 0.5
    result = curves.wide_exp(curves.wide_log(size) * y.to(F64)).to(F32)
    result = (size.equals(1.0) & y.equals(y)).choose(size, result)
    is_whole = _round(y).equals(y)
    result = (is_whole & _round(half).differs(half)).choose(result.with_sign_of(x), result)
    result = (is_whole | (x >= 0.0) | x.equals(-np.inf)).choose(result, np.nan)
    return (y.differs(0.0) & x.differs(1.0)).choose(result, 1.0)


ARITHMETIC: dict[str, Callable[[Value, Value], Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": _power,
    "minimum": lambda x, y: ((x < y) | x.differs(x)).choose(x, y),
    "maximum": lambda x, y: ((x > y) | x.differs(x)).choose(x, y),
    "less": lambda x, y: _truth(x < y),
    "less_equal": lambda x, y: _truth(x <= y),
    "equal": lambda x, y: _truth(x.equals(y)),
    "second": lambda x, y: y,
}

EXACT_CURVES: dict[str, Callable[[Value], Value]] = {
    "sqrt": lambda x: x.code.intrinsic(f"llvm.sqrt.{x.type.suffix}", x.type, x),
    "abs": abs,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "round": _round,
    "sign": lambda x: x.equals(x).choose(_truth(x > 0.0) - _truth(x < 0.0), x),
}
