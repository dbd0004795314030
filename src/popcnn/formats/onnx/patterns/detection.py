"""Reads back the nodes that `export` writes for a detector's heads and for a suppression."""

from __future__ import annotations

import itertools

import numpy as np
import onnx

from popcnn.errors import ModelError
from popcnn.formats.onnx.operators import Call, operator
from popcnn.formats.onnx.patterns import (
    DOMAIN,
    FLOAT,
    INT64,
    Constant,
    Matcher,
    Pattern,
    replacement,
)
from popcnn.formats.onnx.positions import as_channels
from popcnn.formats.onnx.variables import MixesImages, Variable
from popcnn.graph import operations as ops
from popcnn.graph.operations.heads import BOX_FIELDS
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.tensor import LARGEST_FLOAT, Array

# A detector's heads

_FIELDS = ("centre", "size", "objectness", "classes")
_ROWS = Pattern("Reshape", Pattern("Transpose", "x", perm=[0, 2, 3, 1]), Constant("shape", INT64))
_SPLIT = Pattern("Split", _ROWS, Constant("lengths", INT64), axis=4)
_CLASS_SCORES: dict[str, Pattern | str] = {
    "sigmoid": Pattern("Sigmoid", "classes"),
    "softmax": Pattern("Softmax", "classes", axis=4),
    "linear": "classes",
}


def box_heads(graph: onnx.GraphProto, matcher: Matcher) -> dict[str, onnx.NodeProto]:
    """A node for each output that is decoded boxes."""
    forms = list(itertools.product((False, True), _CLASS_SCORES))
    heads = ((y.name, _head(matcher, y.name, *form)) for y in graph.output for form in forms)
    return {name: head for name, head in heads if head}


def _boxes(squared: bool, class_scores: str) -> Pattern:
    centre, objectness = (x if squared else Pattern("Sigmoid", x) for x in _FIELDS[::2])
    size = Pattern("Mul", "size", "size") if squared else Pattern("Exp", "size")
    return Pattern(
        "Concat",
        Pattern("Add", Pattern("Mul", centre, Constant("step", FLOAT)), Constant("cells", FLOAT)),
        Pattern("Mul", size, Constant("anchors", FLOAT)),
        objectness,
        _CLASS_SCORES[class_scores],
        axis=4,
    )


def _head(matcher: Matcher, output: str, squared: bool, class_scores: str) -> onnx.NodeProto | None:
    """None unless every node and constant is that of a `DecodeBoxes` of this form."""
    if not (boxes := matcher.match(output, _boxes(squared, class_scores))):
        return None
    fields = [boxes[field] for field in _FIELDS]
    split = matcher.match(fields[0], _SPLIT)
    if not split or list(matcher.producers[fields[0]].output) != fields:
        return None
    shape, step, cells, anchors = split["shape"], boxes["step"], boxes["cells"], boxes["anchors"]
    if shape.shape != (5,) or shape[0] != 0 or shape[1:].min() < 1:
        return None
    height, width, count, row = shape[1:].tolist()
    if (
        row <= BOX_FIELDS
        or split["lengths"].tolist() != [2, 2, 1, row - BOX_FIELDS]
        or (step.shape, cells.shape, anchors.shape) != ((2,), (height, width, 1, 2), (count, 2))
        or (scale_xy := _scale_xy(step, cells)) is None
    ):
        return None
    return replacement(
        "DecodeBoxes",
        [split["x"]],
        output,
        shape=[count * row, height, width],
        anchors=anchors / np.float32(4 if squared else 1),
        class_scores=class_scores,
        scale_xy=np.array(scale_xy),  # an attribute's float has 32 bits
        squared=squared,
    )


