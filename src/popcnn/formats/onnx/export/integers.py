"""Fixed-point arithmetic, in int64."""

from __future__ import annotations

import numpy as np

from popcnn.formats.onnx.export.writer import Value, Writer
from popcnn.graph import operations as ops


def rescale(w: Writer, op: ops.Rescale, x: Value) -> Value:
    x, (least, most) = w.cast(x, np.int64), op.reach(w.operands[0])
    if (op.factors != 1).any():
        x = w.node("Mul", x, w.along_axis(op.factors.astype(np.int64), role="factors"))
    if op.biases.any():
        x = w.node("Add", x, w.along_axis(op.biases, role="biases"))
    x = _floor_divide(w, x, 1 << op.shift)
    if least >> op.shift < op.low:
        x = _saturate(w, x, "Less", op.low)
    if most >> op.shift > op.high:
        x = _saturate(w, x, "Greater", op.high)
    return w.cast(x, w.result.format.dtype.type)


def integer_mean(w: Writer, op: ops.IntegerMean, x: Value) -> Value:
    x, window = w.cast(x, np.int64), op.window
    for axis in (0, 1):
        starts = np.arange(w.result.extent[axis]) * window.stride[axis]
        taps = w.moved("Gather", x, starts[:, None] + np.arange(window.size[axis]), axis=axis + 2)
        x = w.moved("ReduceSum", taps, [axis + 3], keepdims=0)
    x = w.node("Add", x, w.constant(window.taps // 2, np.int64))
    return w.cast(_floor_divide(w, x, window.taps), w.result.format.dtype.type)


def _floor_divide(w: Writer, x: Value, divisor: int) -> Value:
    """Div goes toward zero, but Mod has the sign of the divisor."""
    if divisor == 1:
        return x
    by = w.constant(divisor, np.int64, "divisor")
    return w.node("Div", w.node("Sub", x, w.node("Mod", x, by)), by)


def _saturate(w: Writer, x: Value, past: str, limit: int) -> Value:
    value = w.constant(limit, np.int64, "limit")
    return w.node("Where", w.compare(past, x, value), value, x)
