"""The ONNX forms of the operations on run-time positions.

A runtime refuses an index that is out of range, so such a position is sent to a spare pixel.
"""

from __future__ import annotations

import math

import numpy as np

from popcnn.formats.onnx.export.emitters import emit
from popcnn.formats.onnx.export.writer import Value, Writer
from popcnn.graph import operations as ops
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.tensor import LARGEST_FLOAT, TensorType

_REDUCTIONS = {"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}


@emit.register
def _gather(op: ops.Gather, w: Writer, x: Value, positions: Value) -> Value:
    inputs = _with_spare_pixel(w, x), _indices(w, positions)
    return w.reshape(w.node("GatherElements", *inputs, dtype=np.float32, axis=2), w.result.shape)


@emit.register
def _scatter(op: ops.Scatter, w: Writer, x: Value, positions: Value, updates: Value) -> Value:
    inputs = _with_spare_pixel(w, x), _indices(w, positions), _by_channel(w, updates, w.operands[2])
    reduction = {} if op.reduction == "second" else {"reduction": _REDUCTIONS[op.reduction]}
    y = w.node("ScatterElements", *inputs, dtype=np.float32, axis=2, **reduction)
    return w.reshape(w.moved("Slice", y, [0], [-1], [2]), w.result.shape)


@emit.register
def _suppress(op: ops.Suppress, w: Writer, boxes: Value, scores: Value) -> Value:
    """Ranking the kept boxes' scores gives a fixed shape. `patterns` reads this form back."""
    corners = w.node("Transpose", _by_channel(w, boxes, w.operands[0]), perm=[0, 2, 1])
    scores, lowest = _by_channel(w, scores, w.operands[1]), w.constant(-np.inf)
    scores = w.node("Where", w.compare("Equal", scores, lowest), w.constant(-LARGEST_FLOAT), scores)
    count, overlap = w.constant([op.count], np.int64), w.constant(min(op.overlap, 1))
    rows = w.node("NonMaxSuppression", corners, scores, count, overlap, lowest, dtype=np.int64)
    none = w.node("Expand", lowest, w.node("Shape", scores, dtype=np.int64), dtype=np.float32)
    kept = w.node("ScatterND", none, rows, w.node("GatherND", scores, rows, dtype=np.float32))
    values, numbers = w.node_with_outputs("TopK", (kept, count), (np.float32, np.int64), axis=2)
    is_kept = w.compare("Greater", values, lowest)
    return w.node("Where", is_kept, w.cast(numbers), w.constant(OUTSIDE))


def _by_channel(w: Writer, x: Value, tensor: TensorType) -> Value:
    return w.reshape(x, [tensor.channels, math.prod(tensor.extent)])


def _with_spare_pixel(w: Writer, x: Value) -> Value:
    return w.moved("Pad", _by_channel(w, x, w.operands[0]), [0, 0, 0, 0, 0, 1])


def _indices(w: Writer, positions: Value) -> Value:
    x, own = w.operands[:2]
    positions, spare = _by_channel(w, positions, own), w.constant(math.prod(x.extent))
    is_inside = w.compare("GreaterOrEqual", positions, w.constant(0))
    indices = w.node("Min", w.node("Where", is_inside, positions, spare), spare)
    return w.moved("Expand", w.cast(indices, np.int64), [1, x.channels, 1])
