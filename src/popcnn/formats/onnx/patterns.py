"""Finds groups of nodes that `export` writes for one operation, and replaces each by one node.

A detector's heads are found here, and fixed-point layers in `fixed_point`.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from popcnn.errors import ModelError
from popcnn.formats.onnx.file import array_of, domain_of
from popcnn.formats.onnx.operators import Call, operator
from popcnn.formats.onnx.variables import MixesImages, Variable
from popcnn.graph.operations.heads import BOX_FIELDS, DecodeBoxes
from popcnn.graph.tensor import Array

DOMAIN = "popcnn"  # of the nodes that stand for groups. They exist only during an import

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
# Tools that rewrite a model may spell these out.
_DEFAULTS = {"allowzero": 0, "fmod": 0, "noop_with_empty_axes": 0, "saturate": 1}


class Pattern:
    """A node with exactly these attributes.

    Each input is a pattern, or a name or `Constant` that is the same tensor wherever it occurs.
    """

    def __init__(self, op_type: str, *inputs: Pattern | Constant | str, **attributes: Any) -> None:
        self.op_type, self.inputs, self.attributes = op_type, inputs, attributes


@dataclass(frozen=True)
class Constant:
    """A constant of this type and, if that is given, with this many axes."""

    name: str
    data_type: int
    rank: int | None = None


class Matcher:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.producers = {
            name: node for node in graph.node if not domain_of(node) for name in node.output
        }
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._constants |= {
            name: entry.t
            for name, node in self.producers.items()
            if node.op_type == "Constant"
            for entry in node.attribute
            if entry.name == "value"
        }

    def match(self, tensor: str, pattern: Pattern) -> dict[str, Any] | None:
        """If `pattern` gives `tensor`: the tensor of each name, and the values of each constant."""
        bound: dict[Constant | str, str] = {}
        if not self._bind(tensor, pattern, bound):
            return None
        constants = {x.name: self._constants[bound[x]] for x in bound if isinstance(x, Constant)}
        names = {x: bound[x] for x in bound if isinstance(x, str)}
        return names | {name: array_of(stored) for name, stored in constants.items()}

    def _bind(self, tensor: str, pattern: Pattern | Constant | str, bound: dict[Any, str]) -> bool:
        if isinstance(pattern, Constant):
            stored = self._constants.get(tensor)
            if stored is None or stored.data_type != pattern.data_type:
                return False
            if pattern.rank not in (None, len(stored.dims)):
                return False
        if not isinstance(pattern, Pattern):
            return bound.setdefault(pattern, tensor) == tensor
        node = self.producers.get(tensor)
        if not node or node.op_type != pattern.op_type or len(node.input) != len(pattern.inputs):
            return False
        attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
        return _DEFAULTS | attributes == _DEFAULTS | pattern.attributes and all(
            self._bind(name, inner, bound)
            for name, inner in zip(node.input, pattern.inputs, strict=True)
        )


def replacement(op_type: str, inputs: list[str], output: str, **attributes: Any) -> onnx.NodeProto:
    """The node that stands for a group."""
    for key, value in attributes.items():
        attributes[key] = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
    return helper.make_node(op_type, inputs, [output], domain=DOMAIN, layer=output, **attributes)


def with_replacements(
    graph: onnx.GraphProto, replacements: Mapping[str, onnx.NodeProto]
) -> onnx.GraphProto:
    """Each takes the place of the node that gave its tensor. Nothing then reads the rest."""
    if not replacements:
        return graph
    copy = onnx.GraphProto()
    copy.CopyFrom(graph)
    for node in copy.node:
        if len(node.output) == 1 and node.output[0] in replacements:
            node.CopyFrom(replacements[node.output[0]])
    return copy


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


@operator("DecodeBoxes", domains=(DOMAIN,))
def _decode_boxes(call: Call) -> Variable:
    x, shape = call.variable(), tuple(call.attribute("shape"))
    if x.shape[1:] != shape:
        raise ModelError(f"it decodes the boxes of a map of shape {shape}, not {x.shape[1:]}")
    if x.shape[0] != x.tensor.batch:
        raise MixesImages
    decode = DecodeBoxes(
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
