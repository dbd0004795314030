"""A first layer on three channels, by lookup: a step multiplies a whole pixel, not one value.

A tap's three signs can only be one of eight. So each pixel of the patch becomes a table,

    entry    0       1       2       3       4       5       6       7
           -r-g-b  +r-g-b  -r+g-b  +r+g-b  -r-g+b  +r-g+b  -r+g+b  +r+g+b

and a filter's tap is an index into it. One permute and one add then do three multiply-adds a lane.
"""

from __future__ import annotations

from abc import abstractmethod

import numpy as np

from popcnn.backends.cpu import idioms
from popcnn.backends.cpu.ir import F32, I8, I16, I32, Index, Value
from popcnn.backends.cpu.products.arithmetic import Arithmetic
from popcnn.backends.cpu.products.patch import Patch, Windows
from popcnn.backends.cpu.scope import Scope
from popcnn.graph.tensor import Array
from popcnn.plan.convolutions import Convolution
from popcnn.plan.raw_sums import positive_counts

COLOURS = 3
_MIDDLE = 128  # pixels count from here, so that 16 bits hold twice as many steps
_ENTRIES = 2**COLOURS
_SIGNS = [
    [1 if entry >> colour & 1 else -1 for entry in range(_ENTRIES)] for colour in range(COLOURS)
]


class _ColourLookup(Arithmetic):
    macs = COLOURS
    spare_registers = 8

    @abstractmethod
    def _make_table(self, patch: Patch, pixel: Index) -> Value: ...

    def windows(self, scope: Scope, patch: Patch) -> Windows:
        pixels, size = patch.rows * patch.columns, _ENTRIES * self.lane.size
        tables = scope.scratch(pixels * size)

        def make_tables() -> None:
            with scope.code.loop(0, pixels) as pixel:
                (tables + pixel * size).store(self._make_table(patch, pixel))

        height, width = patch.window.size
        origins = patch.origins() // patch.pixel_size * size
        runs = np.arange(height) * patch.columns * size
        return Windows(tables, origins, runs, width, size, make_tables)

    def input(self, address: Value) -> Value:
        return address.load(self.accumulator * _ENTRIES)


class PixelLookup(_ColourLookup):
    name = "uint8 lookup"
    lane = accumulator = I16
    spare_registers = 12  # a shuffle can take its weights from memory, so one pixel is enough
    most_steps = (2**15 - 1) // (COLOURS * _MIDDLE)

    def entries(self, conv: Convolution, planar: bool) -> Array:
        """An entry is two bytes, so its index is two as well."""
        first_byte = _indices(conv).astype(np.int16) * 2
        both: Array = first_byte + (first_byte + 1) * 256
        return both

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        found = idioms.look_up(self.target, x.as_lanes(I8), w.as_lanes(I8))
        return accumulator + found.as_lanes(I16)

    def widen(self, accumulator: Value) -> Value:
        return accumulator.to(I32)

    def raw_offsets(self, conv: Convolution) -> Array:
        offsets: Array = _MIDDLE * (2 * positive_counts(conv) - conv.fan_in)
        return offsets

    def _make_table(self, patch: Patch, pixel: Index) -> Value:
        def pair(index: int, first: list[int], second: list[int]) -> Value:
            x = (patch.start + pixel * COLOURS).item(index, I16).broadcast(_ENTRIES).as_lanes(I8)
            signs = x.code.vector(I8, np.column_stack([first, second]).flat)
            return idioms.multiply_byte_pairs(self.target, x, signs)

        red, green, blue = _SIGNS
        sums = pair(0, red, green) + pair(1, blue, [0] * _ENTRIES)
        return sums - sums.code.vector(I16, _MIDDLE * np.sum(_SIGNS, axis=0))


class FloatLookup(_ColourLookup):
    name = "float32 lookup"
    element = accumulator = total = F32

    def entries(self, conv: Convolution, planar: bool) -> Array:
        return _indices(conv).astype(np.int32)

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        return accumulator + idioms.look_up_floats(self.target, x, w)

    def _make_table(self, patch: Patch, pixel: Index) -> Value:
        first = patch.start + pixel * patch.pixel_size
        apart = F32.size if patch.planes == 1 else patch.rows * patch.row_size
        xs = [(first + colour * apart).load(F32).broadcast(_ENTRIES) for colour in range(COLOURS)]
        signs = [first.code.vector(I32, row).to(F32) for row in _SIGNS]
        return xs[2].multiply_add(signs[2], xs[1].multiply_add(signs[1], xs[0] * signs[0]))


def _indices(conv: Convolution) -> Array:
    taps = conv.weights.tap_bytes()
    return taps.reshape(len(taps), -1)
