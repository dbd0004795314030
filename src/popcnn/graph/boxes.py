"""From a detector's raw heads to its boxes, in NumPy: selection, then greedy suppression.

A box is a float32 row: x0, y0, x1 and y1 as shares of the network's input, its score and its class.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from popcnn.errors import InputError
from popcnn.graph.box_tables import BoxTable
from popcnn.graph.graph import Graph, Node, unused_name
from popcnn.graph.network import Network
from popcnn.graph.operations import Affine, DecodeBoxes
from popcnn.graph.operations.heads import BOX_FIELDS
from popcnn.graph.tensor import FLOAT32, Array, TensorType

SCORE, CLASS, ROW = 4, 5, 6
LARGEST_CORNER = 2.0**40  # past this lie only the boxes of a diverged network, whose areas overflow
DISTANCE_POWER = 0.6  # that of Darknet's greedynms
_OBJECTNESS = 4
_ROUNDING = 1e-6
_BLOCK = 128  # boxes whose overlaps are worked out together


@dataclass(frozen=True)
class Selection:
    """Which boxes count."""

    threshold: float
    iou: float
    distance_power: float | None = None  # as a network's
    across_classes: bool = False  # whether a box suppresses those of other classes too
    # Darknet measures the distance in shares of the image, which a letterbox or a crop makes differ
    # from the input's. For each image: what a height is multiplied by, if a width is kept.
    aspects: tuple[float, ...] | None = None
    # For each image: what is added to every width and height when overlaps are measured.
    margins: tuple[tuple[float, float], ...] | None = None

    def __post_init__(self) -> None:
        for what, value in (("threshold", self.threshold), ("iou", self.iou)):
            if not (isinstance(value, (int, float, np.floating)) and 0 <= value <= 1):
                raise InputError(f"{what} is a number from 0 to 1, not {value!r}")


@dataclass(frozen=True, eq=False)
class AnchorHead:
    decoding: DecodeBoxes
    raw: TensorType

    @property
    def fields(self) -> int:
        return self.raw.channels // len(self.decoding.anchors)

    @property
    def boxes(self) -> int:
        return self.raw.size // self.fields


Head = AnchorHead | BoxTable  # a detector's heads are all of one kind


def without_decoding(network: Network) -> tuple[Graph, Sequence[Head]]:
    """The graph whose outputs are what the heads read. Only a few boxes are worth decoding."""
    if network.tables:
        return network.graph, network.tables
    graph, outputs, heads = network.graph, [], []
    for node in network.decoded_outputs:
        assert isinstance(node.operation, DecodeBoxes)
        (name,), raw = node.operands, graph.types[node.operands[0]]
        if name in graph.inputs:  # an output must be a layer
            ones = np.ones(raw.channels, np.float32)
            copy = Node(unused_name(name, graph.types), Affine(ones, 0 * ones), (name,))
            graph, name = replace(graph, nodes=(*graph.nodes, copy)), copy.name
        outputs.append(name)
        heads.append(AnchorHead(node.operation, raw))
    return replace(graph, outputs=tuple(outputs)), heads


def find_boxes(
    heads: Sequence[Head], raws: Sequence[Array], selection: Selection, image: int
) -> Array:
    """One image's boxes, best first. Ties go by head, anchor, cell and class."""
    with np.errstate(all="ignore"):
        found = [
            head.candidates(raws, selection.threshold)
            if isinstance(head, BoxTable)
            else _candidates(head, raws[number], selection.threshold)
            for number, head in enumerate(heads)
        ]
        boxes = np.concatenate(found)
        boxes = boxes[(np.abs(boxes[:, :SCORE]) < LARGEST_CORNER).all(axis=1)]
        boxes = boxes[np.argsort(-boxes[:, SCORE], kind="stable")]
        rivals = boxes.copy()
        if selection.across_classes:
            rivals[:, CLASS] = 0
        if selection.margins:
            rivals[:, 2:4] += np.array(selection.margins[image], np.float32)
        by_class = np.argsort(rivals[:, CLASS], kind="stable")
        aspect = selection.aspects[image] if selection.aspects else 1.0
        kept = _survivors(rivals[by_class], selection, aspect)
        return np.asarray(boxes[np.sort(by_class[kept])])


def _candidates(head: AnchorHead, raw: Array, threshold: float) -> Array:
    """A row for each class of each box whose objectness and score pass the threshold."""
    decoding, (height, width) = head.decoding, head.raw.extent
    values = raw.reshape(-1, head.fields, height * width)
    least = threshold - _ROUNDING
    if not decoding.squared:
        least = math.log(least / (1 - least)) if least > 0 else -math.inf
    anchors, cells = np.nonzero(values[:, _OBJECTNESS] > least)
    if not len(cells):
        return np.empty((0, ROW), np.float32)
    # They are decoded as the anchors of a map of one cell, and then moved to their own cells.
    one_cell = TensorType(FLOAT32, (1, 1, len(cells), head.fields))
    decoded = replace(decoding, anchors=decoding.anchors[anchors]).evaluate(
        [values[anchors, :, cells].reshape(1, -1, 1, 1)], one_cell
    )[0, 0, 0]
    centres = (decoded[:, :2] + np.column_stack([cells % width, cells // width])) / (width, height)
    corners = np.hstack([centres - decoded[:, 2:4] / 2, centres + decoded[:, 2:4] / 2])
    objectness, level = decoded[:, _OBJECTNESS, None], np.float32(threshold)
    scores = (objectness * decoded[:, BOX_FIELDS:]).astype(np.float32)
    is_object = objectness.astype(np.float32) > level
    boxes, classes = np.nonzero(is_object & (scores > level) & (scores < np.inf))
    return np.column_stack([corners[boxes], scores[boxes, classes], classes]).astype(np.float32)


def _survivors(boxes: Array, selection: Selection, aspect: float) -> Array:
    """Whether each box stays. They come class by class, and best first within a class."""
    kept, fields = np.ones(len(boxes), bool), np.ascontiguousarray(boxes.T)
    for start in range(0, len(boxes), _BLOCK):
        block = start + kept[start : start + _BLOCK].nonzero()[0]
        if not len(block):
            continue
        end = fields[CLASS].searchsorted(fields[CLASS, block[-1]], "right")
        rivals = start + kept[start:end].nonzero()[0]
        a, b = fields.take(block, axis=1)[:, :, None], fields.take(rivals, axis=1)[:, None]
        beats = _overlaps(a, b, selection.distance_power, aspect) > np.float32(selection.iou)
        beats &= (block[:, None] < rivals) & (a[CLASS] == b[CLASS])
        for row in np.flatnonzero(beats.any(axis=1)).tolist():
            if kept[block[row]]:
                kept[rivals[beats[row]]] = False
    return kept


def _overlaps(a: Array, b: Array, distance_power: float | None, aspect: float) -> Array:
    """Intersection over union. The first axis of each is that of a row's fields."""
    a_low, a_high, b_low, b_high = a[:2], a[2:4], b[:2], b[2:4]
    inner = np.maximum(np.minimum(a_high, b_high) - np.maximum(a_low, b_low), 0)
    shared, a_area, b_area = (x * y for x, y in (inner, a_high - a_low, b_high - b_low))
    overlaps: Array = shared / (a_area + b_area - shared)
    if distance_power is not None:
        apart = ((a_low + a_high) - (b_low + b_high)) / 2
        around = np.maximum(a_high, b_high) - np.minimum(a_low, b_low)
        distance, diagonal = (x**2 + (y * aspect) ** 2 for x, y in (apart, around))
        overlaps -= (distance / diagonal) ** distance_power
    return overlaps
