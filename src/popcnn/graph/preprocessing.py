"""How an image's pixels become a network's input, even one that is (H, W, C), as Keras's are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from popcnn.errors import ModelError
from popcnn.graph.arguments import real
from popcnn.graph.graph import Graph, Node, unused_name
from popcnn.graph.operations import Conv, Normalize, Rearrange
from popcnn.graph.rewriter import Rewriter
from popcnn.graph.tensor import LARGEST_FLOAT, UINT8, TensorType

LETTERBOXES = ("letterbox", "rounded_letterbox", "corner_letterbox")
RESIZES = ("stretch", "crop", *LETTERBOXES, "darknet_crop")
ANTIALIASED = ("antialiased", "bicubic")  # Pillow's, which widen their filter to shrink an image
INTERPOLATIONS = (*ANTIALIASED, "half_pixel", "align_corners", "asymmetric")
DEFAULT_SCALE = 1 / 255
DEFAULT_FILL = 127.5

_MOST_COLOURS = 4
_LEAST_CROP_FRACTION = 0.01


@dataclass(frozen=True)
class Preprocessing:
    """`(pixel - mean) * scale`, each with one value or one a channel.

    `resize` says how an image of another size is fitted: "stretch", "crop" (the short side is
    fitted and the centre kept), "letterbox" (the long side is fitted, between grey bars), or None,
    which makes such an image an error. "darknet_crop" scales the short side of every image to the
    input's width, and keeps the centre. "rounded_letterbox" is Ultralytics' letterbox, and
    "corner_letterbox" is YOLOX's. `mean` and `scale` are in RGB order, even with `bgr`.

    With a `crop_fraction`, "crop" and "stretch" fit every image to the input's size divided by it,
    and keep the centre. Sizes are then rounded as by torchvision's `Resize` and `CenterCrop`.
    """

    mean: tuple[float, ...]
    scale: tuple[float, ...]
    resize: str | None = None
    interpolation: str = "antialiased"
    bgr: bool = False  # whether the network wants blue first
    fill: float = DEFAULT_FILL  # the grey of a letterbox's bars, as a pixel
    crop_fraction: float | None = None

    def __post_init__(self) -> None:
        if self.resize is not None and self.resize not in RESIZES:
            raise ModelError(f"resize is {' or '.join(map(repr, RESIZES))}, not {self.resize!r}")
        if self.interpolation not in INTERPOLATIONS:
            raise ModelError(
                f"interpolation is one of {', '.join(INTERPOLATIONS)}, not {self.interpolation!r}"
            )
        if self.resize == "darknet_crop" and self.interpolation in ANTIALIASED:
            raise ModelError(
                f"the resize darknet_crop is bilinear, and cannot be {self.interpolation}. Use the "
                "interpolation align_corners, or the resize crop"
            )
        if (fraction := self.crop_fraction) is not None:
            if not _LEAST_CROP_FRACTION <= fraction <= 1:
                raise ModelError(
                    f"a crop fraction is from {_LEAST_CROP_FRACTION} to 1, such as 0.875, "
                    f"not {fraction}"
                )
            if self.resize not in ("crop", "stretch"):
                raise ModelError(
                    f"a crop fraction needs the resize crop or stretch, not {self.resize}. "
                    f"Choose one of those, or give no crop fraction"
                )
        if not 0 <= self.fill <= 255:
            raise ModelError(f"fill is a pixel's value, from 0 to 255, not {self.fill}")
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
        fill: float = DEFAULT_FILL,
        crop_fraction: float | None = None,
    ) -> Preprocessing:
        """From values as people give them."""
        fit = None if resize is None else str(resize).strip().lower()
        blend = str(interpolation).strip().lower().replace("-", "_")
        if bgr not in (False, True):
            raise ModelError(f"bgr is True or False, not {bgr!r}")
        grey = real(fill, "fill")
        fraction = None if crop_fraction is None else real(crop_fraction, "crop_fraction")
        means, scales = _floats(mean, "mean"), _floats(scale, "scale")
        return cls(means, scales, fit, blend, bool(bgr), grey, fraction)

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
        return Normalize.of(self.mean, self.scale, channels)

    def prepend_to(self, graph: Graph) -> Graph:
        """The graph that takes pixels. In memory they are NHWC; in the graph, NCHW like any map."""
        normalize = self.normalize(list(graph.inputs.values()))
        ((name, floats),) = graph.inputs.items()
        pixels = unused_name("pixels", graph.types)
        inputs = {pixels: TensorType(UINT8, floats.shape)}
        nodes = (_reading_rgb(graph, name) if self.bgr else graph).nodes
        return Graph(inputs, (Node(name, normalize, (pixels,)), *nodes), graph.outputs)


def _reading_rgb(graph: Graph, source: str) -> Graph:
    """A BGR network, for an RGB `source`. Convolutions just reverse their filters."""
    rewriter, shape = Rewriter(graph), graph.types[source].shape
    plane = math.prod(shape[1:])
    mirrored = rewriter.add("bgr", Rearrange(shape, (3, plane), (-plane, 1), 2 * plane), source)
    for node in graph.readers[source]:
        if isinstance(conv := node.operation, Conv) and conv.groups == 1:
            weights = conv.weights.rearranged(lambda filters: filters[..., ::-1])
            rewriter.define(node.name, replace(conv, weights=weights), source)
        else:
            operands = (mirrored if name == source else name for name in node.operands)
            rewriter.define(node.name, node.operation, *operands)
    return rewriter.finish()


def _floats(values: ArrayLike, what: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, np.asarray(values, np.float64).reshape(-1)))
    except (OverflowError, TypeError, ValueError):
        raise ModelError(f"{what} is one number, or one a channel, not {values!r}") from None


def inputs_transposed_late(graph: Graph) -> frozenset[str]:
    """The inputs whose channels are put first only after other steps, pads or slices."""
    origins = {name: name for name in graph.inputs}
    late = set()
    for node in graph.nodes:
        name = node.operands[0]
        if name not in origins:
            continue
        source, result = graph.types[name].shape, graph.types[node.name].shape
        if _puts_channels_first(graph, node):
            if name not in graph.inputs or graph.only_reader(name) is not node:
                late.add(origins[name])
        elif len(source) == len(result) and source[-1] == result[-1] and not _has_window(node):
            origins[node.name] = origins[name]
    return frozenset(late)


def with_channels_first(graph: Graph) -> Graph | None:
    """The graph that takes (C, H, W), if this one begins by transposing its input to that."""
    name, *others = graph.inputs
    transpose = graph.only_reader(name)
    if (
        others
        or transpose is None
        or not _puts_channels_first(graph, transpose)
        or transpose.name in graph.outputs
    ):
        return None
    height, _, colours = graph.inputs[name].shape
    if not colours <= _MOST_COLOURS < height:
        return None
    rewriter = Rewriter(graph)
    rewriter.define_input(name, graph.types[transpose.name])
    rewriter.redirect(transpose.name, name)
    return rewriter.finish()


def _puts_channels_first(graph: Graph, node: Node) -> bool:
    """Whether it makes (C, H, W) of (H, W, C)."""
    source, move = graph.types[node.operands[0]], node.operation
    if len(source.shape) != 3 or not isinstance(move, Rearrange):
        return False
    height, width, channels = source.shape
    runs = ((channels, height * width), (1, channels)) if channels > 1 else ((source.size,), (1,))
    is_whole = move.shape == (channels, height, width) and not move.offset
    return is_whole and (move.lengths, move.strides) == runs


def _has_window(node: Node) -> bool:
    """Such a layer has taken the first axis for the channels."""
    return getattr(node.operation, "window", None) is not None
