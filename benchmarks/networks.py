"""SBNN networks with seeded weights: as popcnn models, and layer by layer for building twins.

    network = named_network("cifar10-vgg")     # or seeded_network(Architecture(...))
    engine = network.model.compile("cpu")
    engine(network.pixels(16))                 # the same as engine(network.floats(16))
    for layer, arrays in network:              # a `Layer` and its `Arrays`
        ...

A twin computes, for each layer: the product (`layer.window`, or dense if that is None); plus the
saved map, pooled by `layer.shortcut.pool`, on the first `layer.shortcut.channels` channels; saves
that if `layer.saves_shortcut` (the first layer's truncated); then +1 where it is `>= thresholds`,
else -1; then `layer.pool`. The last layer gives `sums * scales + biases`. A network that starts
with a dense layer first takes the sign of its input, with +1 for 0.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from popcnn import Model
from popcnn.formats.sbnn import NAMED_NETWORKS, assemble
from popcnn.formats.sbnn.architecture import Architecture, Layer, Output, read_architecture
from popcnn.formats.sbnn.weights import Parameters, pack_filters
from popcnn.graph.preprocessing import Preprocessing
from popcnn.graph.tensor import Array

NAMES = (
    "mnist-mlp",
    "cifar10-vgg",
    "cifar10-resnet14",
    "imagenet-alexnet",
    "imagenet-resnet18",
    "imagenet-vgg16",
)
# Inputs are then multiples of 1/64, whose sums are exact in float32 in any order.
MEAN, SCALE = 128, 1 / 64


@dataclass(frozen=True, eq=False)
class Arrays:
    """One layer's parameters."""

    layer: Layer
    rows: Array  # int8 +-1, (fan-in, out), in the order of a weight file
    vectors: dict[str, Array]  # what follows them in that file
    reads_input: bool

    @property
    def weights(self) -> Array:
        """int8 +-1 as PyTorch and ONNX have them: (out, in, height, width) for a convolution, and
        (out, in) for a dense layer, whose input is flattened in C, H, W order."""
        if self.layer.window is None and self.reads_input:
            return np.ascontiguousarray(self.rows.T)
        filters = self.rows.reshape(*self.layer.filter_shape, -1).transpose(3, 2, 0, 1)
        filters = np.ascontiguousarray(filters)
        return filters if self.layer.window else filters.reshape(len(filters), -1)

    @property
    def thresholds(self) -> Array | None:
        """None for the output layer."""
        return self.vectors.get("thresholds")

    @property
    def scales(self) -> Array:
        return self.vectors.get("scales", np.ones(self.layer.channels, np.float32))

    @property
    def biases(self) -> Array:
        return self.vectors.get("biases", np.zeros(self.layer.channels, np.float32))


@dataclass(frozen=True, eq=False)
class SeededNetwork:
    architecture: Architecture
    arrays: tuple[Arrays, ...]

    def __iter__(self) -> Iterator[tuple[Layer, Arrays]]:
        return ((arrays.layer, arrays) for arrays in self.arrays)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.architecture.input_shape

    @functools.cached_property
    def model(self) -> Model:
        """It takes `pixels` and `floats` alike."""
        parameters = [
            Parameters(pack_filters(layer, arrays.rows.__getitem__), arrays.vectors)
            for layer, arrays in self
        ]
        preprocessing = Preprocessing.from_arguments(MEAN, SCALE)
        return Model(assemble(replace(self.architecture, preprocessing=preprocessing), parameters))

    def pixels(self, batch: int, seed: int = 1) -> Array:
        """uint8 NHWC. A smaller batch is the start of a larger one."""
        values = np.random.RandomState(seed).randint(0, 256, (batch, *self.input_shape))
        return np.ascontiguousarray(values.astype(np.uint8).transpose(0, 2, 3, 1))

    def floats(self, batch: int, seed: int = 1) -> Array:
        """The same images as float32 NCHW."""
        pixels = self.pixels(batch, seed).transpose(0, 3, 1, 2)
        return (np.ascontiguousarray(pixels, np.float32) - MEAN) * np.float32(SCALE)


def named_network(name: str) -> SeededNetwork:
    return seeded_network(read_architecture(NAMED_NETWORKS[name]))


def seeded_network(architecture: Architecture, seed: int = 0) -> SeededNetwork:
    """The order of the draws is fixed: SBNN's own logits were recorded with these weights."""
    random = np.random.RandomState(seed)

    def signs(layer: Layer) -> Array:
        values = random.randint(0, 2, (layer.fan_in, layer.channels), dtype=np.int8)
        values *= 2
        values -= 1
        return values

    all_arrays: list[Arrays] = []
    for layer in architecture.layers:
        if isinstance(layer.options, Output):
            vectors = random.randint(-64, 65, (2, layer.channels)) / 64
            rows = signs(layer)
        else:
            rows = signs(layer)
            # Halves, so that a sum lands exactly on its threshold now and then.
            vectors = np.round(random.standard_normal((1, layer.channels)) * layer.fan_in**0.5) / 2
        named = dict(zip(layer.vectors, vectors.astype(np.float32), strict=False))
        all_arrays.append(Arrays(layer, rows, named, reads_input=not all_arrays))
    return SeededNetwork(architecture, tuple(all_arrays))
