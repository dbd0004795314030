"""WEIGHTS. Rows are a filter's elements, steps are pixels, and panels hold gradients.

A word holds one place in neighbouring images, so any tap and any stride is only an offset.
"""

from __future__ import annotations

import math

import numpy as np

from popcnn.backends.cpu.ir import I32, I64, Value
from popcnn.backends.cpu.record import Record
from popcnn.backends.rounding import divide_up
from popcnn.integer.cpu.frame import Frame, fill
from popcnn.integer.cpu.multiplier import WORD, Multiplier
from popcnn.integer.cpu.patch import Patch, Source, Tiles
from popcnn.integer.numbers import INT8, INT32
from popcnn.integer.program.kernel import CHANNEL_MULTIPLE, Product, padded

_MOST_TERMS = INT32 // INT8**2  # of a 32-bit sum
_TILE_STEPS = 192
_ATOMIC_TERMS = 512  # an atomic addition takes as long as this many multiplications


class WeightGradient:
    def __init__(self, frame: Frame, product: Product, parts: int) -> None:
        self._frame, self._product = frame, product
        channels, (height, width) = padded(product.out_channels), product.output_size
        self._multiplier = multiplier = Multiplier(frame, channels, product.input_is_unsigned)
        panels, terms = channels // multiplier.width, product.images * height * width
        channel_parts, pixel_parts = _split(panels, terms, parts)
        images = divide_up(product.images, multiplier.depth)
        self._tiles = Tiles.of(images, height, _TILE_STEPS // width, pixel_parts)
        self._pixel_parts = min(pixel_parts, self._tiles.count)
        self.parts = channel_parts * self._pixel_parts
        self._channels = channels // channel_parts  # of one part
        self._first = frame.part // self._pixel_parts * self._channels
        # A panel's sums are (elements, width). A row for the bias and a spare one follow them.
        self._elements = math.prod(product.window) * padded(product.in_channels)
        self._pitch = multiplier.width * WORD
        self._size = (self._elements + 2) * self._channels * WORD
        self._sums = frame.take(self._size)

    def write(self) -> None:
        frame, multiplier, product = self._frame, self._multiplier, self._product
        code, tiles = frame.code, self._tiles
        inputs, gradients = self._patches()
        rows, offsets, steps = self._tables(inputs)
        most_steps = _MOST_TERMS // multiplier.depth
        held = code.variable(0)  # steps in the sums
        fill(self._sums, self._size)
        part = frame.part % self._pixel_parts
        with frame.each_of_share(tiles.count, part, self._pixel_parts) as tile:
            image, row = tiles.corner(tile)
            inputs.pack(image, row * product.stride[0] - product.padding[0])
            gradients.pack(image, row)
            for step, count in code.pieces(steps, most_steps):
                if steps * tiles.count > most_steps:
                    with code.when(held.get() + count > most_steps):
                        self._add_to_totals()
                        fill(self._sums, self._size)
                        held.set(0)
                    held.set(held.get() + count)
                with code.loop(0, self._channels, multiplier.width) as channel:
                    panel = gradients.start + step * gradients.pitch + channel * WORD
                    sums = self._sums + channel * ((self._elements + 2) * WORD)
                    tables = rows, (offsets + step * I64.size, count)
                    multiplier.multiply(inputs.start, *tables, (panel, gradients.pitch), sums, None)
                    bias = sums + self._elements * self._pitch
                    multiplier.subtract_bias(bias, panel, gradients.pitch, count)
        self._add_to_totals()

    def _patches(self) -> tuple[Patch, Patch]:
        frame, multiplier, product = self._frame, self._multiplier, self._product
        outputs = self._tiles.images, self._tiles.rows, product.output_size[1]
        rows, columns = (
            (outputs[i + 1] - 1) * product.stride[i] + product.window[i] for i in (0, 1)
        )
        images, depth = product.images, product.in_channels
        inputs = Source(frame.slot(1), images, product.input_size, padded(depth), depth)
        start, pitch = frame.slot(0) + self._first, padded(product.out_channels)
        gradients = Source(start, images, product.output_size, pitch, self._channels)
        shape, left = (outputs[0], rows, columns), -product.padding[1]
        return (
            Patch(frame, multiplier, inputs, shape, left, True, multiplier.bias),
            Patch(frame, multiplier, gradients, outputs, 0, True, 0),
        )

    def _tables(self, inputs: Patch) -> tuple[tuple[Value, int], Value, int]:
        product, tiles = self._product, self._tiles
        row, column, channel = np.indices((*product.window, product.in_channels))
        origins = row * inputs.row_pitch + column * inputs.pitch + channel * WORD
        elements = (row * product.window[1] + column) * padded(product.in_channels) + channel
        spare = (self._elements + 1) * self._pitch
        rows = self._multiplier.row_table(origins, elements * self._pitch, spare)
        image, y, x = np.indices((tiles.images, tiles.rows, product.output_size[1]))
        offsets = y * product.stride[0] * inputs.row_pitch + x * product.stride[1] * inputs.pitch
        offsets += image * inputs.image_pitch
        return (self._frame.table(rows), len(rows)), self._frame.table(offsets), offsets.size

    def _add_to_totals(self) -> None:
        """It transposes the sums, 16 elements at a time so that they stay in the cache."""
        code, width, depth = self._frame.code, self._multiplier.width, self._product.in_channels
        with (
            code.loop(0, self._channels, width) as channel,
            code.loop(0, self._elements, padded(depth)) as tap,
        ):
            sums = self._sums + channel * ((self._elements + 2) * WORD)
            for start, count in code.pieces(depth, CHANNEL_MULTIPLE):
                with code.loop(0, width) as lane:
                    first = (self._first + channel + lane) * self._elements + tap + start
                    totals = Record(self._frame.slot(2) + first * I64.size)
                    column = sums + lane * WORD + (tap + start) * self._pitch
                    bias = (sums + self._elements * self._pitch).item(lane, I32)
                    for i in range(count):
                        value = column.item(i * width, I32)
                        value = (value + bias if self._multiplier.bias else value).to(I64)
                        if self._pixel_parts > 1:
                            totals.update(i, "add", value)
                        else:
                            totals[i] = totals[i] + value


def _split(panels: int, terms: int, parts: int) -> tuple[int, int]:
    """Parts of the channels, and parts of the pixels. The latter must add atomically."""
    splits = [(n, m) for n in range(1, parts + 1) if panels % n == 0 for m in (1, parts // n)]
    return min(splits, key=lambda x: (terms / x[1] + (x[1] > 1) * _ATOMIC_TERMS) / x[0])
