"""Element-wise operations that give floats. Each is one expression, for every back end."""

from __future__ import annotations

import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from numpy.typing import ArrayLike

from popcnn.errors import ModelError
from popcnn.graph import expressions
from popcnn.graph.expressions import Expression, as_expression, call
from popcnn.graph.operations.base import (
    Operation,
    require_finite,
    require_format,
    require_numbers,
    require_per_channel,
)
from popcnn.graph.tensor import FLOAT32, Array, TensorType

MAX_THRESHOLDS = 15


def _mish(x: Expression) -> Expression:
    """`tanh(log(1 + e))` is `n / (n + 2)`, with `n = e (e + 2)`. From 20 on, that rounds to 1."""
    e = call("fast_exp", call("at_most", x, 20))
    n = e * (e + 2)
    return x * call("fast_divide", n, n + 2)


ACTIVATIONS: dict[str, Callable[[Expression], Expression]] = {
    "sigmoid": lambda x: call("fast_divide", 1, call("fast_exp", -x) + 1),
    "swish": lambda x: call("fast_divide", x, call("fast_exp", -x) + 1),
    "mish": _mish,
    "ceil": lambda x: -call("floor", -x),
    **{
        name: partial(call, name)
        for name in ("tanh", "softplus", "exp", "log", "erf", "sin", "cos")
    },
    **{name: partial(call, name) for name in ("sqrt", "abs", "floor", "round", "sign")},
}

# A comparison gives 1 or 0.
ARITHMETIC: dict[str, Callable[[Expression, Expression], Expression]] = {
    **{name: partial(call, name) for name in ("add", "subtract", "multiply", "divide")},
    **{name: partial(call, name) for name in ("power", "minimum", "maximum")},
    "less": lambda x, y: call("where", call("less", x, y), 1, 0),
    "less_equal": lambda x, y: call("where", call("less_equal", x, y), 1, 0),
    "equal": lambda x, y: call("where", call("equal", x, y), 1, 0),
    "second": lambda x, y: y,
}


class Elementwise(Operation):
    @abstractmethod
    def formula(self, *operands: Expression) -> Expression:
        """The result in terms of the operands, which are float32."""

    @property
    def expression(self) -> Expression:
        return self.formula(*(Expression("operand", value=i) for i in range(self.arity or 0)))

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        x, *others = operands
        gate = (*x.shape[:2], *[1] * (x.ndim - 2))
        others = [y if y.shape == x.shape else y.reshape(gate) for y in others]
        return expressions.evaluate(self.expression, [x, *others])


@dataclass(frozen=True, eq=False)
class Activation(Elementwise):
    """One of `ACTIVATIONS`."""

    function: str

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        require_format(operands[0], FLOAT32)
        _require_known(self.function, ACTIVATIONS)
        return operands[0]

    def formula(self, *operands: Expression) -> Expression:
        return ACTIVATIONS[self.function](*operands)


@dataclass(frozen=True, eq=False)
class Clip(Elementwise):
    """ReLU is `Clip(0.0, None)`. NaN stays NaN."""

    low: float | None
    high: float | None

    @classmethod
    def between(cls, low: float, high: float) -> Clip:
        return cls(None if low == -math.inf else low, None if high == math.inf else high)

    @property
    def limits(self) -> tuple[float, float]:
        """The arguments of `between`: an absent limit is infinite."""
        low = -math.inf if self.low is None else self.low
        return low, math.inf if self.high is None else self.high

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        require_format(operands[0], FLOAT32)
        limits = [limit for limit in (self.low, self.high) if limit is not None]
        for limit in limits:
            require_finite("limit", limit)
        if not limits or limits != sorted(limits):
            raise ModelError(f"it needs a low limit, a high one, or both in order, not {limits}")
        return operands[0]

    def formula(self, *operands: Expression) -> Expression:
        (x,) = operands
        x = x if self.low is None else call("at_least", x, self.low)
        return x if self.high is None else call("at_most", x, self.high)


@dataclass(frozen=True, eq=False)
class Leaky(Elementwise):
    """`x` where it is positive, else `x * slope`, with a slope for each channel."""

    slopes: Array

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        require_format(operands[0], FLOAT32)
        require_per_channel("slopes", self.slopes, operands[0])
        return operands[0]

    def formula(self, *operands: Expression) -> Expression:
        (x,), least, most = operands, float(self.slopes.min()), float(self.slopes.max())
        scaled = x * (least if least == most else self.slopes)
        if 0 < least <= most <= 1:  # a maximum then gives the same, in one instruction
            return call("at_least", scaled, x)
        return call("where", call("less", 0, x), x, scaled)


