"""Element-wise arithmetic on floats, as expressions over a few primitives.

An operation gives its expression once. Its meaning in NumPy, its range and its slope follow here,
and each back end generates its code from a table with a row for each primitive.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from popcnn.graph.tensor import Array

T = TypeVar("T")
Interval = tuple[Array, Array]

# Every back end gives the same bits for these.
_EXACT: dict[str, Callable[..., Array]] = {
    "negate": np.negative,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "minimum": np.minimum,
    "maximum": np.maximum,
    # These two are cheaper, for a second operand that is NaN only where the first is.
    "at_most": np.minimum,
    "at_least": np.maximum,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "where": np.where,  # the only reader of a comparison
    "abs": np.abs,
    "sign": np.sign,
    "floor": np.floor,
    "round": np.rint,
    "sqrt": np.sqrt,
}
# Back ends agree on these to float32 accuracy. A GPU's fast forms are a few units less exact.
_APPROXIMATE: dict[str, Callable[..., Array]] = {
    "exp": np.exp,
    "fast_exp": np.exp,
    "fast_divide": np.divide,
    "log": np.log,
    "softplus": lambda x: np.logaddexp(0, x),
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "power": np.power,
    "sin": np.sin,
    "cos": np.cos,
}
PRIMITIVES = _EXACT | _APPROXIMATE
# They never fall as any operand rises, and are defined everywhere.
_RISING = {"add", "minimum", "maximum", "at_most", "at_least", "sign", "floor", "round"}
_RISING |= {"exp", "fast_exp", "softplus", "tanh", "erf"}


@dataclass(frozen=True, eq=False)
class Expression:
    primitive: str  # or a leaf: "operand" or "constant"
    operands: tuple[Expression, ...] = ()
    value: Any = None  # an operand's number; a constant's float, or its float32 for each channel

    def __neg__(self) -> Expression:
        return call("negate", self)

    def __add__(self, other: Term) -> Expression:
        return call("add", self, other)

    def __sub__(self, other: Term) -> Expression:
        return call("subtract", self, other)

    def __mul__(self, other: Term) -> Expression:
        return call("multiply", self, other)

    def __truediv__(self, other: Term) -> Expression:
        return call("divide", self, other)


Term = Expression | Array | float


def as_expression(term: Term) -> Expression:
    if isinstance(term, Expression):
        return term
    return Expression("constant", value=term if isinstance(term, np.ndarray) else float(term))


def call(primitive: str, *operands: Term) -> Expression:
    return Expression(primitive, tuple(map(as_expression, operands)))


def fold(
    root: Expression,
    visit: Callable[[Expression, list[T]], T],
    known: dict[Expression, T] | None = None,
) -> T:
    """Calls `visit(part, its operands' results)` once for each part, operands first."""
    known = {} if known is None else known
    if root not in known:
        known[root] = visit(root, [fold(operand, visit, known) for operand in root.operands])
    return known[root]


def interpret(
    root: Expression,
    operands: Sequence[T],
    constant: Callable[[Any], T],
    primitives: Mapping[str, Callable[..., T]],
) -> T:
    def visit(part: Expression, arguments: list[T]) -> T:
        if part.primitive == "operand":
            return operands[int(part.value)]
        if part.primitive == "constant":
            return constant(part.value)
        return primitives[part.primitive](*arguments)

    return fold(root, visit)


def is_exact(root: Expression) -> bool:
    return fold(root, lambda part, exact: all(exact) and part.primitive not in _APPROXIMATE)


def evaluate(root: Expression, operands: Sequence[Array]) -> Array:
    """Axis 1 is the channels. Exact steps each round to float32; the rest is done in float64."""
    dtype, rank = _dtype(root), operands[0].ndim

    def constant(value: Array | float) -> Array:
        return np.asarray(value, dtype).reshape(-1, *[1] * (rank - 2))

    arrays = [x.astype(dtype, copy=False) for x in operands]
    result = interpret(root, arrays, constant, PRIMITIVES)
    shape = np.broadcast_shapes(result.shape, arrays[0].shape)
    return result if result.shape == shape else np.broadcast_to(result, shape)


def value_range(root: Expression, operands: Sequence[Interval]) -> Interval:
    """Bounds on the results, by interval arithmetic. They are NaN if a result may be."""
    dtype = _dtype(root)
    rules = {name: functools.partial(_range_of, name) for name in PRIMITIVES}
    arrays = [(np.asarray(low, dtype), np.asarray(high, dtype)) for low, high in operands]
    with np.errstate(all="ignore"):
        return interpret(root, arrays, lambda value: (np.asarray(value, dtype),) * 2, rules)


def slopes(root: Expression) -> Array:
    """For each channel, or for all: +1 if it never falls, -1 if it never rises, 0 if it is flat.

    NaN if none of these can be shown. The expression has one operand.
    """
    with np.errstate(all="ignore"):
        return np.atleast_1d(fold(root, _slope_of))


def _dtype(root: Expression) -> type[np.floating]:
    return np.float32 if is_exact(root) else np.float64


def _range_of(primitive: str, *operands: Interval) -> Interval:
    """Most are monotone on each side of 0, so their extremes lie at the ends or there."""
    if primitive == "where":
        results = [*operands[1], *operands[2]]
    elif primitive in ("sin", "cos"):
        results = [end * 0 + side for end in operands[0] for side in (-1, 1)]  # NaN at infinity
    elif primitive == "power":
        results = [np.asarray(np.nan)]
    else:
        points = [(low, high, np.clip(0, low, high)) for low, high in operands]
        results = [PRIMITIVES[primitive](*corner) for corner in itertools.product(*points)]
    return functools.reduce(np.minimum, results), functools.reduce(np.maximum, results)


def _slope_of(part: Expression, slopes: list[Array]) -> Array:
    match part.primitive, part.operands:
        case "operand" | "constant", _:
            return np.asarray(float(part.primitive == "operand"))
        case primitive, _ if primitive in _RISING:
            return functools.reduce(_common_slope, slopes)
        case "negate", _:
            return -slopes[0]
        case "subtract", _:
            return _common_slope(slopes[0], -slopes[1])
        case "multiply", (_, Expression("constant", _, c)) | (Expression("constant", _, c), _):
            return np.asarray(sum(slopes) * np.sign(c))
        case "divide" | "fast_divide", (_, Expression("constant", _, c)):
            return np.asarray(slopes[0] * np.where(c == 0, np.nan, np.sign(c)))
        case "divide" | "fast_divide", (Expression("constant", _, c), divisor):
            least, _ = value_range(divisor, [(np.asarray(-np.inf), np.asarray(np.inf))])
            return np.where(least > 0, -slopes[1] * np.sign(c), np.nan)
        case "where", (Expression("less", (Expression("constant", _, c), x)), above, below):
            if x.primitive == "operand":  # two pieces, which must meet
                edge = [np.reshape(c, (1, -1))]
                meet = evaluate(above, edge)[0] == evaluate(below, edge)[0]
                return np.where(meet, _common_slope(slopes[1], slopes[2]), np.nan)
    return np.asarray(np.nan)


def _common_slope(first: Array, second: Array) -> Array:
    return np.where(first * second < 0, np.nan, np.sign(first + second))
