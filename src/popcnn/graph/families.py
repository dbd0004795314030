"""The families of detectors that `--head` names: their outputs, preprocessing and suppression.

A family changes nothing in the graph. It says how the outputs are read, as `BoxTable`s.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from popcnn.errors import ModelError
from popcnn.graph import operations as ops
from popcnn.graph.box_tables import BoxTable, Cells, Coding, Fields, Scoring
from popcnn.graph.graph import Graph
from popcnn.graph.preprocessing import Preprocessing, with_channels_first
from popcnn.graph.rewriter import ancestors
from popcnn.graph.tensor import FLOAT32, Array
from popcnn.graph.window import Pair

# The names that users give, each with the outputs that it reads.
HEADS = {
    "yolov5": "an output of shape (boxes, 5 + classes), with several boxes a cell",
    "yolov8": "an output of shape (4 + classes, boxes)",
    "yolox": "an output of shape (cells, 5 + classes), for strides from 8 to 32 or 64",
    "nanodet": (
        "an output of shape (cells, classes + 4 x bins), for strides from 8 to 32 or 64; "
        "or two for each stride, (cells, classes) and (cells, 4 x bins)"
    ),
    "final": "an output of shape (boxes, 6), with corners, a score and a class in each row",
}
_PYRAMIDS = ((8, 16, 32), (8, 16, 32, 64))
_STRIDES = (4, 8, 16, 32, 64, 128)
_USUAL_BINS = 8
_MOVEMENT = (ops.Concatenate, ops.Rearrange, ops.Slice)


@dataclass(frozen=True)
class Rules:
    """What a family's own code does before and after the network. The defaults are Darknet's."""

    preprocessing: Preprocessing | None = None
    iou: float = 0.45
    across_classes: bool = False  # whether a box suppresses those of other classes too
    inclusive: bool = False  # whether overlaps count both ends of a side, so one pixel more
    unrounded: bool = False  # whether boxes map back as if a letterbox had fractions of pixels
    clipped: bool = False  # whether boxes end at the image's edges


_ULTRALYTICS = Preprocessing((0.0,), (1 / 255,), "rounded_letterbox", "half_pixel", fill=114.0)
_YOLOX = Preprocessing((0.0,), (1.0,), "corner_letterbox", "half_pixel", bgr=True, fill=114.0)
_IMAGENET = (123.675, 116.28, 103.53), (1 / 58.395, 1 / 57.12, 1 / 57.375)
_NANODET = Preprocessing(*_IMAGENET, "letterbox", "half_pixel", bgr=True, fill=0.0)
_NANODET_PLUS = Preprocessing(*_IMAGENET, "stretch", "asymmetric", bgr=True, fill=0.0)
_YOLOX_RULES = Rules(_YOLOX, across_classes=True, inclusive=True, unrounded=True)
RULES = {
    "yolov5": Rules(_ULTRALYTICS, unrounded=True, clipped=True),
    "yolov8": Rules(_ULTRALYTICS, iou=0.7, clipped=True),
    "final": Rules(_ULTRALYTICS, iou=1.0, clipped=True),
    "yolox": _YOLOX_RULES,
    "yolox_decoded": _YOLOX_RULES,
    "nanodet": Rules(_NANODET, iou=0.6, clipped=True),
    "nanodet_plus": Rules(_NANODET_PLUS, iou=0.6, clipped=True),
}
# Exports for TFLite usually give coordinates as shares of the input's size, not in pixels.
IN_SHARES = "_in_shares"
RULES |= {name + IN_SHARES: RULES[name] for name in ("yolov5", "yolov8", "final")}


class _UnsuitedError(Exception):
    """The outputs are not those of the family."""


@dataclass(frozen=True)
class Family:
    """Its fields are part of the model file."""

    name: str  # one of RULES: a head, or the variant of it that the graph showed
    classes: int  # 0 if the outputs do not tell

    def __post_init__(self) -> None:
        if self.name not in RULES:
            raise ModelError(f"it has the unknown head {self.name!r}. Upgrade popcnn")

    @property
    def rules(self) -> Rules:
        return RULES[self.name]

    def tables(self, graph: Graph) -> tuple[BoxTable, ...]:
        """A `ModelError` unless every value that they read is within the graph's outputs."""
        try:
            return tuple(_tables(self.name, self.classes, graph))
        except _UnsuitedError:
            raise ModelError(
                f"its outputs are not those of a {self.name} head with {self.classes} classes"
            ) from None


def family_of(head: str, graph: Graph) -> Family:
    """The family that reads this graph's outputs as `head`."""
    name = str(head).strip().lower()
    if name not in HEADS:
        raise ModelError(
            f"a head is one of {', '.join(HEADS)}, not {head!r}. For YOLO11 use yolov8; "
            f"for YOLOv10 and 26, final"
        )
    graph = with_channels_first(graph) or graph
    if family := _suited(name, graph):
        return replace(family, name=name + IN_SHARES) if _is_in_shares(family, graph) else family
    shapes = ", ".join(str(graph.types[output].shape) for output in graph.outputs)
    inputs = ", ".join(str(source.shape) for source in graph.inputs.values())
    others = " or ".join(suited_heads(graph))
    raise ModelError(
        f"the head {name} reads {HEADS[name]}, whose scores are probabilities. This model gives "
        f"{shapes} for {inputs}" + (f", which suits the head {others}" if others else "")
    )


