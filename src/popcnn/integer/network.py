"""The public builder of a network, and the named networks that are built with it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from popcnn.errors import InputError, ModelError, naming
from popcnn.graph import arguments
from popcnn.graph.arguments import Size
from popcnn.graph.images import MAX_CHANNELS
from popcnn.graph.window import Window
from popcnn.integer import layers
from popcnn.integer.layers import Conv, Layer, Windowed
from popcnn.integer.numbers import MAX_TERMS
from popcnn.integer.program.kernel import padded

MAX_LAYERS = 4096
MAX_SIDE = 4096
MAX_WEIGHTS = 2**28  # of one layer, with the padding of its channels
# A pool's kernel has instructions for each position that it reads, so its window is limited.
MAX_POOL_TAPS = 64
MAX_MEAN_SIDE = 256

_Windowed = TypeVar("_Windowed", bound=Windowed)


class Network:
    """Layers for integer training. Each method adds one, and returns it for later ones to read.

    `input_shape` is (C, H, W). The last layer gives the logits of the softmax cross-entropy.
    """

    def __init__(self, input_shape: Sequence[int]) -> None:
        shape = arguments.integers(input_shape, "the input shape")
        if len(shape) != 3 or min(shape) < 1 or shape[0] > MAX_CHANNELS or max(shape) > MAX_SIDE:
            raise ModelError(
                f"the input shape is 1 to {MAX_CHANNELS} channels, then a height and a width of "
                f"1 to {MAX_SIDE:,}, not {shape}"
            )
        self.input: Layer = layers.Input(0, (), (shape[1], shape[2], shape[0]))
        self._layers: list[Layer] = [self.input]

    @property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(self._layers)

    def conv(
        self, x: Layer, channels: int, size: Size = 3, stride: Size = 1, padding: Size = 0
    ) -> Layer:
        """It has no bias: follow it with `scale`, or with `batch_norm` and `scale`."""
        with self._adding(Conv, x):
            return self._convolution(Conv, x, channels, arguments.window(size, stride, padding))

    def dense(self, x: Layer, channels: int) -> Layer:
        """It has a bias, and reads the whole of a map."""
        with self._adding(layers.Dense, x):
            return self._convolution(layers.Dense, x, channels, Window(x.extent))

    def batch_norm(self, x: Layer) -> Layer:
        """It has no parameters: `scale` adds them."""
        return self._same_shape(layers.BatchNorm, x)

    def scale(self, x: Layer) -> Layer:
        """A factor and a bias for each channel."""
        return self._same_shape(layers.Scale, x)

    def relu(self, x: Layer) -> Layer:
        return self._same_shape(layers.Relu, x)

    def add(self, a: Layer, b: Layer) -> Layer:
        return self._same_shape(layers.Add, a, b)

    def max_pool(
        self, x: Layer, size: Size = 2, stride: Size | None = None, padding: Size = 0
    ) -> Layer:
        """The stride is the size, unless it is given."""
        with self._adding(layers.MaxPool, x):
            window = arguments.window(size, size if stride is None else stride, padding)
            if window.taps > MAX_POOL_TAPS:
                raise ModelError(f"its window has over {MAX_POOL_TAPS} positions. Use two pools")
            return self._append(self._windowed(layers.MaxPool, x, x.channels, window))

    def mean_pool(self, x: Layer, size: Size | None = None, stride: Size | None = None) -> Layer:
        """Over the whole map, unless a size is given."""
        with self._adding(layers.MeanPool, x):
            size = x.extent if size is None else size
            window = arguments.window(size, size if stride is None else stride, 0)
            layer = self._windowed(layers.MeanPool, x, x.channels, window)
            if max(window.size) > MAX_MEAN_SIDE or math.prod(layer.overlap) > MAX_POOL_TAPS:
                raise ModelError(
                    f"its window is over {MAX_MEAN_SIDE} long, or over {MAX_POOL_TAPS} of its "
                    f"windows overlap. Use two pools"
                )
            return self._append(layer)

    def _convolution(self, kind: type[Conv], x: Layer, channels: int, window: Window) -> Layer:
        count = arguments.integer(channels, "channels")
        if count < 1:
            raise ModelError(f"it needs at least one channel, not {count}")
        layer = self._windowed(kind, x, count, window)
        if (terms := max(layer.fan_in, layer.fan_out)) > MAX_TERMS:
            raise ModelError(
                f"its sums of {terms:,} terms could overflow 32 bits, which hold {MAX_TERMS:,}. "
                f"Use fewer channels, a smaller window, or a pool before it"
            )
        if padded(count) * window.taps * padded(x.channels) > MAX_WEIGHTS:
            raise ModelError(f"it has over {MAX_WEIGHTS:,} weights. Use fewer channels")
        return self._append(layer)

    def _windowed(self, kind: type[_Windowed], x: Layer, count: int, window: Window) -> _Windowed:
        window.require_overlap()
        return kind(len(self._layers), (x,), (*window.output_extent(x.extent), count), window)

    def _same_shape(self, kind: type[Layer], *inputs: Layer) -> Layer:
        with self._adding(kind, *inputs):
            if len(shapes := {x.shape for x in inputs}) > 1:
                raise ModelError(
                    f"its inputs' shapes differ: (H, W, C) are {sorted(shapes)}. "
                    f"Project one with a 1x1 convolution"
                )
            return self._append(kind(len(self._layers), inputs, inputs[0].shape))

    def _append(self, layer: Layer) -> Layer:
        self._layers.append(layer)
        return layer

    @contextmanager
    def _adding(self, kind: type[Layer], *inputs: Layer) -> Iterator[None]:
        with naming(f"layer {len(self._layers)} ({kind.__name__})"):
            if len(self._layers) > MAX_LAYERS:
                raise ModelError(f"a network has at most {MAX_LAYERS:,} layers")
            if not all(isinstance(x, Layer) and x in self._layers for x in inputs):
                raise ModelError("it must read this network's `input`, or one of its layers")
            yield


def build(name: str, classes: int, input_shape: Sequence[int]) -> Network:
    """`mlp`, `lenet`, `resnet8` or `resnet20`, for images of (C, H, W)."""
    net = Network(input_shape)
    net.dense(_FEATURES[require_known(name)](net), classes)
    return net


def require_known(name: str) -> str:
    """Returns the name as `NAMES` has it."""
    if (known := str(name).strip().lower()) not in _FEATURES:
        raise InputError(f"unknown integer network {name!r}. Use {', '.join(NAMES)}")
    return known


def _mlp(net: Network) -> Layer:
    x = net.input
    for _ in range(2):
        x = net.relu(_normalised(net, net.dense(x, 256)))
    return x


def _lenet(net: Network) -> Layer:
    x = net.input
    for channels in (6, 16):
        x = net.max_pool(net.relu(_normalised(net, net.conv(x, channels, 5, padding=2))))
    for channels in (120, 84):
        x = net.relu(_normalised(net, net.dense(x, channels)))
    return x


def _resnet(net: Network, blocks: int) -> Layer:
    x = net.relu(_normalised(net, net.conv(net.input, 16, padding=1)))
    for channels in (16, 32, 64):
        for _ in range(blocks):
            x = _residual_block(net, x, channels)
    return net.mean_pool(x)


def _residual_block(net: Network, x: Layer, channels: int) -> Layer:
    widens = channels != x.channels
    shortcut = _normalised(net, net.conv(x, channels, 1, stride=2)) if widens else x
    y = net.relu(_normalised(net, net.conv(x, channels, stride=2 if widens else 1, padding=1)))
    return net.relu(net.add(_normalised(net, net.conv(y, channels, padding=1)), shortcut))


def _normalised(net: Network, x: Layer) -> Layer:
    return net.scale(net.batch_norm(x))


# Each adds all layers but the last, a dense one.
_FEATURES: dict[str, Callable[[Network], Layer]] = {
    "mlp": _mlp,
    "lenet": _lenet,
    "resnet8": functools.partial(_resnet, blocks=1),
    "resnet20": functools.partial(_resnet, blocks=3),
}
NAMES = tuple(_FEATURES)
