"""Random inputs in the shapes that a model declares, of values that its inputs' types can hold."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from popcnn import Model
from popcnn.cli.inputs import random_inputs
from popcnn.graph.interface import Interface
from popcnn.graph.tensor import Array
from popcnn.runtime.model import network_of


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
            if name in _NAMED:
                return _NAMED[name]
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


_NAMED = {
    "binary": Levels(0, 1),
    "bipolar": Levels(-1, 1, 2),
    "bool": Levels(0, 1),
    "ternary": Levels(-1, 1),
}


def random_values(
    model: Model, batch: int, levels: Sequence[Levels | None] | None = None
) -> list[Array]:
    """As floats. Each input's `levels` default to those of its declared type."""
    interface = network_of(model).interface or Interface.implied_by(network_of(model).graph)
    levels = levels or [Levels.of(port.dtype) for port in interface.inputs]
    pairs = zip(random_inputs(model, batch, pixels=False), levels, strict=True)
    return in_declared_shapes([held.spread(x) if held else x for x, held in pairs], interface)


def in_declared_shapes(inputs: Sequence[Array], interface: Interface) -> list[Array]:
    """From the graph's shapes. Without a batch, the first axis counts calls."""
    return [
        x.reshape(len(x), *port.shape[interface.has_batch :])
        for x, port in zip(inputs, interface.inputs, strict=True)
    ]
