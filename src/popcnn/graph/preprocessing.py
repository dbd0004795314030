"""How an image's pixels become a network's input."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from popcnn.errors import ModelError
from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import Conv, Normalize, Rearrange
from popcnn.graph.tensor import LARGEST_FLOAT, UINT8, TensorType

RESIZES = ("stretch", "crop", "letterbox", "darknet_crop")
INTERPOLATIONS = ("antialiased", "half_pixel", "align_corners", "asymmetric")
DEFAULT_SCALE = 1 / 255


@dataclass(frozen=True)
class Preprocessing:
    """`(pixel - mean) * scale`, each with one value or one a channel.

    `resize` says how an image of another size is fitted: "stretch", "crop" (the short side is
    fitted and the centre kept), "letterbox" (the long side is fitted, between grey bars), or None,
    which makes such an image an error. "darknet_crop" scales the short side of every image to the
    input's width, and keeps the centre. `mean` and `scale` are in RGB order, even with `bgr`.
    """

    mean: tuple[float, ...]
    scale: tuple[float, ...]
    resize: str | None = None
    interpolation: str = "antialiased"
    bgr: bool = False  # whether the network wants blue first

    def __post_init__(self) -> None:
        if self.resize is not None and self.resize not in RESIZES:
            raise ModelError(f"resize is {' or '.join(map(repr, RESIZES))}, not {self.resize!r}")
        if self.interpolation not in INTERPOLATIONS:
            raise ModelError(
                f"interpolation is one of {', '.join(INTERPOLATIONS)}, not {self.interpolation!r}"
            )
        if (self.resize, self.interpolation) == ("darknet_crop", "antialiased"):
            raise ModelError(
                "the resize darknet_crop is bilinear, and cannot be antialiased. Use the "
                "interpolation align_corners, or the resize crop"
            )
        for what, values in (("mean", self.mean), ("scale", self.scale)):
            if not all(abs(value) <= LARGEST_FLOAT for value in values):
                raise ModelError(f"{what} must be finite in float32, not {values}")

    @classmethod
    def from_arguments(
        cls,
        mean: ArrayLike = 0.0,
        scale: ArrayLike = DEFAULT_SCALE,
        resize: str | None = None,
        interpolation: str = "antialiased",
        bgr: bool = False,
    ) -> Preprocessing:
        """From values as people give them."""
        fit = None if resize is None else str(resize).strip().lower()
        blend = str(interpolation).strip().lower().replace("-", "_")
        if bgr not in (False, True):
            raise ModelError(f"bgr is True or False, not {bgr!r}")
        return cls(_floats(mean, "mean"), _floats(scale, "scale"), fit, blend, bool(bgr))

    def normalize(self, inputs: Sequence[TensorType]) -> Normalize:
        """The operation for a model with these inputs; a `ModelError` if they do not suit."""
        if len(inputs) != 1 or len(inputs[0].shape) != 3:
            raise ModelError("preprocessing needs a model with one input of shape (C, H, W)")
        channels = inputs[0].channels
        if self.bgr and channels != 3:
            raise ModelError(f"bgr needs a model with 3 input channels, and this has {channels}")
        for what, values in (("mean", self.mean), ("scale", self.scale)):
            if len(values) not in (1, channels):
                raise ModelError(
                    f"{what} has {len(values)} values, but the input has {channels} "
                    f"channels. Give one value, or one a channel"
                )
        return Normalize(
            np.full(channels, self.mean, np.float32), np.full(channels, self.scale, np.float32)
        )

    def prepend_to(self, graph: Graph) -> Graph:
        """The graph that takes pixels. In memory they are NHWC; in the graph, NCHW like any map."""
        normalize = self.normalize(list(graph.inputs.values()))
        ((name, floats),) = graph.inputs.items()
        pixels = graph.unused_name("pixels")
        inputs = {pixels: TensorType(UINT8, floats.shape)}
        nodes = _reading_rgb(graph, name) if self.bgr else graph.nodes
        return Graph(inputs, (Node(name, normalize, (pixels,)), *nodes), graph.outputs)


def _reading_rgb(graph: Graph, source: str) -> Iterator[Node]:
    """The nodes of a BGR network, for an RGB `source`. Convolutions just reverse their filters."""
    shape, mirrored = graph.types[source].shape, graph.unused_name("bgr")
    plane = math.prod(shape[1:])
    mirror = Rearrange(shape, (3, plane), (-plane, 1), 2 * plane)
    pending = [Node(mirrored, mirror, (source,))]
    for node in graph.nodes:
        operation = node.operation
        if source not in node.operands:
            yield node
        elif isinstance(operation, Conv) and operation.groups == 1:
            weights = operation.weights.rearranged(lambda filters: filters[..., ::-1])
            yield replace(node, operation=replace(operation, weights=weights))
        else:
            yield from pending
            pending = []
            operands = tuple(mirrored if name == source else name for name in node.operands)
            yield replace(node, operands=operands)


def _floats(values: ArrayLike, what: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, np.asarray(values, np.float64).reshape(-1)))
    except (OverflowError, TypeError, ValueError):
        raise ModelError(f"{what} is one number, or one a channel, not {values!r}") from None