def _scale_xy(step: Array, cells: Array) -> float | None:
    """The shortest decimal that gives these constants, or else a value within their rounding."""
    height, width = cells.shape[:2]
    estimate = float(step[0]) * int(width)
    candidates = [(round(estimate, digits), 0.0) for digits in range(9)] + [(estimate, 2e-7)]
    for scale_xy, slack in candidates:
        pairs = zip(cell_constants(height, width, scale_xy), (step, cells), strict=True)
        if all(np.allclose(ours, stored, slack, slack) for ours, stored in pairs):
            return scale_xy
    return None


@operator("DecodeBoxes", domains=[DOMAIN])
def _decode_boxes(call: Call) -> Variable:
    x, shape = call.variable(), tuple(call.attribute("shape"))
    if x.shape[1:] != shape:
        raise ModelError(f"it decodes the boxes of a map of shape {shape}, not {x.shape[1:]}")
    if x.shape[0] != x.tensor.batch:
        raise MixesImages
    decode = ops.DecodeBoxes(
        call.attribute("anchors"),
        call.attribute("class_scores"),
        float(call.attribute("scale_xy")),
        bool(call.attribute("squared")),
    )
    boxes = x.stored_as(shape).then(decode)
    return Variable.of(boxes, (x.shape[0], *boxes.shape))


def cell_constants(height: int, width: int, scale_xy: float) -> tuple[Array, Array]:
    """A box's centre is its place within its cell times the first, plus the second."""
    grid = np.array([width, height])
    cells = np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1)[:, :, None]
    corners = (cells - (scale_xy - 1) / 2) / grid
    return (scale_xy / grid).astype(np.float32), corners.astype(np.float32)


# Suppression, with a fixed number of results

_LOWEST, _COUNT = Constant("lowest", FLOAT, rank=0), Constant("count", INT64, rank=1)
_SCORES = Pattern(
    "Where", Pattern("Equal", "scores", _LOWEST), Constant("least", FLOAT, rank=0), "scores"
)
_CORNERS = Pattern("Transpose", "boxes", perm=[0, 2, 1])
_KEPT_ROWS = Pattern(
    "NonMaxSuppression", _CORNERS, _SCORES, _COUNT, Constant("overlap", FLOAT, rank=0), _LOWEST
)
_NO_SCORES = Pattern("Expand", _LOWEST, Pattern("Shape", _SCORES))
_KEPT = Pattern("ScatterND", _NO_SCORES, _KEPT_ROWS, Pattern("GatherND", _SCORES, _KEPT_ROWS))
_POSITIONS = Pattern(
    "Where",
    Pattern("Greater", "values", _LOWEST),
    Pattern("Cast", "numbers", to=FLOAT),
    Constant("outside", FLOAT, rank=0),
)


def suppressions(matcher: Matcher) -> dict[str, onnx.NodeProto]:
    """A node for each exported `Suppress`."""
    nodes = {}
    for name in matcher.producers:
        if not (ends := matcher.match(name, _POSITIONS)):
            continue
        found = matcher.match(ends["values"], Pattern("TopK", _KEPT, _COUNT, axis=2))
        if (
            found
            and list(matcher.producers[ends["values"]].output) == [ends["values"], ends["numbers"]]
            and ends["lowest"] == found["lowest"] == -np.inf
            and (ends["outside"], found["least"]) == (OUTSIDE, -LARGEST_FLOAT)
        ):
            settings = {"count": found["count"], "overlap": found["overlap"]}
            nodes[name] = replacement(
                "Suppress", [found["boxes"], found["scores"]], name, **settings
            )
    return nodes


@operator("Suppress", domains=[DOMAIN])
def _suppress(call: Call) -> Variable:
    boxes, scores = call.variable(0), call.variable(1)
    if scores.shape[0] != scores.tensor.batch:
        raise MixesImages
    suppress = ops.Suppress(call.attribute("count").item(), call.attribute("overlap").item())
    ranked = as_channels(scores)
    kept = as_channels(boxes, ranked).then(suppress, ranked)
    return Variable.of(kept, (scores.shape[0], *kept.shape))
