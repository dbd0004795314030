"""Seeded inputs for `check` and `bench`, of the types and shapes that a model declares."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from popcnn.graph.interface import Interface
from popcnn.graph.tensor import Array
from popcnn.runtime.model import Model, network_of


def random_pixels(model: Model, batch: int) -> list[Array]:
    """Seeded `uint8` images, NHWC."""
    return [np.ascontiguousarray(np.moveaxis(x, 1, -1)) for x in _random_bytes(model, batch)]


def random_floats(
    model: Model, batch: int, levels: Sequence[Levels | None] | None = None
) -> list[Array]:
    """Seeded inputs in their declared shapes: multiples of 1/64, whose sums are exact.

    An input with `levels`, which default to those of its declared type, gets those instead.
    """
    interface = network_of(model).declared_interface.dequantized()
    levels = levels or [Levels.of(port.dtype) for port in interface.inputs]
    floats = [(x.astype(np.float32) - 128) / 64 for x in _random_bytes(model, batch)]
    pairs = zip(floats, levels, strict=True)
    return in_declared_shapes([held.spread(x) if held else x for x, held in pairs], interface)


def _random_bytes(model: Model, batch: int) -> list[Array]:
    random = np.random.default_rng(0)
    return [random.integers(0, 256, (batch, *shape), np.uint8) for shape in model.input_shapes]


def in_declared_shapes(inputs: Sequence[Array], interface: Interface) -> list[Array]:
    """From the graph's shapes. Without a batch, the first axis counts calls."""
    return [
        x.reshape(len(x), *port.shape[interface.has_batch :])
        for x, port in zip(inputs, interface.inputs, strict=True)
    ]


@dataclass(frozen=True)
class Levels:
    """The evenly spaced values of a type."""

    low: float
    high: float
    step: float = 1

    @classmethod
    def of(cls, *types: str) -> Levels | None:
        """Of the first of these NumPy or QONNX types that has any. Floats have none."""
        for name in map(str.lower, types):
            if name in _NAMED_LEVELS:
                return _NAMED_LEVELS[name]
            if found := re.fullmatch(r"(u?)int([1-9]\d?)", name):
                count = 2 ** int(found[2])
                return cls(0, count - 1) if found[1] else cls(-count // 2, count // 2 - 1)
            if found := re.fullmatch(r"fixed<\s*([1-9]\d?)\s*,\s*(-?\d\d?)\s*>", name):
                bits, whole_bits = map(int, found.groups())
                end, step = 2.0 ** (whole_bits - 1), 2.0 ** (whole_bits - bits)
                return cls(-end, end - step, step)
        return None

    def nearest(self, x: Array) -> Array:
        origin = self.low % self.step
        rounded = np.rint((x - origin) / self.step) * self.step + origin
        return np.asarray(rounded.clip(float(self.low), float(self.high)))

    def spread(self, x: Array) -> Array:
        """Stretches floats from -2 to 2 over the levels, or over the 256 nearest to 0."""
        low = max(self.low, -128 * self.step)
        count = min((self.high - low) / self.step + 1, 256)
        return np.asarray(low + np.floor((x + 2) / 4 * count) * self.step)


_NAMED_LEVELS = {
    "binary": Levels(0, 1),
    "bipolar": Levels(-1, 1, 2),
    "bool": Levels(0, 1),
    "ternary": Levels(-1, 1),
}
