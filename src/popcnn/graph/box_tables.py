"""Outputs that hold a table of boxes, as those of today's detectors do, and their candidates.

A table says where each box's values lie and what they mean. The outputs are read in place, and only
the boxes that pass the threshold are decoded.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair

MOST_CLASSES = 2**24  # a class travels as a float32


class Coding(IntEnum):
    """What a box's position is made of. All lengths are in the input's pixels."""

    CORNERS = 0  # x0, y0, x1, y1
    CENTRE_AND_SIZE = 1  # x, y, width, height
    CELL_OFFSETS = 2  # centre = (cell + x, y) * stride; size = exp(width, height) * stride
    # For the left, top, right and bottom, logits over 0, 1, 2... strides from the cell's point. The
    # side lies at the mean of their softmax, or at the input's edge if that is nearer.
    DISTANCE_BINS = 3


class Scoring(IntEnum):
    EVERY_CLASS = 0  # a score for each class, and each one above the threshold counts
    BEST_CLASS = 1  # a score for each class, and only the first of the highest counts
    OBJECTNESS = 2  # as BEST_CLASS, after one more value that multiplies the scores
    NUMBERED = 3  # one score, then the number of its class


class Fields(NamedTuple):
    """Field `f` of box `b` is value `first + b * box_step + f * field_step` of an output."""

    output: int
    size: int  # of that output, for one image
    first: int
    length: int  # how many fields
    box_step: int
    field_step: int

    def of(self, outputs: Sequence[Array], boxes: int) -> Array:
        """A view of one image's outputs, of shape (boxes, length)."""
        values = outputs[self.output].reshape(-1)[self.first :]
        steps = (self.box_step * values.itemsize, self.field_step * values.itemsize)
        return np.asarray(as_strided(values, (boxes, self.length), steps, writeable=False))


class Cells(NamedTuple):
    """A box for each cell of a map, row by row."""

    stride: int = 1
    columns: int = 1
    point: float = 0.0  # where distances are measured from, as a share of a cell


@dataclass(frozen=True)
class BoxTable:
    boxes: int
    extent: Pair  # of the network's input
    coding: Coding
    position: Fields
    scoring: Scoring
    scores: Fields
    cells: Cells = Cells()  # noqa: RUF009 (it is immutable)

    def candidates(self, outputs: Sequence[Array], threshold: float) -> Array:
        """Rows as in `boxes.py`, for one image, in order of box and class."""
        boxes, scores, classes = self._passing(self.scores.of(outputs, self.boxes), threshold)
        corners = self._corners(self.position.of(outputs, self.boxes)[boxes], boxes)
        shares = corners / np.array(self.extent[::-1] * 2, np.float32)
        return np.column_stack([shares, scores, classes]).astype(np.float32)

    def _passing(self, values: Array, threshold: float) -> tuple[Array, Array, Array]:
        """The box, score and class of each candidate."""
        level = np.float32(threshold)
        if self.scoring == Scoring.EVERY_CLASS:
            boxes, classes = np.nonzero(values > level)
            scores = values[boxes, classes]
        elif self.scoring == Scoring.NUMBERED:
            (boxes,) = np.nonzero((values[:, 1] >= 0) & (values[:, 1] < MOST_CLASSES))
            scores, classes = values[boxes, 0], np.rint(values[boxes, 1])
        else:
            with_objectness = self.scoring == Scoring.OBJECTNESS
            bounds = values[:, 0] if with_objectness else np.fmax.reduce(values, axis=1)
            (boxes,) = np.nonzero(bounds > level)
            chances = np.fmax(values[boxes, int(with_objectness) :], -np.inf)  # for NaN
            scores, classes = chances.max(axis=1), chances.argmax(axis=1)
            if with_objectness:
                scores *= bounds[boxes]
        passes = (scores > level) & (scores < np.inf)
        return boxes[passes], scores[passes], classes[passes]

    def _corners(self, values: Array, boxes: Array) -> Array:
        if self.coding == Coding.CORNERS:
            return values
        stride, columns, point = self.cells
        cells = np.column_stack([boxes % columns, boxes // columns]).astype(np.float32)
        if self.coding == Coding.DISTANCE_BINS:
            logits = values.reshape(len(values), 4, self.position.length // 4)
            powers = np.exp(logits - logits.max(axis=2, keepdims=True))
            means = powers @ np.arange(logits.shape[2], dtype=np.float32) / powers.sum(axis=2)
            corners = np.hstack([cells + point - means[:, :2], cells + point + means[:, 2:]])
            edges = np.array(self.extent[::-1] * 2, np.float32)
            return np.asarray(np.clip(corners * stride, 0, edges))
        centres, sizes = values[:, :2], values[:, 2:]
        if self.coding == Coding.CELL_OFFSETS:
            centres, sizes = (cells + centres) * stride, np.exp(sizes) * stride
        return np.hstack([centres - sizes / 2, centres + sizes / 2])
