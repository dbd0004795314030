"""`NonMaxSuppression`. Its result has the most rows that it can have: see `ragged.py`."""

from __future__ import annotations

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats.onnx.budget import require_table_size
from popcnn.formats.onnx.constants import by_evaluator
from popcnn.formats.onnx.operators import Call, apply, operator
from popcnn.formats.onnx.operators.indexing import INDEX, compacted
from popcnn.formats.onnx.positions import as_channels, computed
from popcnn.formats.onnx.variables import MixesImages, Value, Variable, retyped
from popcnn.graph.operations import Suppress
from popcnn.graph.operations.indexing import CORNERS


@operator("NonMaxSuppression")
def _suppress(call: Call) -> Value:
    if call.is_constant:
        return by_evaluator(call)[0]
    boxes, scores = retyped(call.value(0)), retyped(call.value(1))
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], CORNERS):
        raise ModelError(f"its boxes {boxes.shape} do not suit its scores {scores.shape}")
    like = next(x for x in call.inputs if isinstance(x, Variable))
    if like.tensor.batch > 1:  # its rows name their images
        raise MixesImages
    batches, classes, length = scores.shape
    count, overlap = min(int(_scalar(call, 2)), length), _scalar(call, 3)
    if count < 1:
        return np.empty((0, 3), INDEX)
    if not 0 <= overlap <= 1:
        raise ModelError(f"its iou_threshold must be from 0 to 1, not {overlap}")
    if (least := call.optional(4)) is not None and least.size:
        passes = apply("Greater", scores, least.reshape(()))
        scores = apply("Where", passes, scores, np.float32(np.nan))
    corners, ranked = computed(_corners(call, boxes), like), computed(scores, like)
    parts = []
    for batch in range(batches):
        own = as_channels(ranked.pick(0, range(batch, batch + 1)))
        kept = as_channels(corners.pick(0, range(batch, batch + 1)), own).then(
            Suppress(count, overlap), own
        )
        parts.append(Variable.of(kept, (1, classes * count), INDEX))
    chosen = apply("Concat", *parts, axis=1)
    require_table_size(2 * chosen.size)
    owners = np.indices((batches, classes), INDEX).reshape(2, -1).repeat(count, axis=1)
    columns = apply("Concat", owners, chosen, axis=0)
    if batches * classes > 1:
        is_kept = computed(apply("GreaterOrEqual", chosen, 0), like)
        columns = compacted(columns, is_kept.reshape((chosen.size,)))
    return columns.transpose((1, 0))


def _scalar(call: Call, index: int) -> float:
    values = call.constant(index, 0)
    return float(values.item()) if values.size else 0


def _corners(call: Call, boxes: Value) -> Value:
    """(batches, the two least and the two greatest coordinates, boxes)."""
    fields = boxes.transpose((0, 2, 1))
    first, second = (apply("Slice", fields, [start], [start + 2], [1]) for start in (0, 2))
    if call.attribute("center_point_box", 0):
        halves = apply("Mul", second, 0.5)
        return apply("Concat", apply("Sub", first, halves), apply("Add", first, halves), axis=1)
    return apply("Concat", apply("Min", first, second), apply("Max", first, second), axis=1)
