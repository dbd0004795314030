"""Builds a graph layer by layer, checking each layer as it is added."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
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
        self._taken: Counter[str] = Counter()  # for a stem, the numbers up to this are in use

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
        with self._layer(name, "conv", x) as add:
            filters = arguments.filters(weights)
            window = arguments.window(filters.shape[1:3], stride, padding, dilation)
            fill = arguments.integer(pad_value, "pad_value")
            groups = arguments.integer(groups, "groups")
            return add(ops.Conv(arguments.signs(filters), window, groups, pad_value=fill))

    def binary_dense(self, x: Tensor, weights: ArrayLike, *, name: str | None = None) -> Tensor:
        """Multiplies by the signs of `weights`, (out, in). A map is flattened in C, H, W order."""
        with self._layer(name, "dense", x) as add:
            filters = arguments.dense_filters(weights, self._types[x.name])
            return add(ops.Conv(arguments.signs(filters), None))

    def integer_conv(
        self,
        x: Tensor,
        weights: ArrayLike,
        *,
        zero: int = 0,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        name: str | None = None,
    ) -> Tensor:
        """Convolves `x - zero` with whole `weights`, which are stored at their own width.

        Levels and bits give exact integer sums, and floats floats. The padding adds nothing.
        """
        with self._layer(name, "conv", x) as add:
            filters = arguments.filters(weights)
            window = arguments.window(filters.shape[1:3], stride, padding, dilation)
            groups, zero = arguments.integer(groups, "groups"), self._zero_point(x, zero)
            return add(ops.Conv(arguments.whole(filters), window, groups, zero=zero))

    def integer_dense(
        self, x: Tensor, weights: ArrayLike, *, zero: int = 0, name: str | None = None
    ) -> Tensor:
        """Multiplies `x - zero` by whole `weights`, (out, in). A map is in C, H, W order."""
        with self._layer(name, "dense", x) as add:
            filters = arguments.dense_filters(weights, self._types[x.name])
            return add(ops.Conv(arguments.whole(filters), None, zero=self._zero_point(x, zero)))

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
        with self._layer(name, "conv", x, on_floats=True) as add:
            filters = arguments.filters(weights)
            window = arguments.window(filters.shape[1:3], stride, padding, dilation)
            filters = filters[:, ::-1, ::-1] if flip else filters
            return add(_float_conv(filters, bias, window, arguments.integer(groups, "groups")))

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
        with self._layer(name, "conv", x, on_floats=True) as add:
            array = arguments.numbers(weights)
            filters = arguments.filters(array[:, None] if array.ndim == 3 else array)
            size = filters.shape[1:3]
            half = [span // 2 for span in arguments.window(size, 1, 0, dilation).span]
            window = arguments.window(size, stride, half if padding is None else padding, dilation)
            return add(_float_conv(filters, bias, window, x.shape[0]))

    def dense(
        self, x: Tensor, weights: ArrayLike, bias: ArrayLike = 0.0, *, name: str | None = None
    ) -> Tensor:
        """Multiplies by float32 `weights`, (out, in). A map is flattened in C, H, W order."""
        with self._layer(name, "dense", x, on_floats=True) as add:
            filters = arguments.dense_filters(weights, self._types[x.name])
            return add(_float_conv(filters, bias, None, 1))

    def sign(self, x: Tensor, threshold: ArrayLike = 0.0, *, name: str | None = None) -> Tensor:
        """+1 where `x >= threshold`, else -1. There is one threshold, or one a channel."""
        with self._layer(name, "sign", x) as add:
            return add(ops.Threshold(arguments.per_channel(threshold, x.shape[0])))

    def quantize(
        self,
        x: Tensor,
        factor: float = 1.0,
        *,
        zero: int = 0,
        high: int = 255,
        name: str | None = None,
    ) -> Tensor:
        """The levels `clip(round(x * factor) + zero, 0, high)`. Ties go to even."""
        with self._layer(name, "quantize", x, on_floats=True) as add:
            high = arguments.integer(high, "high")
            return add(ops.Quantize(arguments.real(factor, "factor"), _level(zero, high), high))

    def multi_threshold(
        self, x: Tensor, thresholds: ArrayLike, *, name: str | None = None
    ) -> Tensor:
        """The level is how many `thresholds` `x` reaches. They are (n,) or (channels, n)."""
        name = self._name(name, "thresholds")
        with self._layer(None, f"{name}.count", x) as add:
            table = np.atleast_2d(arguments.floats(thresholds)).T
            table = table.repeat(x.shape[0], axis=-1) if table.shape[-1] == 1 else table
            count = add(ops.MultiThreshold(np.ascontiguousarray(table)))
        return self.quantize(count, high=len(table), name=name)

    def affine(
        self, x: Tensor, scale: ArrayLike = 1.0, bias: ArrayLike = 0.0, *, name: str | None = None
    ) -> Tensor:
        """`x * scale + bias` in float32, such as a batch norm."""
        with self._layer(name, "affine", x) as add:
            return add(ops.Affine(*(arguments.per_channel(v, x.shape[0]) for v in (scale, bias))))

    def add(
        self, x: Tensor, shortcut: Tensor, *, channels: int | None = None, name: str | None = None
    ) -> Tensor:
        """Adds the first `channels` channels of `shortcut` (by default, all) to those of `x`."""
        with self._layer(name, "add", x, shortcut) as add:
            channels = shortcut.shape[0] if channels is None else channels
            return add(ops.Add(arguments.integer(channels, "channels")))

    def multiply(self, x: Tensor, factor: Tensor, *, name: str | None = None) -> Tensor:
        """By a tensor of the same shape, or by a gate of shape (C,) or (C, 1, 1)."""
        with self._layer(name, "multiply", x, factor, on_floats=True) as add:
            return add(ops.Combine("multiply"))

    def truncate(self, x: Tensor, *, name: str | None = None) -> Tensor:
        """Floats to integers, toward zero."""
        with self._layer(name, "truncate", x) as add:
            return add(ops.Truncate())

    def relu(self, x: Tensor, *, name: str | None = None) -> Tensor:
        return self.clip(x, 0.0, name=self._name(name, "relu"))

    def clip(
        self, x: Tensor, low: float = -math.inf, high: float = math.inf, *, name: str | None = None
    ) -> Tensor:
        """Limits values to [low, high]. ReLU6 is `clip(x, 0, 6)`."""
        with self._layer(name, "clip", x, on_floats=True) as add:
            return add(ops.Clip.between(arguments.real(low, "low"), arguments.real(high, "high")))

    def leaky_relu(self, x: Tensor, slope: ArrayLike = 0.1, *, name: str | None = None) -> Tensor:
        """`x * slope` below 0. With one slope a channel, it is PReLU."""
        with self._layer(name, "leaky", x, on_floats=True) as add:
            return add(ops.Leaky(arguments.per_channel(slope, x.shape[0])))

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
        with self._layer(name, function, x, on_floats=True) as add:
            return add(ops.Activation(function))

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
        with self._layer(name, "pool", x) as add:
            window = _pool_window(size, stride, padding)
            if ceil_mode:
                window.require_overlap()  # of the padding as it was given
                window = window.with_partial_windows(self._types[x.name].extent)
            return add(ops.MaxPool(window))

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
        with self._layer(name, "pool", x, on_floats=True) as add:
            return add(ops.MeanPool(_pool_window(size, stride, padding), bool(count_padding)))

    def global_pool(self, x: Tensor, *, name: str | None = None) -> Tensor:
        """The mean of each channel, of shape (C, 1, 1)."""
        with self._layer(name, "pool", x, on_floats=True) as add:
            return add(ops.MeanPool(Window(self._types[x.name].extent)))

    def concatenate(self, *tensors: Tensor, name: str | None = None) -> Tensor:
        """Joins tensors along their channels."""
        with self._moving(name, "concatenate", *tensors) as add:
            if not tensors:
                raise ModelError("it needs at least one tensor to join")
            return add(ops.Concatenate())

    def slice(self, x: Tensor, start: int, stop: int, *, name: str | None = None) -> Tensor:
        """Channels `start` up to, but not including, `stop`."""
        with self._moving(name, "slice", x) as add:
            start, stop = arguments.integer(start, "start"), arguments.integer(stop, "stop")
            return add(ops.Slice(start, stop))

    def upsample(self, x: Tensor, factor: Size = 2, *, name: str | None = None) -> Tensor:
        """Repeats each pixel `factor` times down and across."""
        with self._moving(name, "upsample", x) as add:
            return add(ops.Upsample(arguments.pair(factor, "factor")))

    def reshape(self, x: Tensor, shape: Size, *, name: str | None = None) -> Tensor:
        """The same values, in C, H, W order, as another shape."""
        with self._moving(name, "reshape", x) as add:
            lengths = arguments.integers(shape, "shape")
            if math.prod(lengths) != math.prod(x.shape):
                raise ModelError(f"a tensor of shape {x.shape} cannot take the shape {lengths}")
            return add(ops.Rearrange.reshaping(lengths))

    def space_to_depth(self, x: Tensor, stride: int = 2, *, name: str | None = None) -> Tensor:
        """Moves each block of pixels into channels, in the order (row, column, channel)."""
        with self._moving(name, "space_to_depth", x) as add:
            step, (channels, height, width) = _blocks(self._types[x.name], stride)
            view = (channels // step**2, height, step, width, step)
            return add(ops.Rearrange.transposing(view, (2, 4, 0, 1, 3), (channels, height, width)))

    def reorg(self, x: Tensor, stride: int = 2, *, name: str | None = None) -> Tensor:
        """YOLOv2's passthrough layer. It has `space_to_depth`'s shape, but Darknet's own order."""
        with self._moving(name, "reorg", x) as add:
            step, shape = _blocks(self._types[x.name], stride)
            channels, height, width = x.shape
            if channels % step**2:
                raise ModelError(f"its {channels} input channels must be a multiple of {step**2}")
            view = (channels // step**2, height, step, width, step)
            return add(ops.Rearrange.transposing(view, (2, 4, 0, 1, 3), shape))

    def softmax(self, x: Tensor, *, name: str | None = None) -> Tensor:
        """Over the channels of each pixel."""
        with self._layer(name, "softmax", x, on_floats=True) as add:
            return add(ops.Softmax())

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
        with self._layer(name, "boxes", x, on_floats=True) as add:
            scale, sizes = arguments.real(scale_xy, "scale_xy"), arguments.floats(anchors)
            return add(ops.DecodeBoxes(sizes, class_scores, scale, bool(squared)))

    @contextlib.contextmanager
    def _layer(
        self, name: str | None, stem: str, *operands: Tensor, on_floats: bool = False
    ) -> Iterator[Callable[[ops.Operation], Tensor]]:
        """Gives the function that adds the layer's operation. Errors in the block name the layer.

        With `on_floats`, operands of bits or integers are converted first.
        """
        name = self._name(name, stem)

        def add(operation: ops.Operation) -> Tensor:
            sources = tuple(self._as_floats(x).name if on_floats else x.name for x in operands)
            if name in self._types:
                raise ModelError("an earlier layer has the same name. Rename one of them")
            self._types[name] = operation.infer([self._types[source] for source in sources])
            self._nodes.append(Node(name, operation, sources))
            return self._tensor(name)

        with naming(f"layer {name!r}"):
            if not all(map(self._owns, operands)):
                raise ModelError("its input must be a tensor that this builder returned")
            yield add

    def _as_floats(self, x: Tensor) -> Tensor:
        if self._types[x.name].format == FLOAT32:
            return x
        with self._layer(None, f"{x.name}.floats", x) as add:
            return add(ops.AsFloat())

    def _zero_point(self, x: Tensor, zero: int) -> int:
        format = self._types[x.name].format
        return _level(zero, format.high if format.is_unsigned else 0)

    def _moving(
        self, name: str | None, stem: str, *operands: Tensor
    ) -> contextlib.AbstractContextManager[Callable[[ops.Operation], Tensor]]:
        """For a layer that only moves values. Levels stay levels, and all else becomes floats."""
        levels = all(self._owns(x) and self._types[x.name].format.is_unsigned for x in operands)
        return self._layer(name, stem, *operands, on_floats=not levels)

    def _tensor(self, name: str) -> Tensor:
        return self._tensors.setdefault(name, Tensor(name, self._types[name].shape))

    def _owns(self, x: object) -> bool:
        # By identity: two builders give their layers the same names.
        return isinstance(x, Tensor) and self._tensors.get(x.name) is x

    def _name(self, given: str | None, stem: str) -> str:
        if given is not None:
            return str(given)
        while (name := f"{stem}{self._taken[stem] + 1}") in self._types:
            self._taken[stem] += 1
        return name


# These two are not methods, since the public `Builder` would inherit them.


def add_operation(
    builder: GraphBuilder, name: str, operation: ops.Operation, *operands: Tensor
) -> Tensor:
    """Adds a layer for which the builder has no method."""
    with builder._layer(name, "", *operands) as add:
        return add(operation)


def build_graph(builder: GraphBuilder, *outputs: Tensor) -> Graph:
    if not all(map(builder._owns, outputs)):
        raise ModelError("each output must be a tensor that this builder returned")
    return Graph(dict(builder._inputs), tuple(builder._nodes), tuple(x.name for x in outputs))


def _float_conv(filters: Array, bias: ArrayLike, window: Window | None, groups: int) -> ops.Conv:
    weights = Weights.of(arguments.floats(filters))
    return ops.Conv(weights, window, groups, arguments.per_channel(bias, len(filters)))


def _level(zero: int, high: int) -> int:
    if not 0 <= (zero := arguments.integer(zero, "zero")) <= high:
        raise ModelError(f"its zero point must be one of the levels, 0 to {high}, not {zero}")
    return zero


def _pool_window(size: Size, stride: Size | None, padding: Size) -> Window:
    return arguments.window(size, size if stride is None else stride, padding)


def _blocks(x: TensorType, stride: int) -> tuple[int, tuple[int, int, int]]:
    """The stride, and the shape of a map whose blocks have become pixels."""
    step, (height, width) = arguments.integer(stride, "stride"), x.extent
    if len(x.shape) != 3 or step < 1 or height % step or width % step:
        raise ModelError(
            f"its stride {step} must divide the height and width of its input {x.shape}"
        )
    return step, (x.channels * step**2, height // step, width // step)