def suited_heads(graph: Graph) -> list[str]:
    return [name for name in HEADS if _suited(name, graph)]


def head_advice(graph: Graph) -> str:
    """How to name the head of a detector that has none."""
    if heads := suited_heads(graph):
        flag = f"Its outputs suit --head {' or '.join(heads)}"
        return f"{flag} (in Python, model.with_head({heads[0]!r}))"
    return f"A detector's head is named with --head {'|'.join(HEADS)} (in Python, model.with_head)"


def _suited(head: str, graph: Graph) -> Family | None:
    graph = with_channels_first(graph) or graph
    with contextlib.suppress(_UnsuitedError):
        family = _nanodet(graph) if head == "nanodet" else _yolo(head, graph)
        _tables(family.name, family.classes, graph)
        return family
    return None


# What the graph shows. Several families' outputs have the same shape, and only the sigmoids tell
# which fields are classes. A quantised graph may hide them, and then the shape alone decides.


def _yolo(head: str, graph: Graph) -> Family:
    if head == "final":
        _require(_shape(graph, 0)[1] == 6)
        return Family(head, 0)
    extent, shape, sigmoids = _extent(graph), _shape(graph, 0), _sigmoids(graph, 0)
    if head == "yolov8":
        shape, sigmoids = shape[::-1], sigmoids.T
    boxes, fields = shape
    if sigmoids.any():  # masks or keypoints may follow the scores
        _require(not sigmoids[:, :4].any())
        scores = _leading(sigmoids[:, 4:])
    else:
        is_turned = any(boxes % n and not fields % n for n in _cell_counts(extent))
        picks_rows = any(isinstance(x, ops.TopK | ops.Suppress) for x in _last_steps(graph))
        _require(len(graph.outputs) == 1 and not is_turned and not picks_rows)
        scores = fields - 4
    if head != "yolov8":  # only the number of boxes tells the other two apart
        _require((boxes in _cell_counts(extent)) == (head == "yolox"))
    if head == "yolox" and any(_is(operation, "exp") for operation in _last_steps(graph)):
        head = "yolox_decoded"  # exported with --decode_in_inference
    return Family(head, scores if head == "yolov8" else scores - 1)


def _nanodet(graph: Graph) -> Family:
    if len(graph.outputs) > 1:
        pair = _pairs(graph)[0]
        scores = next((output for output in pair if _sigmoids(graph, output).all()), pair[0])
        return Family("nanodet", _shape(graph, scores)[1])
    (cells, fields), sigmoids = _shape(graph, 0), _sigmoids(graph, 0)
    is_plus = len(_levels(cells, _extent(graph))) == 4
    classes = _leading(sigmoids) if sigmoids.any() else fields - 4 * _USUAL_BINS
    return Family("nanodet_plus" if is_plus else "nanodet", classes)


def _is_in_shares(family: Family, graph: Graph) -> bool:
    """If the last convolutions give 0, boxes lie on their cells, which span the input."""
    if family.name + IN_SHARES not in RULES:
        return False
    (table,), tail = family.tables(graph), _tail(graph)
    values = {}
    for name in filter(tail.__contains__, graph.types):
        node, result = graph.producers.get(name), graph.types[name]
        values[name] = array = np.zeros((1, *result.shape), result.format.dtype)
        if node and not isinstance(node.operation, ops.Conv):
            with np.errstate(all="ignore"):
                array[...] = node.operation.evaluate([values[x] for x in node.operands], result)
    columns = table.position.of([values[graph.outputs[0]]], table.boxes)[:, 0]
    return bool(-0.5 < columns.min() < 0.3 and 0.7 < columns.max() < 1.5)


def _sigmoids(graph: Graph, output: int) -> Array:
    """For each value of an output, whether it is a sigmoid's result."""
    name, shape = graph.outputs[output], _shape(graph, output)
    moved, marks = ancestors(graph.producers, [name], through=_MOVEMENT), dict[str, Array]()
    for tensor in filter(moved.__contains__, graph.types):
        node, result = graph.producers.get(tensor), graph.types[tensor]
        if node and isinstance(node.operation, _MOVEMENT):
            marks[tensor] = node.operation.evaluate([marks[x] for x in node.operands], result)
        else:
            is_sigmoid = node is not None and _is(node.operation, "sigmoid")
            marks[tensor] = np.broadcast_to(is_sigmoid, (1, *result.shape))
    return marks[name].reshape(shape)


def _leading(marks: Array) -> int:
    """How many of the first columns are marked in every row."""
    return int(np.logical_and.accumulate(marks.all(axis=0)).sum())


def _last_steps(graph: Graph) -> list[ops.Operation]:
    tail = _tail(graph)
    return [node.operation for node in graph.nodes if node.name in tail]


