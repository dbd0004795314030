"""The layers of a network, as descriptions, and what follows from their connections.

Their arithmetic is in docs/integer-training.md.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from popcnn.backends.rounding import divide_up
from popcnn.errors import ModelError
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair, Window
from popcnn.integer import numbers
from popcnn.integer.numbers import CEILING, GUARD_BITS, INT8, INT16
from popcnn.integer.program.kernel import padded

Shape = tuple[int, int, int]  # height, width, channels
State = dict[str, Array]  # all that a run carries from step to step; `state` lists the names

MAX_ELEMENTS = 2**30  # of a layer's output, over a batch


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


class Role(IntEnum):
    """What a layer rounds or draws for. The numbers key the draws, so they must never change."""

    OUTPUT = 0
    INPUT = 1  # batch norm's
    GRADIENT = 2  # the incoming one
    WEIGHT = 3
    BIAS = 4
    SUM = 5  # an add's alignment
    ORDER = 6  # of the images in an epoch; this and the next belong to the input layer
    CROP = 7  # each image's shift and mirroring


@dataclass(frozen=True)
class Site:
    """A place where a tensor is rounded, or random numbers are drawn."""

    layer: Layer
    role: Role

    @property
    def number(self) -> int:
        return len(Role) * self.layer.index + self.role

    @property
    def limit(self) -> int:
        """The largest magnitude that it rounds to."""
        if self.role is Role.GRADIENT:
            return INT8 if isinstance(self.layer, Conv | Scale) else INT16
        return INT16 if self.role is Role.INPUT else INT8

    @property
    def cap(self) -> int:
        """The largest lagging target. Batch norm's also holds for exact exponents."""
        return numbers.NORM_INPUT_EXPONENT if self.role is Role.INPUT else numbers.MAX_TARGET

    def name(self, part: str = "") -> str:
        """Of one of its arrays in the state."""
        return f"{self.layer.index}.{self.role.name.lower()}{part and '.'}{part}"


def parameters(layer: Layer) -> dict[Site, tuple[int, ...]]:
    """With their shapes."""
    shapes = {}
    if isinstance(layer, Conv):
        shapes[Site(layer, Role.WEIGHT)] = layer.weight_shape
    if isinstance(layer, Scale):
        shapes[Site(layer, Role.WEIGHT)] = (layer.channels,)
    if isinstance(layer, Dense | Scale):
        shapes[Site(layer, Role.BIAS)] = (layer.channels,)
    return shapes


def statistics_names(layer: Layer) -> tuple[str, str]:
    """Of a batch norm's running mean and variance, in the state."""
    return f"{layer.index}.mean", f"{layer.index}.variance"


class Wiring:
    """What follows from a network's connections: its forks, and which tensors are rounded."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = tuple(layers)
        self.input, self.logits = self.layers[0], self.layers[-1]
        self.consumers: dict[Layer, list[Layer]] = {layer: [] for layer in layers}
        learning: set[Layer] = set()
        for layer in layers:
            for source in layer.inputs:
                self.consumers[source].append(layer)
            if parameters(layer) or learning.intersection(layer.inputs):
                learning.add(layer)
        # The layers that need a gradient, in the order in which they get it.
        self.backward_order = [layer for layer in reversed(layers) if layer in learning]
        self._require_a_classifier()
        self.narrowing = frozenset(self._too_wide_gradients())

    def is_fork(self, layer: Layer) -> bool:
        """Whether several layers read it."""
        return len(self.consumers[layer]) > 1

    def rounds_output(self, layer: Layer) -> bool:
        """Whether it has an int8 form beside its own. The input has only that one."""
        return layer is not self.input and (
            isinstance(layer, BatchNorm)
            or self.is_fork(layer)
            or any(isinstance(consumer, Conv | Scale) for consumer in self.consumers[layer])
        )

    def rounds_gradient(self, layer: Layer) -> bool:
        return isinstance(layer, Conv | Scale) or layer in self.narrowing

    def require_room(self, batch: int) -> None:
        for layer in self.layers:
            if batch * layer.positions * padded(layer.channels) > MAX_ELEMENTS:
                raise ModelError(
                    f"a batch of {batch:,} gives {layer} over {MAX_ELEMENTS:,} values, so its "
                    f"sums and indices could overflow. Use a smaller batch"
                )

    def _require_a_classifier(self) -> None:
        last = self.logits
        if last.positions != 1 or last.channels < 2 or last not in self.backward_order:
            raise ModelError(
                f"the network ends in {last}, of shape (H, W, C) {last.shape}. End it in a dense "
                f"layer with a channel for each of at least two classes"
            )
        for layer in self.layers[:-1]:
            if not self.consumers[layer]:
                raise ModelError(f"no layer reads {layer}. Use it, or leave it out")

    def _too_wide_gradients(self) -> Iterator[Layer]:
        """Layers whose formulas could overflow on their gradient, which they round to 16 bits."""
        bounds = {self.logits: 1 << numbers.SOFTMAX_EXPONENT}
        for layer in self.backward_order:
            bound = 2 << numbers.ADD_BITS if self.is_fork(layer) else bounds[layer]
            if bound > _widest_gradient(layer):
                yield layer
                bound = INT16
            bounds.update(dict.fromkeys(layer.inputs, gradient_bound(layer, bound)))


def gradient_bound(layer: Layer, incoming: int) -> int:
    """The largest magnitude of the gradient that a layer passes back."""
    if isinstance(layer, Conv | Scale):
        return INT8**2 * (layer.fan_out if isinstance(layer, Conv) else 1)
    if isinstance(layer, BatchNorm):
        return CEILING
    if isinstance(layer, MaxPool):
        return incoming * math.prod(layer.overlap)
    if isinstance(layer, MeanPool):
        return ((incoming << GUARD_BITS) // layer.window.taps + 1) * math.prod(layer.overlap)
    return incoming


def _widest_gradient(layer: Layer) -> int:
    if isinstance(layer, MaxPool):
        return CEILING // math.prod(layer.overlap)
    if isinstance(layer, MeanPool):
        return (CEILING >> GUARD_BITS + 1) // math.prod(layer.overlap)
    return INT16 if isinstance(layer, BatchNorm) else CEILING
