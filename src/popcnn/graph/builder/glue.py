"""Layers that move values, and the heads that end a network."""

from __future__ import annotations

import math

from numpy.typing import ArrayLike

from popcnn.errors import ModelError
from popcnn.graph import operations as ops
from popcnn.graph.builder import arguments
from popcnn.graph.builder.arguments import Size
from popcnn.graph.builder.core import Core, Tensor
from popcnn.graph.tensor import TensorType


class Glue(Core):
    def concatenate(self, *tensors: Tensor, name: str | None = None) -> Tensor:
        """Joins tensors along their channels."""
        return self._add_on_floats(self._name(name, "concatenate"), ops.Concatenate, *tensors)

    def slice(self, x: Tensor, start: int, stop: int, *, name: str | None = None) -> Tensor:
        """Channels `start` up to, but not including, `stop`."""

        def make() -> ops.Slice:
            return ops.Slice(arguments.integer(start, "start"), arguments.integer(stop, "stop"))

        return self._add_on_floats(self._name(name, "slice"), make, x)

    def upsample(self, x: Tensor, factor: Size = 2, *, name: str | None = None) -> Tensor:
        """Repeats each pixel `factor` times down and across."""
        name = self._name(name, "upsample")
        return self._add_on_floats(name, lambda: ops.Upsample(arguments.pair(factor, "factor")), x)

    def reshape(self, x: Tensor, shape: Size, *, name: str | None = None) -> Tensor:
        """The same values, in C, H, W order, as another shape."""

        def make() -> ops.Rearrange:
            lengths = arguments.integers(shape, "shape")
            if math.prod(lengths) != math.prod(x.shape):
                raise ModelError(f"a tensor of shape {x.shape} cannot take the shape {lengths}")
            return ops.Rearrange.reshaping(lengths)

        return self._add_on_floats(self._name(name, "reshape"), make, x)

    def space_to_depth(self, x: Tensor, stride: int = 2, *, name: str | None = None) -> Tensor:
        """Moves each block of pixels into channels, in the order (row, column, channel)."""

        def make() -> ops.Rearrange:
            step, (channels, height, width) = _blocks(self._types[x.name], stride)
            view = (channels // step**2, height, step, width, step)
            return ops.Rearrange.transposing(view, (2, 4, 0, 1, 3), (channels, height, width))

        return self._add_on_floats(self._name(name, "space_to_depth"), make, x)

    def reorg(self, x: Tensor, stride: int = 2, *, name: str | None = None) -> Tensor:
        """YOLOv2's passthrough layer. It has `space_to_depth`'s shape, but Darknet's own order."""

        def make() -> ops.Rearrange:
            step, shape = _blocks(self._types[x.name], stride)
            channels, height, width = x.shape
            if channels % step**2:
                raise ModelError(f"its {channels} input channels must be a multiple of {step**2}")
            view = (channels // step**2, height, step, width, step)
            return ops.Rearrange.transposing(view, (2, 4, 0, 1, 3), shape)

        return self._add_on_floats(self._name(name, "reorg"), make, x)

    def softmax(self, x: Tensor, *, name: str | None = None) -> Tensor:
        """Over the channels of each pixel."""
        return self._add_on_floats(self._name(name, "softmax"), ops.Softmax, x)

    def decode_boxes(
        self,
        x: Tensor,
        anchors: ArrayLike,
        *,
        class_scores: str = "sigmoid",
        scale_xy: float = 1.0,
        squared: bool = False,
        name: str | None = None,
    ) -> Tensor:
        """A YOLO head: (anchors * (5 + classes), H, W) becomes (H, W, anchors, 5 + classes).

        Each row is a box's centre and size as shares of the network's input, its objectness, and
        class probabilities by "sigmoid", "softmax" or "linear". `anchors` are (width, height) in
        the same shares. `squared` is Darknet's `new_coords`.
        """

        def make() -> ops.DecodeBoxes:
            scale = arguments.real(scale_xy, "scale_xy")
            return ops.DecodeBoxes(arguments.floats(anchors), class_scores, scale, bool(squared))

        return self._add_on_floats(self._name(name, "boxes"), make, x)


def _blocks(x: TensorType, stride: int) -> tuple[int, tuple[int, int, int]]:
    """The stride, and the shape of a map whose blocks have become pixels."""
    step, (height, width) = arguments.integer(stride, "stride"), x.extent
    if len(x.shape) != 3 or step < 1 or height % step or width % step:
        raise ModelError(
            f"its stride {step} must divide the height and width of its input {x.shape}"
        )
    return step, (x.channels * step**2, height // step, width // step)
