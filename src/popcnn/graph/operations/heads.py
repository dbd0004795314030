"""The operations that end a classifier or a detector."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from popcnn.errors import ModelError
from popcnn.graph.operations.base import (
    Operation,
    require_finite,
    require_format,
    require_map,
)
from popcnn.graph.tensor import FLOAT32, Array, TensorType

CLASS_SCORES = ("sigmoid", "softmax", "linear")
BOX_FIELDS = 5  # x, y, width, height, objectness


@dataclass(frozen=True, eq=False)
class Softmax(Operation):
    """Over the channels of each pixel."""

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        require_format(operands[0], FLOAT32)
        return operands[0]

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        return _softmax(operands[0].astype(np.float64), axis=1)


@dataclass(frozen=True, eq=False)
class DecodeBoxes(Operation):
    """A YOLO head: (anchors * (5 + classes), H, W) becomes (H, W, anchors, 5 + classes).

    Each row is a box's centre and size as shares of the network's input, its objectness, and its
    class probabilities:

        x = (column + sigmoid(x) * scale_xy - (scale_xy - 1) / 2) / W
        width = exp(width) * anchor

    With `squared` (Darknet's `new_coords`), the layer before has applied the sigmoid to x, y, size
    and objectness, and `width = (2 * width)**2 * anchor`.
    """

    anchors: Array  # float32 (anchors, 2): width and height, as shares of the network's input
    class_scores: str = "sigmoid"
    scale_xy: float = 1.0
    squared: bool = False

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        require_format(x, FLOAT32)
        require_map(x)
        require_finite("scale_xy", self.scale_xy)
        anchors = self.anchors
        if anchors.dtype != np.float32 or anchors.shape[1:] != (2,) or not anchors.size:
            raise ModelError(f"its anchors are pairs of float32, not of shape {anchors.shape}")
        if not np.isfinite(anchors).all():
            raise ModelError("its anchors must be finite")
        if self.class_scores not in CLASS_SCORES:
            raise ModelError(f"class scores are one of {CLASS_SCORES}, not {self.class_scores!r}")
        fields, left_over = divmod(x.channels, len(anchors))
        if left_over or fields <= BOX_FIELDS:
            raise ModelError(
                f"its input has {x.channels} channels, but {len(anchors)} anchors need "
                f"{len(anchors)} x (5 + classes)"
            )
        return TensorType(FLOAT32, (*x.extent, len(anchors), fields))

    def evaluate(self, operands: Sequence[Array], result: TensorType) -> Array:
        height, width = result.shape[:2]
        raw = np.moveaxis(operands[0], 1, -1).astype(np.float64).reshape(-1, *result.shape)
        centre, size, objectness, classes = np.split(raw, [2, 4, BOX_FIELDS], axis=-1)
        if self.squared:
            size = (2 * size) ** 2
        else:
            centre, size, objectness = _sigmoid(centre), np.exp(size), _sigmoid(objectness)
        if self.class_scores != "linear":
            softmax = self.class_scores == "softmax"
            classes = _softmax(classes, axis=-1) if softmax else _sigmoid(classes)
        cells = np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1)[:, :, None]
        centre = (cells + centre * self.scale_xy - (self.scale_xy - 1) / 2) / (width, height)
        return np.concatenate([centre, size * self.anchors, objectness, classes], axis=-1)


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis, keepdims=True))
