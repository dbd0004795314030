"""Element-wise functions from floats to floats."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from popcnn.errors import ModelError
from popcnn.graph.operations.base import (
    Operation,
    along_channels,
    require_finite,
    require_kind,
    require_per_channel,
)
from popcnn.graph.tensor import Array, Kind, TensorType

CURVES: dict[str, Callable[[Array], Array]] = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "swish": lambda x: x / (1 + np.exp(-x)),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "exp": np.exp,
    "log": np.log,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "sqrt": np.sqrt,
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "sign": np.sign,
}
EXACT_CURVES = ("sqrt", "abs", "floor", "ceil", "round", "sign")


@dataclass(frozen=True, eq=False)
class Clip(Operation):
    """ReLU is `Clip(0.0, None)`. NaN stays NaN."""

    low: float | None
    high: float | None

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        require_kind(operands[0], Kind.FLOAT)
        limits = [limit for limit in (self.low, self.high) if limit is not None]
        for limit in limits:
            require_finite("limit", limit)
        if not limits or limits != sorted(limits):
            raise ModelError(f"it needs a low limit, a high one, or both in order, not {limits}")
        return operands[0]

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        return np.asarray(np.clip(operands[0], self.low, self.high))


@dataclass(frozen=True, eq=False)
class Leaky(Operation):
    """`x` where it is positive, else `x * slope`, with a slope for each channel."""

    slopes: Array

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        require_kind(operands[0], Kind.FLOAT)
        require_per_channel("slopes", self.slopes, operands[0])
        return operands[0]

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        (x,) = operands
        return np.where(x > 0, x, x * along_channels(self.slopes, x))


@dataclass(frozen=True, eq=False)
class Curve(Operation):
    """One of `CURVES`. Back ends agree to the bit on `EXACT_CURVES`, and closely on the rest."""

    function: str

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        require_kind(operands[0], Kind.FLOAT)
        if self.function not in CURVES:
            raise ModelError(f"it has the unknown function {self.function!r}. Upgrade popcnn")
        return operands[0]

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        return CURVES[self.function](operands[0].astype(np.float64))