def _tail(graph: Graph) -> set[str]:
    """The tensors from the last convolutions to the first output."""
    others = tuple(kind for kind in ops.OPERATIONS if kind is not ops.Conv)
    return ancestors(graph.producers, graph.outputs[:1], through=others)


def _is(operation: ops.Operation, function: str) -> bool:
    return isinstance(operation, ops.Activation) and operation.function == function


# Where the values lie


def _tables(name: str, classes: int, graph: Graph) -> list[BoxTable]:
    if name.endswith(IN_SHARES):
        tables = _tables(name.removesuffix(IN_SHARES), classes, graph)
        return [replace(table, extent=(1, 1)) for table in tables]
    _require(classes >= (name != "final"))
    if name.startswith("nanodet"):
        return _nanodet_tables(classes, 0.0 if name == "nanodet_plus" else 0.5, graph)
    extent, (boxes, fields) = _extent(graph), _shape(graph, 0)
    steps = (fields, 1)
    if name == "yolov8":
        boxes, fields, steps = fields, boxes, (1, fields)
    coding, scoring, count = {
        "final": (Coding.CORNERS, Scoring.NUMBERED, 2),
        "yolov8": (Coding.CENTRE_AND_SIZE, Scoring.BEST_CLASS, classes),
    }.get(name, (Coding.CENTRE_AND_SIZE, Scoring.OBJECTNESS, 1 + classes))
    _require(4 + count <= fields)
    position = Fields(0, boxes * fields, 0, 4, *steps)
    scores = position._replace(first=4 * position.field_step, length=count)
    table = BoxTable(boxes, extent, coding, position, scoring, scores)
    return _by_level(replace(table, coding=Coding.CELL_OFFSETS)) if name == "yolox" else [table]


def _nanodet_tables(classes: int, point: float, graph: Graph) -> list[BoxTable]:
    extent = _extent(graph)

    def table(boxes: int, position: Fields, scores: Fields, cells: Cells) -> BoxTable:
        _require(scores.length == classes and position.length >= 8 and not position.length % 4)
        coding, scoring = Coding.DISTANCE_BINS, Scoring.EVERY_CLASS
        return BoxTable(boxes, extent, coding, position, scoring, scores, cells)

    if len(graph.outputs) == 1:
        whole = _whole_rows(graph, 0)
        position = whole._replace(first=classes, length=whole.length - classes)
        scores = whole._replace(length=classes)
        return _by_level(table(_shape(graph, 0)[0], position, scores, Cells(point=point)))
    tables, strides = [], {_cell_count(extent, stride): stride for stride in reversed(_STRIDES)}
    for pair in _pairs(graph):
        _require((boxes := _shape(graph, pair[0])[0]) in strides)
        scores, position = (_whole_rows(graph, output) for output in pair)
        if scores.length != classes:
            scores, position = position, scores
        cells = Cells(strides[boxes], -(-extent[1] // strides[boxes]), point)
        tables.append(table(boxes, position, scores, cells))
    return tables


def _whole_rows(graph: Graph, output: int) -> Fields:
    boxes, fields = _shape(graph, output)
    return Fields(output, boxes * fields, 0, fields, fields, 1)


def _pairs(graph: Graph) -> list[list[int]]:
    """The outputs, two by two with the same number of boxes."""
    groups: dict[int, list[int]] = {}
    for output in range(len(graph.outputs)):
        groups.setdefault(_shape(graph, output)[0], []).append(output)
    _require(all(len(group) == 2 for group in groups.values()))
    return list(groups.values())


def _by_level(whole: BoxTable) -> list[BoxTable]:
    """A table for each stride, from one whose rows are all their cells."""
    tables, start = [], 0
    for stride in _levels(whole.boxes, whole.extent):
        position, scores = (
            fields._replace(first=fields.first + start * fields.box_step)
            for fields in (whole.position, whole.scores)
        )
        boxes, columns = _cell_count(whole.extent, stride), -(-whole.extent[1] // stride)
        cells = Cells(stride, columns, whole.cells.point)
        tables.append(replace(whole, boxes=boxes, position=position, scores=scores, cells=cells))
        start += boxes
    return tables


def _levels(cells: int, extent: Pair) -> Sequence[int]:
    _require(cells in (counts := _cell_counts(extent)))
    return _PYRAMIDS[counts.index(cells)]


def _cell_counts(extent: Pair) -> list[int]:
    return [sum(_cell_count(extent, stride) for stride in strides) for strides in _PYRAMIDS]


def _cell_count(extent: Pair, stride: int) -> int:
    return -(-extent[0] // stride) * -(-extent[1] // stride)


def _extent(graph: Graph) -> Pair:
    source, *others = graph.inputs.values()
    _require(not others and len(source.shape) == 3)
    return source.extent


def _shape(graph: Graph, output: int) -> Pair:
    """Rows and columns. Axes of length 1 before them do not count."""
    tensor = graph.types[graph.outputs[output]]
    _require(tensor.format == FLOAT32 and len(tensor.shape) >= 2)
    rows, columns = tensor.shape[-2:]
    _require(rows * columns == tensor.size)
    return rows, columns


def _require(condition: bool) -> None:
    if not condition:
        raise _UnsuitedError
