"""How a picture's pixels become a network's input."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from popcnn.errors import ModelError
from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import Normalize
from popcnn.graph.tensor import Kind, TensorType

RESIZES = ("stretch", "crop")


@dataclass(frozen=True)
class Preprocessing:
    """`(pixel - mean) * scale`, each with one value or one a channel.

    `resize` says how a picture file of another size is fitted: "stretch", "crop" (the short side
    is fitted and the centre kept), or None, which makes such a picture an error.
    """

    mean: tuple[float, ...]
    scale: tuple[float, ...]
    resize: str | None = None

    def __post_init__(self) -> None:
        if self.resize is not None and self.resize not in RESIZES:
            raise ModelError(f"resize is {' or '.join(map(repr, RESIZES))}, not {self.resize!r}")

    def prepend_to(self, graph: Graph) -> Graph:
        """The graph that takes pixels. In memory they are NHWC; in the graph, NCHW like any map."""
        (name, floats), *others = graph.inputs.items()
        if others or len(floats.shape) != 3:
            raise ModelError("preprocessing needs a model with one input of shape (C, H, W)")
        for what, values in (("mean", self.mean), ("scale", self.scale)):
            if len(values) not in (1, floats.channels):
                raise ModelError(
                    f"{what} has {len(values)} values, but the input has {floats.channels} "
                    f"channels. Give one value, or one a channel"
                )
        with np.errstate(over="ignore"):
            mean, scale = (
                np.full(floats.channels, values, np.float32) for values in (self.mean, self.scale)
            )
        pixels = graph.unused_name("pixels")
        normalize = Node(name, Normalize(mean, scale), (pixels,))
        inputs = {pixels: TensorType(Kind.PIXELS, floats.shape)}
        return Graph(inputs, (normalize, *graph.nodes), graph.outputs)
