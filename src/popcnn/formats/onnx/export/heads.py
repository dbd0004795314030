"""Softmax, ranks and box decoding."""

from __future__ import annotations

import numpy as np

from popcnn.formats.onnx.export.writer import Value, Writer
from popcnn.graph import operations as ops
from popcnn.graph.operations.heads import BOX_FIELDS
from popcnn.graph.tensor import Array


def softmax(w: Writer, op: ops.Softmax, x: Value) -> Value:
    return w.node("Softmax", x, axis=1)


def top_k(w: Writer, op: ops.TopK, x: Value) -> Value:
    lowest = w.constant(-np.inf)  # ONNX gives NaN no rank
    ranked = w.node("Where", w.compare("Greater", x, lowest), x, lowest)
    inputs = (ranked, w.constant([op.count], np.int64))
    values, numbers = w.node_with_outputs("TopK", inputs, (np.float32, np.int64), axis=1)
    return numbers if op.numbers else values


def decode_boxes(w: Writer, op: ops.DecodeBoxes, x: Value) -> Value:
    height, width, _, fields = w.result.shape
    rows = w.reshape(w.node("Transpose", x, perm=[0, 2, 3, 1]), w.result.shape)
    lengths = w.constant([2, 2, 1, fields - BOX_FIELDS], np.int64)
    centre, size, objectness, classes = w.node_with_outputs(
        "Split", (rows, lengths), [np.float32] * 4, axis=4
    )
    anchors = op.anchors
    if op.squared:
        size, anchors = w.node("Mul", size, size), 4 * anchors
    else:
        centre, objectness = w.node("Sigmoid", centre), w.node("Sigmoid", objectness)
        size = w.node("Exp", size)
    if op.class_scores == "sigmoid":
        classes = w.node("Sigmoid", classes)
    elif op.class_scores == "softmax":
        classes = w.node("Softmax", classes, axis=4)

    step, cells = cell_constants(height, width, op.scale_xy)
    centre = w.node("Mul", centre, w.constant(step))
    centre = w.node("Add", centre, w.constant(cells, role="cells"))
    size = w.node("Mul", size, w.constant(anchors, role="anchors"))
    return w.node("Concat", centre, size, objectness, classes, axis=4)


def cell_constants(height: int, width: int, scale_xy: float) -> tuple[Array, Array]:
    """A box's centre is its place within its cell times the first, plus the second."""
    grid = np.array([width, height])
    cells = np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1)[:, :, None]
    corners = (cells - (scale_xy - 1) / 2) / grid
    return (scale_xy / grid).astype(np.float32), corners.astype(np.float32)
