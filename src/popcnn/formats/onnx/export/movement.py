"""Operations that move, pick or blend values, as the plainest ONNX operators that do the same."""

from __future__ import annotations

import functools
import math

import numpy as np

from popcnn.formats.onnx.export.writer import Value, Writer
from popcnn.graph import operations as ops
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.tensor import Array

# A longer row is one reduction, which sums in the runtime's own order.
_MOST_SEPARATE_TAPS = 16
_BEFORE_THE_START = np.iinfo(np.int64).min  # as a Slice's end, where -1 would mean the last


def concatenate(w: Writer, op: ops.Concatenate, *parts: Value) -> Value:
    return w.node("Concat", *parts, axis=1)


def slice_channels(w: Writer, op: ops.Slice, x: Value) -> Value:
    return w.channels(x, op.start, op.stop)


def upsample(w: Writer, op: ops.Upsample, x: Value) -> Value:
    return w.node(
        "Resize",
        x,
        None,
        w.constant([1, 1, *op.factor], role="scales"),
        dtype=x.dtype,
        mode="nearest",
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )


def rearrange(w: Writer, op: ops.Rearrange, x: Value) -> Value:
    return _as_transpose(w, op, x) or _as_slice(w, op, x) or _as_gather(w, op, x)


def resample(w: Writer, op: ops.Resample, x: Value) -> Value:
    length, taps = w.operands[0].shape[op.axis], op.positions.shape[1]
    if op.weights is None and taps == 1 and (padded := _as_pad(w, op, x)):
        return padded
    if (op.positions == OUTSIDE).any():
        x = _pad(w, op, x, 0, 1, "constant")
    positions = np.where(op.positions == OUTSIDE, length, op.positions)
    if taps > _MOST_SEPARATE_TAPS:
        return _reduce_rows(w, op, w.moved("Gather", x, positions, axis=op.axis + 1))
    terms = [w.moved("Gather", x, column, axis=op.axis + 1) for column in positions.T]
    if op.weights is not None:
        terms = [
            w.node("Mul", term, w.along_axis(column, op.axis, "weights"))
            for term, column in zip(terms, op.weights.T, strict=True)
        ]
    return functools.reduce(
        functools.partial(w.node, "Max" if op.weights is None else "Add"), terms
    )


def _as_transpose(w: Writer, op: ops.Rearrange, x: Value) -> Value | None:
    source = w.operands[0].shape
    axes = [(stride, n) for stride, n in zip(op.strides, op.lengths, strict=True) if n > 1]
    in_memory = sorted(axes, reverse=True)
    view = tuple(n for _, n in in_memory)
    if math.prod(view) != math.prod(source) or any(
        stride != math.prod(view[axis + 1 :]) for axis, (stride, _) in enumerate(in_memory)
    ):
        return None
    if axes != in_memory:
        order = [0, *(1 + in_memory.index(axis) for axis in axes)]
        x = w.node("Transpose", x if view == source else w.reshape(x, view), perm=order)
        source = tuple(n for _, n in axes)
    return x if source == op.shape else w.reshape(x, op.shape)


def _as_slice(w: Writer, op: ops.Rearrange, x: Value) -> Value | None:
    source, sources = w.operands[0].shape, op.sources()
    if len(source) != len(op.shape):
        return None
    starts, lasts = (np.array(np.unravel_index(sources.flat[at], source)) for at in (0, -1))
    steps = (lasts - starts) // np.maximum(np.subtract(op.shape, 1), 1)
    steps[steps == 0] = 1
    ends = lasts + np.sign(steps)
    picked = np.ix_(*map(np.arange, starts, ends, steps))
    if not np.array_equal(np.ravel_multi_index(picked, source), sources):
        return None
    ends[ends < 0] = _BEFORE_THE_START
    return w.moved("Slice", x, starts, ends, 1 + np.arange(len(source)), steps)


def _as_gather(w: Writer, op: ops.Rearrange, x: Value) -> Value:
    sources = w.constant(op.sources(), np.int32, "sources")
    return w.node("Gather", w.node("Flatten", x, axis=1), sources, dtype=x.dtype, axis=1)


def _as_pad(w: Writer, op: ops.Resample, x: Value) -> Value | None:
    line, positions = np.arange(w.operands[0].shape[op.axis]), op.positions[:, 0]
    for before in map(int, np.flatnonzero(positions == 0)):
        after = len(positions) - len(line) - before
        if after < 0:
            break
        for mode, padded in _paddings(line, before, after).items():
            if np.array_equal(padded, positions):
                return _pad(w, op, x, before, after, mode)
    return None


def _paddings(line: Array, before: int, after: int) -> dict[str, Array]:
    paddings = {
        "constant": np.pad(line, (before, after), constant_values=OUTSIDE),
        "edge": np.pad(line, (before, after), "edge"),
    }
    if max(before, after) < len(line):  # runtimes reflect only once
        paddings["reflect"] = np.pad(line, (before, after), "reflect")
    return paddings


def _pad(w: Writer, op: ops.Resample, x: Value, before: int, after: int, mode: str) -> Value:
    pads = np.zeros((2, 1 + len(w.result.shape)), np.int64)
    pads[:, 1 + op.axis] = before, after
    fill = [w.constant(op.fill, role="fill")] if mode == "constant" else []
    return w.node("Pad", x, w.constant(pads.ravel(), np.int64), *fill, dtype=x.dtype, mode=mode)


def _reduce_rows(w: Writer, op: ops.Resample, rows: Value) -> Value:
    taps = [op.axis + 2]
    if op.weights is None:
        return w.node("ReduceMax", rows, axes=taps, keepdims=0)
    trailing = [1] * (len(w.result.shape) - 1 - op.axis)
    weights = w.constant(op.weights.reshape(*op.weights.shape, *trailing), role="weights")
    return w.moved("ReduceSum", w.node("Mul", rows, weights), taps, keepdims=0)
