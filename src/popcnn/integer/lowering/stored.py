"""The state's arrays as buffers. A step reads one copy of them, and writes the other."""

from __future__ import annotations

import math

import numpy as np

from popcnn.backends.rounding import round_up
from popcnn.graph.tensor import Array
from popcnn.integer.layers import Conv, Dense, Layer
from popcnn.integer.program.kernel import padded
from popcnn.integer.program.machine import ALIGNMENT
from popcnn.integer.program.values import Buffer, Region
from popcnn.integer.state import State
from popcnn.integer.wiring import Role, Site, Wiring

_SCALARS = ("step", "loss", "exponent", "target")


def reads_flat_input(layer: Layer, wiring: Wiring) -> bool:
    """An input that only dense layers read is one long pixel, so its channels need no padding."""
    return layer is wiring.input and all(isinstance(x, Dense) for x in wiring.consumers[layer])


def filter_shape(layer: Conv, wiring: Wiring) -> tuple[int, int, int]:
    """Its filters, their taps and each tap's channels, as they are stored."""
    if reads_flat_input(layer.source, wiring):
        return layer.channels, 1, layer.fan_in
    return layer.channels, layer.window.taps, layer.source.channels


class StoredState:
    def __init__(self, wiring: Wiring, like: State) -> None:
        self._like = {name: (array.shape, array.dtype) for name, array in like.items()}
        self._shapes = {name: array.shape for name, array in like.items()}
        for layer in wiring.layers:
            if isinstance(layer, Conv):
                names = map(Site(layer, Role.WEIGHT).name, ("", "momentum"))
                self._shapes.update(dict.fromkeys(names, filter_shape(layer, wiring)))
        self.now, self.next = (
            {
                name: Buffer(Region.OUTER, array.dtype.name, math.prod(self._padded(name)))
                for name, array in like.items()
            }
            for _ in range(2)
        )
        self.offsets, self.size = {}, 0
        for name, buffer in self.now.items():
            self.offsets[name] = self.size
            self.size += round_up(buffer.size, ALIGNMENT)

    def addresses(self, now: int, following: int) -> dict[Buffer, int]:
        """Given those of the two copies."""
        copies = ((self.now, now), (self.next, following))
        return {
            copy[name]: start + at for copy, start in copies for name, at in self.offsets.items()
        }

    def pack(self, state: State) -> Array:
        packed = np.zeros(self.size, np.uint8)
        for name, array in state.items():
            self._view(packed, name)[...] = array.reshape(self._shapes[name])
        return packed

    def unpack(self, packed: Array) -> State:
        return {
            name: self._view(packed, name).copy().reshape(shape)
            for name, (shape, _) in self._like.items()
        }

    def _view(self, packed: Array, name: str) -> Array:
        whole = packed[self.offsets[name] :][: self.now[name].size].view(self._like[name][1])
        return whole.reshape(self._padded(name))[tuple(map(slice, self._shapes[name]))]

    def _padded(self, name: str) -> tuple[int, ...]:
        """The first and the last axis count channels."""
        shape = list(self._shapes[name])
        if not name.endswith(_SCALARS):
            shape[0], shape[-1] = padded(shape[0]), padded(shape[-1])
        return tuple(shape)
