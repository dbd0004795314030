"""The networks of the few-bit benchmarks, with seeded weights, at any pair of widths.

Each layer is a convolution, a batch norm and a quantizer that starts at 0, which is also the ReLU.
The first and the last layer of the whole network have int8 weights, as trained networks do.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

import popcnn
from popcnn.graph import arguments
from popcnn.graph import operations as ops
from popcnn.graph.builder import Tensor, add_operation
from popcnn.graph.tensor import BINARY, INT8, TERNARY, Format
from popcnn.graph.weights import Weights


class Widths(NamedTuple):
    weights: Format
    activation_bits: int


WIDTHS = {
    "W1A2": Widths(BINARY, 2),
    "W1A3": Widths(BINARY, 3),
    "W1A4": Widths(BINARY, 4),
    "ternary A2": Widths(TERNARY, 2),
    "ternary A4": Widths(TERNARY, 4),
    "W2A2": Widths(Format(-2, 1), 2),
    "W2A4": Widths(Format(-2, 1), 4),
    "W3A3": Widths(Format(-4, 3), 3),
    "W4A4": Widths(Format(-8, 7), 4),
    "int8": Widths(INT8, 8),
}
# The channels and the map's side of ResNet-18's four groups.
RESNET18_LAYERS = ((64, 56), (128, 28), (256, 14), (512, 7))


class Network(popcnn.Builder):
    def __init__(self, widths: Widths) -> None:
        super().__init__()
        self.widths, self.random, self.count = widths, np.random.default_rng(0), 0

    def levels(self, x: Tensor, bits: int = 0) -> Tensor:
        """Of floats of about unit size."""
        high = 2 ** (bits or self.widths.activation_bits) - 1
        return self._append(ops.Quantize(high / 2.5, 0, high), x)

    def normed(
        self, x: Tensor, filters: int, size: int | None = 3, stride: int = 1, int8: bool = False
    ) -> Tensor:
        """A convolution, or with no `size` a dense layer, and its batch norm."""
        format, bits = INT8 if int8 else self.widths.weights, self.widths.activation_bits
        taps = (size, size) if size else (*x.shape[1:], 1, 1)[:2]
        shape = (filters, *taps, x.shape[0])
        values = format.low + format.step * self.random.integers(0, format.count, shape, np.int16)
        if format == INT8:  # bell-shaped as trained ones are, which lets int8 use Winograd's method
            values = self.random.normal(0, 32, shape).round().clip(-127, 127)
        window = arguments.window(size, stride, size // 2) if size else None
        sums = self._append(ops.Conv(Weights.packed(values, format), window), x)
        mean = (2 ** (8 if x.shape[0] == 3 else bits) - 1) / 6  # roughly, of a level
        scale = 1 / (1.5 * mean * values.std() * math.sqrt(values[0].size))
        return self.affine(sums, np.full(filters, scale), -scale * mean * values.sum((1, 2, 3)))

    def _append(self, operation: ops.Operation, x: Tensor) -> Tensor:
        self.count += 1
        return add_operation(self, f"{type(operation).__name__.lower()}{self.count}", operation, x)


class FloatTwin(popcnn.Builder):
    """The same layers in float32, for other engines to quantise."""

    def levels(self, x: Tensor, bits: int = 0) -> Tensor:
        return x if bits else self.relu(x)

    def normed(
        self, x: Tensor, filters: int, size: int | None = 3, stride: int = 1, int8: bool = False
    ) -> Tensor:
        shape = (filters, x.shape[0], size, size) if size else (filters, math.prod(x.shape))
        weights = np.random.default_rng(shape).normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)
        if size is None:
            return self.dense(x, weights, np.full(filters, 0.01))
        return self.conv(x, weights, np.full(filters, 0.01), stride=stride, padding=size // 2)


def resnet18_3x3(widths: Widths | None) -> popcnn.Model:
    """Its sixteen 3x3 layers in a row. A small 1x1 layer leads in, and a pool leads out."""
    b = Network(widths) if widths else FloatTwin()
    x = b.levels(b.normed(b.levels(b.input((3, 56, 56)), bits=8), 64, 1, int8=True))
    for channels, side in RESNET18_LAYERS:
        for _ in range(4):
            x = b.levels(b.normed(x, channels, stride=x.shape[1] // side))
    return b.build(b.normed(b.max_pool(x, x.shape[1]), 10, None, int8=True))


def cifar10_vgg(widths: Widths | None) -> popcnn.Model:
    b = Network(widths) if widths else FloatTwin()
    x = b.levels(b.normed(b.levels(b.input((3, 32, 32)), bits=8), 128, int8=True))
    x = b.max_pool(b.levels(b.normed(x, 128)), 2)
    for filters in (256, 512):
        x = b.max_pool(b.levels(b.normed(b.levels(b.normed(x, filters)), filters)), 2)
    for _ in range(2):
        x = b.levels(b.normed(x, 1024, None))
    return b.build(b.normed(x, 10, None, int8=True))


def layer_between_others(
    widths: Widths, channels: int, side: int, filters: int, size: int = 3, stride: int = 1
) -> popcnn.Model:
    """The second convolution reads and writes levels as inside a network. Profile that one."""
    b = Network(widths)
    x = b.levels(b.normed(b.levels(b.input((3, side, side)), bits=8), channels, 1, int8=True))
    x = b.levels(b.normed(x, filters, size, stride))
    return b.build(b.max_pool(b.normed(x, 64, 1), x.shape[1]))
