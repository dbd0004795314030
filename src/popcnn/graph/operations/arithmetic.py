"""Element-wise arithmetic and comparisons on floats. Truth is 1, and falsehood 0."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from popcnn.errors import ModelError
from popcnn.graph.operations.base import Operation, along_channels, require_kind
from popcnn.graph.tensor import Array, Kind, TensorType

# Each is rounded once, so all but `power` agree to the bit on every back end.
ARITHMETIC: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "power": lambda x, y: np.power(x, y, dtype=np.float64),
    "minimum": np.minimum,
    "maximum": np.maximum,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "second": lambda x, y: np.broadcast_arrays(x, y)[1],
}


@dataclass(frozen=True, eq=False)
class Combine(Operation):
    """`function(x, y)`, where `y` has the shape of `x`, or one value a channel of each image."""

    arity = 2
    function: str

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        _require_function(self.function)
        return require_alike(operands, allow_gates=True)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        x, y = operands
        return ARITHMETIC[self.function](x, spread_gate(y, x))


@dataclass(frozen=True, eq=False)
class WithConstant(Operation):
    """`function(x, value)`, or `function(value, x)`, with a value for each channel."""

    function: str
    values: Array
    value_first: bool = False

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        _require_function(self.function)
        require_kind(x, Kind.FLOAT)
        if self.values.dtype != np.float32 or self.values.shape != (x.channels,):
            raise ModelError(
                f"it needs {x.channels} float32 values, one a channel, "
                f"not {self.values.dtype} of shape {self.values.shape}"
            )
        return x

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        pair = (operands[0], along_channels(self.values, operands[0]))
        return ARITHMETIC[self.function](*(pair[::-1] if self.value_first else pair))


@dataclass(frozen=True, eq=False)
class Select(Operation):
    """The second operand where the first is not 0, else the third."""

    arity = 3

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        return require_alike(operands, allow_gates=False)

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        return np.where(operands[0] != 0, operands[1], operands[2])


def require_alike(operands: Sequence[TensorType], allow_gates: bool) -> TensorType:
    x = operands[0]
    for other in operands:
        require_kind(other, Kind.FLOAT)
        is_gate = allow_gates and other.size == other.channels == x.channels
        if other.shape != x.shape and not is_gate:
            gate = ", or one value a channel" if allow_gates else ""
            raise ModelError(
                f"it combines a tensor of shape {x.shape} with one of shape {other.shape}. "
                f"The second must have the same shape{gate}"
            )
    return x


def spread_gate(y: Array, x: Array) -> Array:
    return y if y.shape == x.shape else y.reshape(*x.shape[:2], *[1] * (x.ndim - 2))


def _require_function(function: str) -> None:
    if function not in ARITHMETIC:
        raise ModelError(f"it has the unknown function {function!r}. Upgrade popcnn")
