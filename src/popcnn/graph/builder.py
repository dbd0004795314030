"""Builds a graph layer by layer, checking each layer as it is added."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from numpy.typing import ArrayLike

from popcnn.errors import ModelError, naming
from popcnn.graph import arguments
from popcnn.graph import operations as ops
from popcnn.graph.arguments import Size
from popcnn.graph.graph import Graph, Node
from popcnn.graph.tensor import FLOAT32, Array, TensorType
from popcnn.graph.weights import Weights
from popcnn.graph.window import Window


@dataclass(frozen=True)
class Tensor:
    """A layer's output, to pass to later layers. Its shape leaves out the batch."""

    name: str
    shape: tuple[int, ...]


class GraphBuilder:
    """Layers that need floats convert bits and integers themselves."""

    def __init__(self) -> None:
        self._inputs: dict[str, TensorType] = {}
        self._nodes: list[Node] = []
        self._types: dict[str, TensorType] = {}
        self._tensors: dict[str, Tensor] = {}

    def input(self, shape: Sequence[int], *, name: str | None = None) -> Tensor:
        """A float32 input of shape (C, H, W) or (C,)."""
        name = self._name(name, "input")
        if name in self._types:
            raise ModelError(f"input {name!r}: an earlier layer has the same name")
        lengths = arguments.integers(shape, "shape")
        if len(lengths) not in (1, 3):
            raise ModelError(
                f"an input's shape is (channels, height, width) or (channels,), not {lengths}"
            )
        self._inputs[name] = self._types[name] = TensorType(FLOAT32, lengths)
        return self._tensor(name)

    def binary_conv(
        self,
        x: Tensor,
        weights: ArrayLike,
        *,
        stride: Size = 1,
        padding: Size = 0,
        pad_value: int = 0,
        dilation: Size = 1,
        groups: int = 1,
        name: str | None = None,
    ) -> Tensor:
        """Convolves with the signs of `weights`, which are (out, in / groups, height, width).

        `padding` is one number, (vertical, horizontal) or (top, left, bottom, right). It holds
        `pad_value`: 0, or for bits also -1 or 1. Bits give exact integer sums, and floats floats.
        """

        def make() -> ops.Conv:
            filters = arguments.filters(weights)
            window = arguments.window(filters.shape[1:3], stride, padding, dilation)
            fill = arguments.integer(pad_value, "pad_value")
            return ops.Conv(
                arguments.signs(filters),
                window,
                arguments.integer(groups, "groups"),
                pad_value=fill,
            )

        return self._add(self._name(name, "conv"), make, x)

    def binary_dense(self, x: Tensor, weights: ArrayLike, *, name: str | None = None) -> Tensor:
        """Multiplies by the signs of `weights`, (out, in). A map is flattened in C, H, W order."""

        def make() -> ops.Conv:
            return ops.Conv(
                arguments.signs(arguments.dense_filters(weights, self._types[x.name])), None
            )

        return self._add(self._name(name, "dense"), make, x)

    def conv(
        self,
        x: Tensor,
        weights: ArrayLike,
        bias: ArrayLike = 0.0,
        *,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        flip: bool = False,
        name: str | None = None,
    ) -> Tensor:
        """Float32 cross-correlation with `weights`, (out, in / groups, height, width), plus `bias`.

        `flip` mirrors the filters on both axes, which makes it a true convolution.
        """

        def make() -> ops.Conv:
            filters = arguments.filters(weights)
            window = arguments.window(filters.shape[1:3], stride, padding, dilation)
            filters = filters[:, ::-1, ::-1] if flip else filters
            return _float_conv(filters, bias, window, arguments.integer(groups, "groups"))

        return self._add_on_floats(self._name(name, "conv"), make, x)

    def depthwise_conv(
        self,
        x: Tensor,
        weights: ArrayLike,
        bias: ArrayLike = 0.0,
        *,
        stride: Size = 1,
        padding: Size | None = None,
        dilation: Size = 1,
        name: str | None = None,
    ) -> Tensor:
        """A filter for each channel: `weights` are (C, height, width) or (C, 1, height, width).

        By default the padding is half the window.
        """

        def make() -> ops.Conv:
            array = arguments.numbers(weights)
            filters = arguments.filters(array[:, None] if array.ndim == 3 else array)
            size = filters.shape[1:3]
            half = [span // 2 for span in arguments.window(size, 1, 0, dilation).span]
            window = arguments.window(size, stride, half if padding is None else padding, dilation)
            return _float_conv(filters, bias, window, x.shape[0])

        return self._add_on_floats(self._name(name, "conv"), make, x)

    def dense(
        self, x: Tensor, weights: ArrayLike, bias: ArrayLike = 0.0, *, name: str | None = None
    ) -> Tensor:
        """Multiplies by float32 `weights`, (out, in). A map is flattened in C, H, W order."""

        def make() -> ops.Conv:
            filters = arguments.dense_filters(weights, self._types[x.name])
            return _float_conv(filters, bias, None, 1)

        return self._add_on_floats(self._name(name, "dense"), make, x)

    def sign(self, x: Tensor, threshold: ArrayLike = 0.0, *, name: str | None = None) -> Tensor:
        """+1 where `x >= threshold`, else -1. There is one threshold, or one a channel."""
        name = self._name(name, "sign")
        return self._add(
            name, lambda: ops.Threshold(arguments.per_channel(threshold, x.shape[0])), x
        )

    def affine(
        self, x: Tensor, scale: ArrayLike = 1.0, bias: ArrayLike = 0.0, *, name: str | None = None
    ) -> Tensor:
        """`x * scale + bias` in float32, such as a batch norm."""

        def make() -> ops.Affine:
            return ops.Affine(*(arguments.per_channel(v, x.shape[0]) for v in (scale, bias)))

        return self._add(self._name(name, "affine"), make, x)

    def add(
        self, x: Tensor, shortcut: Tensor, *, channels: int | None = None, name: str | None = None
    ) -> Tensor:
        """Adds the first `channels` channels of `shortcut` (by default, all) to those of `x`."""

        def make() -> ops.Add:
            return ops.Add(
                shortcut.shape[0] if channels is None else arguments.integer(channels, "channels")
            )

        return self._add(self._name(name, "add"), make, x, shortcut)

    def multiply(self, x: Tensor, factor: Tensor, *, name: str | None = None) -> Tensor:
        """By a tensor of the same shape, or by a gate of shape (C,) or (C, 1, 1)."""
        return self._add_on_floats(
            self._name(name, "multiply"), lambda: ops.Combine("multiply"), x, factor
        )

    def truncate(self, x: Tensor, *, name: str | None = None) -> Tensor:
        """Floats to integers, toward zero."""
        return self._add(self._name(name, "truncate"), ops.Truncate, x)

    def relu(self, x: Tensor, *, name: str | None = None) -> Tensor:
        return self.clip(x, 0.0, name=self._name(name, "relu"))

    def clip(
        self, x: Tensor, low: float = -math.inf, high: float = math.inf, *, name: str | None = None
    ) -> Tensor:
        """Limits values to [low, high]. ReLU6 is `clip(x, 0, 6)`."""

        def make() -> ops.Clip:
            least, most = arguments.real(low, "low"), arguments.real(high, "high")
            return ops.Clip(
                None if least == -math.inf else least, None if most == math.inf else most
            )

        return self._add_on_floats(self._name(name, "clip"), make, x)

    def leaky_relu(self, x: Tensor, slope: ArrayLike = 0.1, *, name: str | None = None) -> Tensor:
        """`x * slope` below 0. With one slope a channel, it is PReLU."""
        name = self._name(name, "leaky")
        return self._add_on_floats(
            name, lambda: ops.Leaky(arguments.per_channel(slope, x.shape[0])), x
        )

    def sigmoid(self, x: Tensor, *, name: str | None = None) -> Tensor:
        return self._activation("sigmoid", x, name)

    def tanh(self, x: Tensor, *, name: str | None = None) -> Tensor:
        return self._activation("tanh", x, name)

    def swish(self, x: Tensor, *, name: str | None = None) -> Tensor:
        """`x * sigmoid(x)`, also called SiLU."""
        return self._activation("swish", x, name)

    def mish(self, x: Tensor, *, name: str | None = None) -> Tensor:
        """`x * tanh(softplus(x))`."""
        return self._activation("mish", x, name)

    def _activation(self, function: str, x: Tensor, name: str | None) -> Tensor:
        return self._add_on_floats(self._name(name, function), lambda: ops.Activation(function), x)

    def max_pool(
        self,
        x: Tensor,
        size: Size,
        *,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        name: str | None = None,
    ) -> Tensor:
        """The maximum of each window. With `ceil_mode`, partial windows at the edge count too."""

        def make() -> ops.MaxPool:
            window, extent = _window(size, stride, padding), self._types[x.name].extent
            window.require_plain()
            return ops.MaxPool(
                arguments.with_partial_windows(window, extent) if ceil_mode else window
            )

        return self._add(self._name(name, "pool"), make, x)

    def mean_pool(
        self,
        x: Tensor,
        size: Size,
        *,
        stride: Size | None = None,
        padding: Size = 0,
        count_padding: bool = True,
        name: str | None = None,
    ) -> Tensor:
        """The mean of each window. Padded cells count as zeros, unless `count_padding` is off."""

        def make() -> ops.MeanPool:
            return ops.MeanPool(_window(size, stride, padding), bool(count_padding))

        return self._add_on_floats(self._name(name, "pool"), make, x)

    def global_pool(self, x: Tensor, *, name: str | None = None) -> Tensor:
        """The mean of each channel, of shape (C, 1, 1)."""
        name = self._name(name, "pool")
        return self._add_on_floats(
            name, lambda: ops.MeanPool(Window(self._types[x.name].extent)), x
        )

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

    def _graph(self, outputs: Sequence[Tensor]) -> Graph:
        if not all(map(self._owns, outputs)):
            raise ModelError("each output must be a tensor that this builder returned")
        return Graph(dict(self._inputs), tuple(self._nodes), tuple(x.name for x in outputs))

    def _add(self, name: str, make: Callable[[], ops.Operation], *operands: Tensor) -> Tensor:
        with naming(f"layer {name!r}"):
            if not all(map(self._owns, operands)):
                raise ModelError("its input must be a tensor that this builder returned")
            node = Node(name, make(), tuple(x.name for x in operands))
        self._types[name] = node.infer(self._types)
        self._nodes.append(node)
        return self._tensor(name)

    def _add_on_floats(
        self, name: str, make: Callable[[], ops.Operation], *operands: Tensor
    ) -> Tensor:
        return self._add(name, make, *map(self._as_floats, operands))

    def _as_floats(self, x: Tensor) -> Tensor:
        if not self._owns(x) or self._types[x.name].format == FLOAT32:
            return x
        return self._add(self._name(None, f"{x.name}.floats"), ops.AsFloat, x)

    def _tensor(self, name: str) -> Tensor:
        return self._tensors.setdefault(name, Tensor(name, self._types[name].shape))

    def _owns(self, x: object) -> bool:
        # By identity: two builders give their layers the same names.
        return isinstance(x, Tensor) and self._tensors.get(x.name) is x

    def _name(self, given: str | None, stem: str) -> str:
        if given is not None:
            return str(given)
        numbered = (f"{stem}{number}" for number in itertools.count(1))
        return next(name for name in numbered if name not in self._types)


def build_graph(builder: GraphBuilder, *outputs: Tensor) -> Graph:
    return builder._graph(outputs)


def _float_conv(filters: Array, bias: ArrayLike, window: Window | None, groups: int) -> ops.Conv:
    weights = Weights.of(arguments.floats(filters))
    return ops.Conv(weights, window, groups, arguments.per_channel(bias, len(filters)))


def _window(size: Size, stride: Size | None, padding: Size) -> Window:
    return arguments.window(size, size if stride is None else stride, padding)


def _blocks(x: TensorType, stride: int) -> tuple[int, tuple[int, int, int]]:
    """The stride, and the shape of a map whose blocks have become pixels."""
    step, (height, width) = arguments.integer(stride, "stride"), x.extent
    if len(x.shape) != 3 or step < 1 or height % step or width % step:
        raise ModelError(
            f"its stride {step} must divide the height and width of its input {x.shape}"
        )
    return step, (x.channels * step**2, height // step, width // step)
