"""The custom operator that ends SSD and EfficientDet-Lite: it decodes boxes and suppresses them."""

from __future__ import annotations

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats.onnx.operators import Call, apply
from popcnn.formats.onnx.operators.shapes import picked
from popcnn.formats.onnx.positions import as_channels, gathered
from popcnn.formats.onnx.variables import Value, Variable, retyped
from popcnn.formats.tflite.operators import translates
from popcnn.graph.operations import Suppress

POSTPROCESS = "TFLite_Detection_PostProcess"
POSTPROCESS_OPTIONS = (
    *("max_detections", "max_classes_per_detection", "detections_per_class", "use_regular_nms"),
    *("nms_score_threshold", "nms_iou_threshold", "num_classes"),
    *("y_scale", "x_scale", "h_scale", "w_scale"),
)
_DETECTIONS_PER_CLASS = 100
_NOTHING = np.float32(-np.inf)


@translates(POSTPROCESS)
def _postprocess(call: Call) -> list[Value]:
    """Corners (top, left, bottom, right), classes, scores, and their count. Spare rows are 0."""
    corners, scores = _corners(call), call.variable(1).transpose((0, 2, 1))
    count, classes = call.attribute("max_detections"), call.attribute("num_classes")
    scores = scores.pick(1, range(scores.shape[1])[-classes:])  # without the background
    if call.attribute("use_regular_nms", False):  # within each class
        each = min(call.attribute("detections_per_class", _DETECTIONS_PER_CLASS), count)
        boxes, best = _suppressed(call, corners, scores, each)
        flat, each = best.reshape((1, 1, best.size)), best.shape[2]
        ranked = Call("TopK", (flat, np.array(min(count, flat.size))), {}, call.opset).results()
        best, places = ranked[0], retyped(ranked[1])
        boxes = gathered(boxes.reshape(flat.shape), places)
        numbers = apply("Floor", apply("Div", places, each))
    elif call.attribute("max_classes_per_detection") == 1:  # across classes, by each box's best
        boxes, best = _suppressed(call, corners, apply("ReduceMax", scores, [1]), count)
        numbers = gathered(retyped(apply("ArgMax", scores, axis=1)), boxes)
    else:
        raise ModelError("it gives several classes a box. Set max_classes_per_detection to 1")
    is_kept = apply("Greater", best, _NOTHING)
    spare = [0, 0, 0, 0, 0, count - best.shape[2]]
    corners, numbers, best = (
        apply("Pad", apply("Where", is_kept, x, np.float32(0)), spare)
        for x in (gathered(corners, boxes), numbers, best)
    )
    total = apply("ReduceSum", retyped(is_kept), [1, 2], keepdims=0)
    return [corners.transpose((0, 2, 1)), *(x.reshape((1, count)) for x in (numbers, best)), total]


def _corners(call: Call) -> Value:
    """(1, 4, boxes). Codes and anchors are a centre and a size, each with y first."""
    codes, anchors = call.variable(0).transpose((0, 2, 1)), call.constant(2).T
    if codes.shape[0] != 1:
        raise ModelError(f"it takes a batch of 1, not {codes.shape[0]}")
    scales = np.array([[call.attribute(f"{x}_scale")] for x in "yxhw"], np.float32)
    offsets, sizes = (picked(codes, 1, range(at, at + 2)) for at in (0, 2))
    centres = apply("Add", apply("Mul", offsets, anchors[2:] / scales[:2]), anchors[:2])
    halves = apply("Mul", apply("Exp", apply("Div", sizes, scales[2:])), anchors[2:] / 2)
    return apply("Concat", apply("Sub", centres, halves), apply("Add", centres, halves), axis=1)


def _suppressed(call: Call, corners: Value, scores: Value, count: int) -> tuple[Value, Value]:
    """For each channel of the scores, the boxes that are kept, and their scores or `_NOTHING`."""
    passes = apply("GreaterOrEqual", scores, call.attribute("nms_score_threshold"))
    candidates = apply("Where", passes, scores, np.float32(np.nan))
    assert isinstance(candidates, Variable) and isinstance(corners, Variable)
    ranked = as_channels(candidates)
    suppress = Suppress(min(count, scores.shape[2]), float(call.attribute("nms_iou_threshold")))
    kept = as_channels(corners, ranked).then(suppress, ranked)
    boxes = Variable.of(kept, (1, *kept.shape))
    return boxes, apply("Where", apply("Less", boxes, 0), _NOTHING, gathered(scores, boxes))
