"""FORWARD and BACKWARD. Rows are pixels, steps are the window's words, and panels hold filters.

With a stride, the inputs of a BACKWARD fall into classes by their remainders. Each class is a
product of stride 1 with some of the taps, so no zeros are multiplied.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from popcnn.backends.cpu.ir import I8, I64, Index, Value, integer, minimum
from popcnn.backends.rounding import divide_up
from popcnn.graph.tensor import Array
from popcnn.integer.cpu.elements import Elements
from popcnn.integer.cpu.frame import Frame, fill
from popcnn.integer.cpu.multiplier import WORD, Multiplier
from popcnn.integer.cpu.patch import Patch, Source, Tiles
from popcnn.integer.program.kernel import CHANNEL_MULTIPLE, Direction, Product, padded

_TILE_BYTES = 16 * 1024  # of sums
_LEAST_PIXELS = 48  # in a tile, so that a panel is worth bringing into the cache


@dataclass(frozen=True)
class _Axis:
    """Result `i * len(classes) + c` meets source `i * stride + shift` by each tap of class c."""

    size: int  # of the results
    stride: int
    classes: list[dict[int, int]]  # from taps to shifts

    @staticmethod
    def of(product: Product, axis: int) -> _Axis:
        stride, padding = product.stride[axis], product.padding[axis]
        taps = range(product.window[axis])
        if product.direction is Direction.FORWARD:
            return _Axis(product.output_size[axis], stride, [{tap: tap - padding for tap in taps}])
        classes = [
            {tap: (at - tap) // stride for tap in taps if (at - tap) % stride == 0}
            for at in range(padding, padding + stride)
        ]
        return _Axis(product.input_size[axis], 1, classes)

    @property
    def count(self) -> int:
        """Of results in the largest class."""
        return divide_up(self.size, len(self.classes))

    def reach(self, count: int) -> range:
        """The sources that the first `count` results of each class meet."""
        shifts = [shift for taps in self.classes for shift in taps.values()]
        return range(min(shifts), (count - 1) * self.stride + max(shifts) + 1)

    def results(self, remainder: int, count: int) -> Array:
        period = len(self.classes)
        return np.arange(remainder, min(count * period, self.size), period)


@dataclass(frozen=True)
class _Class:
    rows: Array
    offsets: Array  # of each step, in the patch
    sources: Array  # of each step, in a filter


class Convolution:
    def __init__(self, frame: Frame, product: Product, parts: int) -> None:
        self._frame, self._product, self._channels = frame, product, frame.kernel.channels
        is_forward = product.direction is Direction.FORWARD
        size = product.input_size if is_forward else product.output_size
        depth = product.in_channels if is_forward else product.out_channels
        self._source = Source(frame.slot(0), product.images, size, padded(depth), depth)
        is_unsigned = is_forward and product.input_is_unsigned
        self._multiplier = Multiplier(frame, self._channels, is_unsigned)
        self._down, self._across = down, across = _Axis.of(product, 0), _Axis.of(product, 1)
        row_size = len(down.classes) * across.size * self._channels * WORD
        most_rows = max(_TILE_BYTES // row_size, divide_up(_LEAST_PIXELS, across.count))
        self._tiles = tiles = Tiles.of(product.images, down.count, most_rows, parts)
        self.parts = min(parts, tiles.count)
        self._height = min(tiles.rows * len(down.classes), down.size)  # of a tile's results
        self._rows, self._columns = down.reach(tiles.rows), across.reach(across.count)
        shape = tiles.images, len(self._rows), len(self._columns)
        bias = self._multiplier.bias
        self._patch = Patch(
            frame, self._multiplier, self._source, shape, self._columns.start, False, bias
        )
        self._sums_size = tiles.images * self._height * across.size * self._channels * WORD

    def write(self, elements: Elements) -> None:
        frame, multiplier, down, across = self._frame, self._multiplier, self._down, self._across
        remainders = itertools.product(range(len(down.classes)), range(len(across.classes)))
        classes = [each for each in itertools.starmap(self._class, remainders) if len(each.rows)]
        jobs = [
            (frame.table(each.rows), frame.table(each.offsets), self._pack_filters(each.sources))
            for each in classes
        ]
        sums = frame.take(self._sums_size + self._channels * WORD)
        pitch = multiplier.width * WORD
        with frame.each_of_share(self._tiles.count, frame.part, self.parts) as tile:
            image, row = self._tiles.corner(tile)
            self._patch.pack(image, row * down.stride + self._rows.start)
            for each, (rows, offsets, panels) in zip(classes, jobs, strict=True):
                steps = len(each.offsets)
                with frame.code.loop(0, self._channels, multiplier.width) as channel:
                    initial = panels + channel * ((steps + 1) * WORD)
                    tables = (rows, len(each.rows)), (offsets, steps)
                    panel, target = (initial + pitch, pitch), sums + channel * WORD
                    multiplier.multiply(self._patch.start, *tables, panel, target, initial)
            top, last = row * len(down.classes), image + self._tiles.images
            bottom = minimum(top + self._height, down.size)
            end = (minimum(last, self._product.images) - 1) * down.size + bottom
            elements.run((image * down.size + top) * across.size, end * across.size, sums)

    def _class(self, row: int, column: int) -> _Class:
        down, across, patch = self._down, self._across, self._patch
        image, y, x = np.ix_(
            np.arange(self._tiles.images),
            down.results(row, self._tiles.rows),
            across.results(column, across.count),
        )
        origins = (
            image * patch.image_pitch
            + y // len(down.classes) * down.stride * patch.row_pitch
            + x // len(across.classes) * across.stride * patch.pitch
        )
        targets = ((image * self._height + y) * across.size + x) * self._channels * WORD
        offsets, sources = [], []
        for (i, lower), (j, right) in itertools.product(
            down.classes[row].items(), across.classes[column].items()
        ):
            lower, right = lower - self._rows.start, right - self._columns.start
            offsets.append(lower * patch.row_pitch + right * patch.pitch)
            sources.append((i * self._product.window[1] + j) * self._source.pitch)
        words = np.arange(patch.words)
        return _Class(
            self._multiplier.row_table(origins, targets, self._sums_size),
            np.add.outer(offsets, words * WORD).ravel(),
            np.add.outer(sources, words * self._multiplier.depth).ravel(),
        )

    def _pack_filters(self, sources: Array) -> Value:
        """Each panel starts with a row that holds the initial sums."""
        frame, multiplier, steps = self._frame, self._multiplier, len(sources)
        code, width, pitch = frame.code, multiplier.width, multiplier.width * WORD
        panels, table = frame.take((steps + 1) * self._channels * WORD), frame.table(sources)
        with code.loop(0, self._channels, width) as first:
            initial = panels + first * ((steps + 1) * WORD)
            fill(initial, pitch)
            if steps:
                with code.loop(0, width, CHANNEL_MULTIPLE) as lane, code.loop(0, steps) as step:
                    words = self._filter_words(first + lane, table.item(step, I64))
                    (initial + (step + 1) * pitch + lane * WORD).store(words)
                multiplier.subtract_bias(initial, initial + pitch, pitch, steps)
        return panels

    def _filter_words(self, first: Index, offset: Value) -> Value:
        size = self._product.window[0] * self._product.window[1] * self._source.pitch
        start, piece = (
            self._frame.slot(1) + first * size + offset,
            integer(8 * self._multiplier.depth),
        )
        pieces = self._frame.code.value(0, piece * CHANNEL_MULTIPLE)
        for lane in range(CHANNEL_MULTIPLE):
            pieces = pieces.with_lane(lane, (start + lane * size).load(piece))
        return self._multiplier.words(pieces.as_lanes(I8))