@dataclass(frozen=True, eq=False)
class Affine(Elementwise):
    """`x * scale + bias`, rounded after each step: never a fused multiply-add."""

    scale: Array
    bias: Array

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        require_numbers(x)
        require_per_channel("scales", self.scale, x)
        require_per_channel("biases", self.bias, x)
        return TensorType(FLOAT32, x.shape)

    def formula(self, *operands: Expression) -> Expression:
        return operands[0] * self.scale + self.bias


@dataclass(frozen=True, eq=False)
class Normalize(Elementwise):
    """`(x - mean) * scale`: from pixels to the network's input, or from uint8 back to floats."""

    mean: Array
    scale: Array

    @classmethod
    def of(cls, mean: ArrayLike, scale: ArrayLike, channels: int) -> Normalize:
        """From one value of each, or one a channel."""
        return cls(np.full(channels, mean, np.float32), np.full(channels, scale, np.float32))

    @property
    def pixel_magnitude(self) -> float:
        """No result for a pixel is larger in magnitude."""
        return float(np.abs((np.array([[0.0], [255.0]]) - self.mean) * self.scale).max())

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        require_numbers(x)
        require_per_channel("means", self.mean, x)
        require_per_channel("scales", self.scale, x)
        return TensorType(FLOAT32, x.shape)

    def formula(self, *operands: Expression) -> Expression:
        return (operands[0] - self.mean) * self.scale


@dataclass(frozen=True, eq=False)
class Combine(Elementwise):
    """`function(x, y)`. `y` has the shape of `x`, or one value a channel of each image."""

    arity = 2
    function: str

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        _require_known(self.function, ARITHMETIC)
        return _require_alike(operands, allow_gates=True)

    def formula(self, *operands: Expression) -> Expression:
        return ARITHMETIC[self.function](*operands)


@dataclass(frozen=True, eq=False)
class WithConstant(Elementwise):
    """`function(x, value)`, or `function(value, x)`, with a value for each channel."""

    function: str
    values: Array
    value_first: bool = False

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        _require_known(self.function, ARITHMETIC)
        require_format(x, FLOAT32)
        if self.values.dtype != np.float32 or self.values.shape != (x.channels,):
            raise ModelError(
                f"it needs {x.channels} float32 values, one a channel, "
                f"not {self.values.dtype} of shape {self.values.shape}"
            )
        return x

    def formula(self, *operands: Expression) -> Expression:
        (x,), function, values = operands, ARITHMETIC[self.function], as_expression(self.values)
        if self.value_first:
            return function(values, x)
        is_square = self.function == "power" and (self.values == 2).all()
        return x * x if is_square else function(x, values)


@dataclass(frozen=True, eq=False)
class MultiThreshold(Elementwise):
    """How many of its channel's levels `x` reaches. NaN reaches none."""

    levels: Array  # (levels, channels)

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        require_numbers(x)
        if self.levels.ndim != 2 or not 1 <= len(self.levels) <= MAX_THRESHOLDS:
            raise ModelError(
                f"it needs 1 to {MAX_THRESHOLDS} rows of thresholds, not {self.levels.shape}"
            )
        for row in self.levels:
            require_per_channel("thresholds", row, x, allow_infinite=True)
        return TensorType(FLOAT32, x.shape)

    def formula(self, *operands: Expression) -> Expression:
        reached = (ARITHMETIC["less_equal"](as_expression(row), *operands) for row in self.levels)
        return reduce(operator.add, reached)


@dataclass(frozen=True, eq=False)
class Select(Elementwise):
    """The second operand where the first is not 0, else the third."""

    arity = 3

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        return _require_alike(operands, allow_gates=False)

    def formula(self, *operands: Expression) -> Expression:
        test, chosen, otherwise = operands
        return call("where", call("equal", test, 0), otherwise, chosen)


def _require_alike(operands: Sequence[TensorType], allow_gates: bool) -> TensorType:
    x = operands[0]
    for other in operands:
        require_format(other, FLOAT32)
        is_gate = allow_gates and other.size == other.channels == x.channels
        if other.shape != x.shape and not is_gate:
            gate = ", or one value a channel" if allow_gates else ""
            raise ModelError(
                f"it combines a tensor of shape {x.shape} with one of shape {other.shape}. "
                f"The second must have the same shape{gate}"
            )
    return x


def _require_known(function: str, known: Container[str]) -> None:
    if function not in known:
        raise ModelError(f"it has the unknown function {function!r}. Upgrade popcnn")
