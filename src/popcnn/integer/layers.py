"""The layers of a network, as descriptions. Their arithmetic is in docs/integer-training.md."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from popcnn.backends.rounding import divide_up
from popcnn.graph.window import Pair, Window

Shape = tuple[int, int, int]  # height, width, channels


@dataclass(frozen=True, eq=False)
class Layer:
    index: int
    inputs: tuple[Layer, ...] = field(repr=False)
    shape: Shape  # of its output

    @property
    def source(self) -> Layer:
        return self.inputs[0]

    @property
    def extent(self) -> Pair:
        return self.shape[:2]

    @property
    def positions(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def channels(self) -> int:
        return self.shape[2]

    def __str__(self) -> str:
        return f"layer {self.index} ({type(self).__name__})"


class Input(Layer):
    pass


@dataclass(frozen=True, eq=False)
class Windowed(Layer):
    window: Window

    @property
    def overlap(self) -> Pair:
        """The most windows that lie over one pixel of its input, down and across."""
        rows, columns = (
            min(divide_up(self.window.size[axis], self.window.stride[axis]), self.shape[axis])
            for axis in (0, 1)
        )
        return rows, columns


class Conv(Windowed):
    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.channels, *self.window.size, self.source.channels

    @property
    def fan_in(self) -> int:
        return self.window.taps * self.source.channels

    @property
    def fan_out(self) -> int:
        """The most terms in the gradient of one input."""
        return math.prod(self.overlap) * self.channels


class Dense(Conv):
    """A convolution whose window is its whole input, with a bias."""


class BatchNorm(Layer):
    pass


class Scale(Layer):
    pass


class Relu(Layer):
    pass


class MaxPool(Windowed):
    pass


class MeanPool(Windowed):
    pass


class Add(Layer):
    pass
