"""Signs, quantisers, activations and arithmetic."""

from __future__ import annotations

import numpy as np

from popcnn.formats.onnx.export.writer import EXACT_IN_FLOAT32, Value, Writer
from popcnn.graph import operations as ops

_ACTIVATIONS = {
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "softplus": "Softplus",
    "exp": "Exp",
    "log": "Log",
    "erf": "Erf",
    "sqrt": "Sqrt",
    "abs": "Abs",
    "floor": "Floor",
    "ceil": "Ceil",
    "round": "Round",
    "sign": "Sign",
}
# Each is x times these functions of x, applied in turn.
_SELF_GATED = {"swish": ("Sigmoid",), "mish": ("Softplus", "Tanh")}
_ARITHMETIC = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "minimum": "Min",
    "maximum": "Max",
}
_COMPARISONS = {"less": "Less", "less_equal": "LessOrEqual", "equal": "Equal"}


def threshold(w: Writer, op: ops.Threshold, x: Value) -> Value:
    """Not ONNX's Sign, which gives 0 for 0."""
    levels, bound = op.levels, w.operands[0].bound
    if w.operands[0].format.is_int32:
        least = np.ceil(levels.astype(np.float64)).clip(-bound, bound + 1)
        # Halfway between two sums, the last bits of a runtime's convolution cannot matter.
        has_halves = 2 * bound < EXACT_IN_FLOAT32
        levels = (least - 0.5).astype(np.float32) if has_halves else least.astype(np.int32)
    x = w.cast(x, levels.dtype.type)
    reached = w.compare("GreaterOrEqual", x, w.along_axis(levels, role="levels"))
    return w.node("Where", reached, w.constant(1), w.constant(-1))


def affine(w: Writer, op: ops.Affine, x: Value) -> Value:
    # With the scale second, ONNX Runtime folds it into a Conv's filters, which rounds differently.
    scaled = w.node("Mul", w.along_axis(op.scale, role="scale"), w.cast(x))
    return w.node("Add", scaled, w.along_axis(op.bias, role="bias"))


def normalize(w: Writer, op: ops.Normalize, x: Value) -> Value:
    centred = w.node("Sub", w.cast(x), w.along_axis(op.mean, role="mean"))
    return w.node("Mul", centred, w.along_axis(op.scale, role="scale"))


def add(w: Writer, op: ops.Add, x: Value, shortcut: Value) -> Value:
    dtype = np.int32 if w.result.bound > EXACT_IN_FLOAT32 else np.float32
    x, shortcut = w.cast(x, dtype), w.cast(shortcut, dtype)
    if w.operands[1].channels > op.channels:
        shortcut = w.channels(shortcut, 0, op.channels)
    if w.result.channels == op.channels:
        return w.node("Add", x, shortcut)
    total = w.node("Add", w.channels(x, 0, op.channels), shortcut)
    return w.node("Concat", total, w.channels(x, op.channels, w.result.channels), axis=1)


def truncate(w: Writer, op: ops.Truncate, x: Value) -> Value:
    number = w.node("Where", w.compare("Equal", x, x), x, w.constant(0))
    return w.cast(w.node("Clip", number, w.constant(-op.bound), w.constant(op.bound)), np.int32)


def quantize(w: Writer, op: ops.Quantize, x: Value) -> Value:
    # QuantizeLinear divides by its scale, which rounds differently from this product.
    steps = w.node("Mul", x, w.constant(op.factor, role="factor"))
    return w.node("QuantizeLinear", steps, w.constant(1), w.constant(op.zero, np.uint8, "zero"))


def as_float(w: Writer, op: ops.AsFloat, x: Value) -> Value:
    return w.cast(x)


def clip(w: Writer, op: ops.Clip, x: Value) -> Value:
    if op.low is not None and op.high is not None:
        return w.node("Clip", x, w.constant(op.low), w.constant(op.high))
    if op.low == 0:
        return w.node("Relu", x)
    # A Clip's missing limit is the largest float, which would make infinity finite.
    operator, limit = ("Min", op.high) if op.low is None else ("Max", op.low)
    return w.node(operator, x, w.constant(np.array(limit)))


def leaky(w: Writer, op: ops.Leaky, x: Value) -> Value:
    if (op.slopes == op.slopes[0]).all():
        return w.node("LeakyRelu", x, alpha=float(op.slopes[0]))
    return w.node("PRelu", x, w.along_axis(op.slopes, role="slopes"))


def activation(w: Writer, op: ops.Activation, x: Value) -> Value:
    if op.function in _ACTIVATIONS:
        return w.node(_ACTIVATIONS[op.function], x)
    gate = x
    for operator in _SELF_GATED[op.function]:
        gate = w.node(operator, gate)
    return w.node("Mul", x, gate)


def combine(w: Writer, op: ops.Combine, x: Value, y: Value) -> Value:
    shape, gate = (operand.shape for operand in w.operands)
    if len(gate) != len(shape):
        y = w.reshape(y, [shape[0], *[1] * (len(shape) - 1)])
    return _arithmetic(w, op.function, x, y)


def with_constant(w: Writer, op: ops.WithConstant, x: Value) -> Value:
    values = w.along_axis(op.values)
    return _arithmetic(w, op.function, *((values, x) if op.value_first else (x, values)))


def select(w: Writer, op: ops.Select, condition: Value, chosen: Value, otherwise: Value) -> Value:
    return w.node("Where", w.compare("Equal", condition, w.constant(0)), otherwise, chosen)


def _arithmetic(w: Writer, function: str, x: Value, y: Value) -> Value:
    if function == "second":
        return w.node("Expand", y, w.node("Shape", x, dtype=np.int64), dtype=y.dtype)
    if function in _COMPARISONS:
        return w.cast(w.compare(_COMPARISONS[function], x, y))
    return w.node(_ARITHMETIC[function], x, y)
