"""Few-bit convolution by lookup: a byte shuffle multiplies a few channels by many filters.

A weight is `low + step * d`, with `d` from 0. A filter's `d` for a few neighbouring channels are
the bits of one *index*. For those channels, each input pixel gets a *table* of what every index
would sum to. With two channels `a` and `b`, and weights of two bits:

    index    0    1    2     3     4    5       ..   15
    entry    0    a    2a    3a    b    a + b   ..   3a + 3b

A shuffle looks up one filter in each byte, and a table serves every tap and every filter. With `x`
for the input, whose padding is its zero point, a window's sum is then

    step * (the entries looked up) + low * sum(x) - zero * sum(weights)

Tables are several times the size of their input, so they are made just before they are used. A
*strip* of a few columns goes down the tile, and a ring holds the tables of the rows under it.

Much of a small map's windows is padding: a third, for 3x3 on 4x4. Where that is 0, so are its
tables, and they are neither made nor looked up.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from popcnn.backends.cpu.ir import (
    I8,
    I16,
    I32,
    I64,
    Index,
    Type,
    Value,
    Variable,
    concatenate,
    minimum,
)
from popcnn.backends.cpu.kernels.blocking import choose_tiling, covered_extent
from popcnn.backends.cpu.kernels.convolution import ConvWriter, Patch, WindowSums
from popcnn.backends.cpu.kernels.microkernels import FewBitLookup
from popcnn.backends.cpu.kernels.scope import Access, Pixel, Word
from popcnn.backends.cpu.memory import ALIGNMENT, WORD, number_type
from popcnn.backends.cpu.target import NO_ENTRY
from popcnn.backends.rounding import divide_up, even_share, pad_last, round_up
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair, Window
from popcnn.plan.convolutions import Convolution
from popcnn.plan.raw_sums import border_classes

_SHORT_TABLE = 16  # bytes
_BYTE, _SHORT = 255, 65535  # the most that they hold

_CELLS, _MOST_VECTORS = 8, 4  # of a register tile: its pixels times its vectors, and the latter
_LONGEST_GROUP, _MOST_TAPS = 18, 49  # steps that are unrolled, and a window's, which always are
_LONGEST_CHUNK = 32  # tables of a pixel
_WIDEST_BLOCK = 512  # filters. Each block makes the tables again
_LEAST_PIXELS = 64  # in a tile
_SMALL_MAP_ROWS, _MOST_BANDS = 16, 3  # each band has code of its own
_RING_BYTES, _SUMS_BYTES = 28 * 1024, 256 * 1024
_PREFETCH_DISTANCE = 4096  # of a dense layer's weights

# In vector instructions. Fitted on Zen 5, and then raised by a tenth so that int8 wins ties.
_LOOKUP_COST, _FLUSH_COST, _TABLE_COST, _SUMS_COST = 2.5, 3, 8, 40
_WASM_LOOKUP_COST = 4  # V8 saturates a swizzle's indices first


class Steps:
    """How a window is cut into lookups. A dense layer's input counts as one long pixel."""

    def __init__(self, conv: Convolution, micro: FewBitLookup) -> None:
        self._conv, self._micro = conv, micro
        self.cells = _CELLS if micro.target.isa.unrolls else _CELLS // 2
        self.is_dense = conv.window == Window(conv.source_type.extent)
        self.taps = 1 if self.is_dense else conv.window.taps
        largest_product = (conv.weights.format.count - 1) * conv.source_type.format.high
        self.largest_entry = micro.macs * largest_product
        fitting, depth = max(_BYTE // self.largest_entry, 1), conv.fan_in // self.taps
        tables = divide_up(depth, micro.macs)

        def cost(unrolled: int) -> float:
            steps = unrolled * self.taps
            each = steps * _LOOKUP_COST + divide_up(steps, fitting) * _FLUSH_COST
            return divide_up(tables, unrolled) * each

        # A group of steps is every tap of so many tables.
        self.unrolled = min(range(1, max(_LONGEST_GROUP // self.taps, 1) + 1), key=cost)
        self.tables = round_up(tables, self.unrolled)  # of a pixel
        self.in_a_byte = even_share(self.unrolled * self.taps, fitting)  # entries, with no carry

    @property
    def are_possible(self) -> bool:
        return self._conv.groups == 1 and self.taps <= _MOST_TAPS and self.largest_entry <= _BYTE

    def instructions(self) -> float:
        """Roughly, for one image."""
        conv, vector, filters = self._conv, self._micro.vector, self._conv.weights.shape[0]
        window = Window((1, 1)) if self.is_dense else conv.window
        rows, columns = conv.window.output_extent(conv.source_type.extent)
        strips, pixels = divide_up(columns, self.cells), even_share(columns, self.cells)
        inputs = strips * math.prod(covered_extent(window, (rows, pixels)))
        tables = inputs * self.tables * divide_up(filters, _WIDEST_BLOCK)
        lookup = _WASM_LOOKUP_COST if self._micro.target.is_wasm else _LOOKUP_COST
        each = self.tables * self.taps * (lookup + _FLUSH_COST / self.in_a_byte) + _SUMS_COST
        sums = rows * strips * pixels * divide_up(filters, vector.lanes)
        return sums * each + tables * _TABLE_COST


class _Band(NamedTuple):
    """Rows of the output, and the rows of the window that are looked up for them."""

    first: int
    stop: int
    taps: Sequence[int]


class FewBitConv(ConvWriter):
    """A register tile is one row of a strip by some vectors of filters."""

    micro: FewBitLookup
    pools_first = True

    def __init__(self, access: Access) -> None:
        super().__init__(access)
        scope, conv, domain, micro = self.scope, self.conv, self.stage.domain, self.micro
        steps = self._steps = Steps(conv, micro)
        self._pixels = even_share(domain.extent[1], steps.cells)  # across a strip
        most = min(steps.cells // self._pixels, _MOST_VECTORS)
        self._vectors = even_share(divide_up(domain.channels, micro.vector.lanes), most)
        self._panel = self._vectors * micro.vector.lanes
        self._share_out()

        rows, columns = self.tiling.extent[0], round_up(self.tiling.extent[1], self._pixels)
        self._extent = rows, columns
        self._patch = Patch(self, self._extent, interleaves=True)
        self._patch.padding = conv.zero
        self._window = Window((1, 1)) if steps.is_dense else self._patch.window
        self._columns = covered_extent(self._window, (1, self._pixels))[1]  # of a strip's input
        skips_padding = conv.zero == 0 and conv.window.is_padded and micro.target.isa.unrolls
        self._bands = self._cut_into_bands(skips_padding)
        self._used_columns = range(self._columns)
        if skips_padding and self._pixels == domain.extent[1] == self.tiling.extent[1]:
            left = self._window.pad_before[1]
            self._used_columns = self._used_columns[left : left + conv.source_type.extent[1]]

        ring = self._window.span[0] * self._columns * micro.table.size  # for one table a pixel
        in_a_short = _SHORT // (steps.largest_entry * steps.taps)
        most = max(min(_RING_BYTES // ring, _LONGEST_CHUNK, in_a_short) // steps.unrolled, 1)
        self._chunk = even_share(steps.tables // steps.unrolled, most) * steps.unrolled
        self._chunks = divide_up(steps.tables, self._chunk)
        scope.scratch(self._chunk * micro.macs)  # the last chunk reads past the patch
        self._ring = scope.scratch(ring * self._chunk)
        self._short_pitch = round_up(self._chunk * _SHORT_TABLE, ALIGNMENT)
        self._short_tables = scope.scratch(self._columns * self._short_pitch)

        format = conv.weights.format
        digits = format.digits_of(conv.filters)
        largest = int(digits.sum((1, 2, 3), np.int64).max()) * conv.source_type.format.high
        # So many chunks add up in 16 bits. Each such span has sums of its own.
        self._span = self._chunks if largest <= _SHORT else in_a_short // self._chunk
        self._span_size = scope.most_images * rows * columns * self._pitch
        self._sums = scope.scratch(divide_up(self._chunks, self._span) * self._span_size)
        self._weights = scope.constant("weights", lambda: self._pack_weights(digits))
        self._input_sums = WindowSums(scope, self._patch, number_type(domain))

    def prepare(self) -> None:
        self._patch.gather()
        self._input_sums.count(self._sum_of_pixel)

    def write_block(self, index: Index, channels: int) -> None:
        code, patch, window = self.code, self._patch, self._window
        (rows, columns), (down, across), span = self._extent, window.stride, window.span[0]
        filter_size = self._chunk * window.taps  # in a chunk
        first_row, _ = self.tiling.first_pixel(self.scope.tile)
        with (
            code.loop(0, self._chunks) as chunk,
            code.loop(0, self.scope.images) as image,
            code.loop(0, columns, self._pixels) as column,
            code.loop(0, (rows - 1) * down + span) as row,
        ):
            start = patch.start + (image * patch.size + row * patch.row_size)
            start += column * (across * patch.pixel_size) + chunk * (self._chunk * self.micro.macs)
            source_row = code.value(first_row * down - window.pad_before[0] + row, I64)
            is_inside = (source_row >= 0) & (source_row < self.conv.source_type.extent[0])
            with code.when(len(self._bands) == 1 or is_inside):
                self._make_tables(start, row)
            top = code.value(row - (span - 1), I64)
            ends_window, y = (top >= 0) & (top % down).equals(0), top // down
            for band in self._bands:
                with (
                    code.when(
                        ends_window & (y + first_row >= band.first) & (y + first_row < band.stop)
                    ),
                    code.loop(0, channels, self._panel) as first,
                ):
                    before = (index * self._chunks + chunk) * self.block + first
                    panel = self._weights + before * filter_size
                    sums = self._sums_of(chunk // self._span, Pixel(image, y, column))
                    self._register_tile(chunk, top, band, panel, sums + first * I16.size)
        super().write_block(index, channels)

    def source(self, pixel: Pixel, word: Word) -> dict[str, Value]:
        code, conv, type = self.code, self.conv, number_type(self.stage.domain)
        with code.at_entry():
            top, left = self.tiling.first_pixel(self.scope.tile)
        pixel = Pixel(pixel.image, pixel.y - top, pixel.x - left)
        found = code.variable(0, type * word.lanes)
        with code.loop(0, divide_up(self._chunks, self._span)) as span:
            part = _Counters.read(self._sums_of(span, pixel), word, self.micro.vector)
            found.set(found.get() + part.to(type, signed=False))
        inputs = self._input_sums.in_window(pixel.y, pixel.x, pixel.image).broadcast(word.lanes)
        sums = found.get() * conv.weights.format.step + inputs * conv.weights.format.low
        if conv.zero:
            sums -= word.table(
                "zeros", lambda: conv.zero * conv.filters.sum((1, 2, 3), np.int64), type
            )
        return {conv.name: sums}

    def _share_out(self) -> None:
        """Blocks and tiles are as large as leaves a task for each thread."""
        scope, domain, unit = self.scope, self.stage.domain, math.lcm(self._panel, WORD)
        pixels, units = math.prod(domain.extent), divide_up(domain.channels, unit)
        most = min(_WIDEST_BLOCK // unit, units * divide_up(pixels, _LEAST_PIXELS) // scope.threads)
        self.block = even_share(units, max(most, 1)) * unit
        self._pitch = self.block * I16.size  # of the sums
        work = pixels * divide_up(domain.channels, self.block)
        most = max(min(divide_up(work, scope.threads), _SUMS_BYTES // self._pitch), _LEAST_PIXELS)

        def multiplied(extent: Pair) -> int:
            return extent[0] * round_up(extent[1], self._pixels)

        self.tiling = choose_tiling(self.stage, scope.most_images, most, multiplied)

    def _cut_into_bands(self, skips_padding: bool) -> list[_Band]:
        """If there is only one, it has all the taps."""
        rows, classes = self.stage.domain.extent[0], border_classes(self.conv)[0]
        if not (skips_padding and rows <= _SMALL_MAP_ROWS and 1 < classes.count <= _MOST_BANDS):
            return [_Band(0, rows, range(self._window.size[0]))]
        numbers = [classes.class_of(row) for row in range(rows)]
        return [
            _Band(bisect_left(numbers, n), bisect_right(numbers, n), np.flatnonzero(taps).tolist())
            for n, taps in enumerate(classes.inside)
        ]

    def _sums_of(self, span: Index, pixel: Pixel) -> Value:
        """The pixel counts from the tile's corner."""
        number = (pixel.image * self._extent[0] + pixel.y) * self._extent[1] + pixel.x
        return self._sums + (span * self._span_size + number * self._pitch)

    def _sum_of_pixel(self, start: Value) -> Value:
        total = self.code.variable(0, I32)
        for first, count in self.code.pieces(self._patch.pixel_size, ALIGNMENT):
            values = (start + first).load(I8 * count).to(I32, signed=False)
            name = f"llvm.vector.reduce.add.{values.type.suffix}"
            total.set(total.get() + self.code.intrinsic(name, I32, values))
        return total.get()

    def _pack_weights(self, digits: Array) -> Array:
        """As (blocks, chunks, panels, a chunk's tables and taps, a panel's filters)."""
        micro, taps, tables = self.micro, self._window.taps, self._chunks * self._chunk
        by_tap = pad_last(digits.reshape(len(digits), taps, -1), tables * micro.macs)
        fields = (by_tap[..., n :: micro.macs] << n * micro.weight_bits for n in range(micro.macs))
        indices = functools.reduce(np.add, fields)
        # Even bytes get a vector's first filters and odd bytes its last, as `_Counters` parts them.
        halves = pad_last(indices.T, self.block).reshape(-1, 2, micro.vector.lanes // 2)
        shape = (self._chunks, self._chunk * taps, -1, self.block // self._panel, self._panel)
        packed: Array = halves.swapaxes(1, 2).reshape(shape).transpose(2, 0, 3, 1, 4)
        return packed

    def _ring_row(self, row: Index) -> Value:
        """Its tables lie pixel after pixel."""
        size = self._columns * self._chunk * self.micro.table.size
        return self._ring + row % self._window.span[0] * size

    def _make_tables(self, start: Value, row: Index) -> None:
        """For a chunk of the channels of a strip's row of input."""
        code, micro, table = self.code, self.micro, self.micro.table
        tables, pitch = self._ring_row(row), self._chunk * table.size
        is_long, together = table.size > _SHORT_TABLE, micro.vector.size // _SHORT_TABLE
        columns = self._used_columns
        with code.loop(columns.start, columns.stop) as pixel:
            values = start + pixel * self._patch.pixel_size
            target = self._short_tables + pixel * self._short_pitch
            for first in range(0, self._chunk, together):
                made = _short_tables(micro, values + first * micro.macs)
                if is_long:
                    (target + first * _SHORT_TABLE).store(made)
                else:
                    size = min(self._chunk - first, together) * table.size
                    (tables + pixel * pitch + first * table.size).store(made.resize(size))
        if not is_long:
            return
        high_half = code.vector(I8, (index >> 3 for index in range(table.size)))
        with code.loop(columns.start, columns.stop) as pixel:
            for number in range(self._chunk):
                short = self._short_tables + pixel * self._short_pitch + number * _SHORT_TABLE
                low, high = (short.item(half).broadcast(8).view(table) for half in (0, 1))
                high = micro.target.look_up(high.resize(_SHORT_TABLE), high_half)
                (tables + pixel * pitch).set_item(number, low + high)

    def _register_tile(
        self, chunk: Index, top: Index, band: _Band, panel: Value, sums: Value
    ) -> None:
        code, micro, window, steps = self.code, self.micro, self._window, self._steps
        cells = itertools.product(range(self._pixels), range(self._vectors))
        places = {(x, v): x * self._pitch + v * 2 * micro.vector.size for x, v in cells}
        zeros = self.scope.constant("no sums", lambda: np.zeros(self._pixels * self._pitch, "u1"))
        earlier = code.value(chunk % self._span, I64).equals(0).choose(zeros, sums)
        counters = {cell: _Counters(earlier + at, micro.vector) for cell, at in places.items()}
        rows = {tap: self._ring_row(top + tap * window.dilation[0]) for tap in band.taps}
        end = minimum(steps.tables - chunk * self._chunk, self._chunk)
        with code.loop(0, end, steps.unrolled) as first:
            weights = panel + first * (window.taps * self._panel)
            tables = {tap: row + first * micro.table.size for tap, row in rows.items()}
            self._look_up(tables, weights, counters)
            if steps.is_dense:
                for line in range(0, steps.unrolled * self._panel, ALIGNMENT):
                    (weights + (_PREFETCH_DISTANCE + line)).prefetch()
        for cell, at in places.items():
            counters[cell].store(sums + at)

    def _look_up(
        self, rows: dict[int, Value], weights: Value, counters: dict[Pair, _Counters]
    ) -> None:
        """Writes a group of steps. Neighbouring pixels share tables, so it goes table by table."""
        micro, steps, (height, width) = self.micro, self._steps, self._window.size
        stride, dilation = self._window.stride[1], self._window.dilation[1]
        uses = sorted(
            (number, row, x * stride + tap * dilation, tap, (x, vector))
            for number, row, tap in itertools.product(range(steps.unrolled), rows, range(width))
            for x, vector in counters
            if x * stride + tap * dilation in self._used_columns
        )
        left = collections.Counter(cell for *_, cell in uses)
        table = functools.cache(lambda row, number: rows[row].item(number, micro.table))
        weight = functools.cache(lambda number: weights.item(number, micro.vector))
        in_bytes: dict[Pair, Value] = {}
        for number, row, column, tap, cell in uses:
            step = (number * height + row) * width + tap
            indices = weight(step * self._vectors + cell[1])
            found = micro.target.look_up(table(row, column * self._chunk + number), indices)
            if cell in in_bytes:
                # Nothing carries. LLVM would reorder adds of one width until registers ran out.
                lane = I8 if left[cell] % 2 else I32
                found = in_bytes.pop(cell).as_lanes(lane) + found.as_lanes(lane)
            left[cell] -= 1
            if left[cell] % steps.in_a_byte:
                in_bytes[cell] = found
            else:
                counters[cell].add(found)


def _short_tables(micro: FewBitLookup, values: Value) -> Value:
    """A vector of 16-byte tables, for the channels from `values` on.

    In place of a table of 64 bytes come two of 8, for the low and the high half of its index.
    """
    code, vector, size = values.code, micro.vector, micro.table.size
    # A long table has no index that gives 0, so zeros fill its second half.
    x = values.load(I8 * min(size, 32)).resize(size)
    terms, nothing = (4, NO_ENTRY) if size == _SHORT_TABLE else (3, size - 1)
    number, entry = np.divmod(np.arange(vector.size), _SHORT_TABLE)
    total = code.value(0, vector)
    for term in range(terms):
        channel, power = np.divmod(term + (entry >> terms) * terms, micro.weight_bits)
        picks = np.where(entry >> term & 1, number * micro.macs + channel, nothing)
        picked = micro.target.look_up(x, code.vector(I8, picks.tolist()))
        total += (picked.as_lanes(I16) << code.vector(I16, power[::2].tolist())).as_lanes(I8)
    return total


class _Counters:
    """Sums both bytes of each 16-bit lane, by summing the lane as it is and its high byte alone.

    They count down, since LLVM would reorder adds until registers ran out.
    """

    def __init__(self, start: Value, vector: Type) -> None:
        shorts = I16 * (vector.lanes // 2)
        self._both, self._high = (Variable(start.item(n, shorts)) for n in (0, 1))

    def add(self, entries: Value) -> None:
        shorts = entries.as_lanes(I16)
        self._both.set(self._both.get() - shorts)
        self._high.set(self._high.get() - (shorts >> 8))

    def store(self, start: Value) -> None:
        start.set_item(0, self._both.get())
        start.set_item(1, self._high.get())

    @staticmethod
    def read(start: Value, word: Word, vector: Type) -> Value:
        """A word's sums, from the stored counters of a pixel's block."""
        shorts, parts = I16 * (vector.lanes // 2), []
        first = word.offset // shorts.lanes
        for n in range(first, first + divide_up(word.lanes, shorts.lanes)):
            high = start.item(n | 1, shorts)
            parts.append(0 - high if n % 2 else (high << 8) - start.item(n, shorts))
        return concatenate(parts).resize(word.lanes)
