"""Convolutions for a Cortex-M4, which has no cache, 14 registers and little memory.

Maps have no halos, and a tile is a few pixels. Only the windows of one *strip* of up to four pixels
are in scratch at a time, as in CMSIS-NN's partial im2col:

    map          line                      columns                       sums
    a b c .      one window's taps, with   the lines of a strip, as the  of the tile's pixels, for
    d e f .  ->  their padding:        ->  microkernel takes them,   ->  the epilogue
    . . . .      0 0 0 0 a b 0 d e         step by step: p0 p1 p2 p3

A *panel* is the filters whose sums for one strip fill the registers. Its weights are read straight
from flash, in order. `dsp.py` has the instructions.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from popcnn.backends.cpu.ir import F32, I8, I16, I32, Index, Type, Value, Variable, minimum
from popcnn.backends.cpu.kernels import dsp
from popcnn.backends.cpu.kernels.binary import RawSumConv
from popcnn.backends.cpu.kernels.blocking import choose_tiling, pack_panels
from popcnn.backends.cpu.kernels.convolution import ConvWriter
from popcnn.backends.cpu.kernels.dsp import CarrySave, Digits, load_word
from popcnn.backends.cpu.kernels.scope import Access, Pixel, Word
from popcnn.backends.rounding import divide_up, even_share, pad_last, round_up
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair
from popcnn.plan.raw_sums import positive_counts

_STRIP = 4  # pixels, at most
_SUMS_BYTES = 1024  # of a tile, unless one strip or one pool window needs more
_COPIED_BYTES = 32  # in one pass of a loop
_UNROLLED_TAPS = 9  # of a depthwise window


class Line:
    """The taps of one window, side by side. It holds the channels of one of `groups`."""

    def __init__(self, writer: ConvWriter, groups: int, size: int) -> None:
        """Padding follows the taps, up to `size` bytes."""
        self._scope, self._conv, self._element = writer.scope, writer.conv, writer.micro.element
        self._source = writer.access.places[self._conv.source]
        self._depth = self._source.layout.planes * self._source.layout.depth // groups
        self._tap_size = self._depth * self._element.size
        self._size = self._conv.window.taps * self._tap_size
        self._is_copy = (
            self._source.layout.planes == 1 and self._source.layout.element == self._element
        )
        self._has_rows = self._is_copy and groups == 1 and self._conv.window.dilation[1] == 1

        window, spare = self._conv.window, size - self._size
        is_one_run = window.size[0] == 1 or (
            window.size[1] == self._conv.source_type.extent[1] and window.dilation[0] == 1
        )
        self._is_in_place = self._has_rows and is_one_run and not (window.is_padded or spare)
        if not self._is_in_place:
            self._start = self._scope.scratch(size)
            self._fill(self._start + self._size, spare)

    def gather(self, y: Index, x: Index, group: Index) -> Value:
        """Gives the start of a pixel's line."""
        code, window = self._scope.code, self._conv.window
        top, left = (
            code.narrow(position) * window.stride[axis] - window.pad_before[axis]
            for axis, position in enumerate((y, x))
        )
        if self._is_in_place:
            return self._in_source(top, left, 0)
        if not window.is_padded:
            self._gather_inside(top, left, group)
            return self._start
        is_inside = self._is_inside(top, left, window.span)
        if self._has_rows:
            with code.when(is_inside):
                self._gather_inside(top, left, group)
        with code.when(is_inside ^ 1 if self._has_rows else True), self._runs(top, left, 1) as run:
            target, row, column = run
            is_inside = self._is_inside(row, column, (1, 1))
            with code.when(is_inside):
                self._copy(self._in_source(row, column, group), target, 1, group)
            with code.when(is_inside ^ 1):
                self._fill(target, self._tap_size)
        return self._start

    def _gather_inside(self, top: Value, left: Value, group: Index) -> None:
        taps = self._conv.window.size[1] if self._has_rows else 1
        with self._runs(top, left, taps) as (target, row, column):
            self._copy(self._in_source(row, column, group), target, taps, group)

    @contextmanager
    def _runs(self, top: Value, left: Value, taps: int) -> Iterator[tuple[Value, Value, Value]]:
        """Loops over runs of so many taps, and gives where each lies in the line and on the map."""
        code, (height, width) = self._scope.code, self._conv.window.size
        down, across = self._conv.window.dilation
        with code.loop(0, height) as i, code.loop(0, width, taps) as j:
            row, column = code.narrow(i), code.narrow(j)
            target = self._start + (row * width + column) * self._tap_size
            yield target, top + row * down, left + column * across

    def _is_inside(self, top: Value, left: Value, span: Pair) -> Value:
        height, width = self._conv.source_type.extent
        return (top | left | (height - span[0] - top) | (width - span[1] - left)) >= 0

    def _in_source(self, row: Value, column: Value, group: Index) -> Value:
        layout, width = self._source.layout, self._conv.source_type.extent[1]
        image = self._scope.tensor(self._source, 0)
        return layout.address(image, layout.index(row, column, width), group * self._depth)

    def _copy(self, source: Value, target: Value, taps: int, group: Index) -> None:
        scope, layout = self._scope, self._source.layout
        if self._is_copy:
            for offset, type in self._words(taps * self._tap_size):
                (target + offset).store((source + offset).load(type))
            return
        with scope.code.loop(0, self._depth) as channel:
            value = (source + channel * layout.channel_size).load(layout.element)
            if normalize := self._conv.normalize:
                means = scope.constant("means", lambda: np.resize(normalize.mean, layout.channels))
                scales = scope.constant(
                    "scales", lambda: np.resize(normalize.scale, layout.channels)
                )
                number = group * self._depth + channel
                value = value.to(F32, signed=False) - means.item(number, F32)
                value *= scales.item(number, F32)
            target.set_item(channel, value)

    def _fill(self, target: Value, size: int) -> None:
        for offset, type in self._words(size):
            (target + offset).store(self._scope.code.value(self._conv.zero * 0x01010101, type))

    def _words(self, size: int) -> Iterator[tuple[Index, Type]]:
        """The offsets and types of the loads or stores that cover so many bytes."""
        for start, count in self._scope.code.pieces(size, _COPIED_BYTES):
            offset = 0
            for type in (I32, I16, I8):
                while offset + type.size <= count:
                    yield start + offset, type
                    offset += type.size


class ScalarConv(ConvWriter, ABC):
    """It computes all the sums of a tile, and leaves them in scratch for the epilogue."""

    pools_first = True
    strip = 1  # pixels

    def __init__(self, access: Access) -> None:
        super().__init__(access)
        self.digits = Digits.of(self.conv.weights.format) if self.conv.bias is None else None
        spare = _STRIP * (self.conv.groups > 1 and not self.conv.is_depthwise)  # of the last panel
        self.pitch = round_up(self.stage.domain.channels + spare, self.block) * I32.size
        most = max(_SUMS_BYTES // self.pitch, self.strip)
        self.tiling = choose_tiling(self.stage, 1, most, self._multiplied)
        self.strip = even_share(math.prod(self.tiling.extent), self.strip)
        self.sums = self.scope.scratch(self._multiplied(self.tiling.extent) * self.pitch)
        with self.code.at_entry():
            self.corner = self.tiling.first_pixel(self.scope.tile)

    def source(self, pixel: Pixel, word: Word) -> dict[str, Value]:
        top, left = self.corner
        sums = self.load_sums(pixel.y - top, pixel.x - left, word.lanes)
        if self.conv.bias is not None and self.conv.bias.any():
            sums += word.floats(self.conv.bias)
        return {self.conv.name: sums}

    def write_block(self, index: Index, channels: int) -> None:
        self._first = index * self.block
        super().write_block(index, channels)

    def load_sums(self, row: Index, column: Index, lanes: int) -> Value:
        """Of the block that is being written. Positions count from the tile's corner."""
        offset = (row * self.tiling.extent[1] + column) * self.pitch + self._first * I32.size
        return (self.sums + offset).load(self.micro.accumulator * lanes, alignment=I32.size)

    def position(self, number: Index) -> tuple[Index, Index]:
        """Of a pixel of the tile. Without padding, one past the map's edge moves onto it."""
        (top, left), (height, width) = self.corner, self.stage.domain.extent
        number, columns = self.code.narrow(number), self.tiling.extent[1]
        y, x = self.code.narrow(top) + number // columns, self.code.narrow(left) + number % columns
        if self.conv.window.is_padded:
            return y, x
        return minimum(y, height - 1), minimum(x, width - 1)

    def weight(self, words: Value, index: int) -> Value:
        """Weights that are not multiplied in pairs: 16-bit numbers, or floats for floats."""
        if self.digits is None:
            return words.item(index, F32)
        weight = self.digits.weights(words, index // 2)[index % 2]
        return weight.to(F32) if self.micro.accumulator.is_float else weight

    def packed(self, weights: Array) -> Array:
        """The words from which `weight` reads those along the last axis."""
        if self.digits is None:
            return weights
        return self.digits.pack(pad_last(weights, 2).reshape(*weights.shape[:-1], -1, 2))

    def _multiplied(self, extent: Pair) -> int:
        return round_up(math.prod(extent), even_share(math.prod(extent), self.strip))


class DepthwiseLineConv(ScalarConv):
    """Four channels of a line at a time."""

    _CHANNELS = 4

    def prepare(self) -> None:
        code, conv, micro, count = self.code, self.conv, self.micro, self._CHANNELS
        (height, width), channels = conv.window.size, self.stage.domain.channels
        taps = next(n for n in (height * width, width, 1) if n <= _UNROLLED_TAPS)
        order = [0, 1, 2, 3] if micro.element.is_float else [0, 2, 1, 3]  # as `_inputs` has
        by_tap = pad_last(conv.filters.reshape(channels, -1).T, count)
        panels = by_tap.reshape(len(by_tap), -1, count)[..., order].swapaxes(0, 1)
        packed = self.packed(panels.reshape(len(panels), -1, taps * count))
        tap_size = channels * micro.element.size
        line = Line(self, 1, len(by_tap) * tap_size + -channels % count * micro.element.size)

        with code.loop(0, math.prod(self.tiling.extent)) as pixel:
            start = line.gather(*self.position(pixel), 0)
            weights = Variable(self.scope.constant("weights", lambda: packed))
            with code.loop(0, channels, count) as first:
                totals = [code.variable(0, micro.accumulator) for _ in order]
                inputs = Variable(start + first * micro.element.size)
                with _advancing(packed, (inputs, taps * tap_size), weights) as (x, w):
                    for tap in range(taps):
                        for index, value in enumerate(self._inputs(x + tap * tap_size)):
                            total = totals[order[index]]
                            weight = self.weight(w, tap * count + index)
                            total.set(micro.step(total.get(), value, weight))
                sums = self.sums + pixel * self.pitch + first * I32.size
                for index, total in enumerate(totals):
                    (sums + index * I32.size).store(total.get(), I32.size)

    def _inputs(self, start: Value) -> list[Value]:
        if self.micro.element.is_float:
            return [start.item(index, F32) for index in range(self._CHANNELS)]
        pairs = dsp.widen_bytes(start.load(I32), self.conv.zero)
        return [half for pair in pairs for half in dsp.halves(pair)]


class ColumnConv(ScalarConv):
    """A *piece* of a line becomes some steps of a column. Each pass of the loop takes a few."""

    strip = _STRIP
    piece = 4  # bytes
    piece_steps = 1
    step_words = 1  # of one pixel's column
    most_steps = 8  # in a pass
    accumulators: int

    def __init__(self, access: Access) -> None:
        super().__init__(access)
        self.filters = self.stage.domain.channels // self.conv.groups
        self.panel = min(self.accumulators // round_up(self.strip, 2), _STRIP)

    @abstractmethod
    def entries(self) -> Array:
        """The weights as (filters, steps, entry), in the order of the words that `widen` gives."""

    @abstractmethod
    def pack(self, passes: Array) -> Array:
        """From (groups, panels, passes, steps, filters, entry) to words for the last three axes."""

    @abstractmethod
    def widen(self, piece: Value) -> list[Value]:
        """The words of a column for the piece of a line that starts here."""

    @abstractmethod
    def operands(self, inputs: Value, weights: Value, step: int) -> tuple[list[Value], list[Value]]:
        """A step's input for each pixel of the strip, and its weights for each filter."""

    def prepare(self) -> None:
        code, groups, strip = self.code, self.conv.groups, self.strip
        entries = self.entries()
        filters, steps, entry = entries.shape
        self._steps = self._steps_in_a_pass(steps)
        steps = round_up(steps, self._steps)
        rows = pad_last(entries.reshape(filters, -1), steps * entry)
        panels = pack_panels(rows, self.panel, groups)
        passes = panels.reshape(*panels.shape[:2], -1, self._steps, entry, self.panel)
        packed = self.pack(passes.swapaxes(-1, -2))

        self.pieces = steps // self.piece_steps
        self._step_size = strip * self.step_words * I32.size
        self._columns = self.scope.scratch(steps * self._step_size)
        line = Line(self, groups, self.pieces * self.piece)

        with code.loop(0, math.prod(self.tiling.extent), strip) as first:
            weights = Variable(self.scope.constant("weights", lambda: packed))
            with code.loop(0, groups) as group:
                with code.loop(0, strip) as pixel:
                    self.fill_column(line.gather(*self.position(first + pixel), group), pixel)
                sums = self.sums + first * self.pitch + group * (self.filters * I32.size)
                with code.loop(0, self.filters, self.panel) as channel:
                    self._register_tile(packed, weights, sums + channel * I32.size)

    def fill_column(self, line: Value, pixel: Index) -> None:
        size = self.piece_steps * self._step_size
        column = self._columns + pixel * (self.step_words * I32.size)
        for first, count in self.code.pieces(self.pieces, max(4 // self.step_words, 1)):
            source, target = line + first * self.piece, column + first * size
            for piece in range(count):
                for index, word in enumerate(self.widen(source + piece * self.piece)):
                    step, part = divmod(index, self.step_words)
                    offset = piece * size + step * self._step_size + part * I32.size
                    (target + offset).store(word, I32.size)

    def finished(self, total: Value, pixel: int) -> Value:
        return total

    def _register_tile(self, packed: Array, weights: Variable, sums: Value) -> None:
        micro, size = self.micro, self._step_size
        totals = {
            (pixel, filter): self.code.variable(0, micro.accumulator)
            for pixel in range(self.strip)
            for filter in range(self.panel)
        }
        with _advancing(packed, (Variable(self._columns), self._steps * size), weights) as (x, w):
            for step in range(self._steps):
                inputs, entries = self.operands(x + step * size, w, step)
                for (pixel, filter), total in totals.items():
                    total.set(micro.step(total.get(), inputs[pixel], entries[filter]))
        for (pixel, filter), total in totals.items():
            place = sums + (pixel * self.pitch + filter * I32.size)
            place.store(self.finished(total.get(), pixel), I32.size)

    def _steps_in_a_pass(self, steps: int) -> int:
        """The cheapest, counting half a step for the loop. Passes use up their words of weights."""
        in_a_word = self.digits.pairs * 2 // self.micro.macs // self.panel if self.digits else 1
        unit = max(self.piece_steps, in_a_word)
        counts: list[int] = [*range(unit, max(self.most_steps, unit) + 1, unit)]
        counts += [steps] * (steps < counts[-1])
        return min(counts, key=lambda count: divide_up(steps, count) * (2 * count + 1))


class ByteColumnConv(ColumnConv):
    """It multiplies by the weights' digits. Their lowest level times the input's total follows."""

    piece_steps = 2
    accumulators = 8
    digits: Digits

    def entries(self) -> Array:
        filters = pad_last(self.conv.filters.reshape(len(self.conv.filters), -1), self.piece)
        return filters.reshape(len(filters), -1, 2, 2).swapaxes(2, 3).reshape(len(filters), -1, 2)

    def pack(self, passes: Array) -> Array:
        return self.digits.pack(passes.reshape(*passes.shape[:3], -1, 2))

    def prepare(self) -> None:
        self._offsets = self.scope.scratch(self.strip * I32.size * bool(self.digits.format.low))
        super().prepare()

    def fill_column(self, line: Value, pixel: Index) -> None:
        self._total = self.code.variable(-self.conv.zero * self.pieces * self.piece, I32)
        super().fill_column(line, pixel)
        if self.digits.format.low:
            self._offsets.set_item(pixel, self._total.get() * self.digits.format.low)

    def widen(self, piece: Value) -> list[Value]:
        word = piece.load(I32)
        if self.digits.format.low:
            self._total.set(dsp.add_bytes(self._total.get(), word))
        return dsp.widen_bytes(word, self.conv.zero)

    def operands(self, inputs: Value, weights: Value, step: int) -> tuple[list[Value], list[Value]]:
        pairs = range(step * self.panel, (step + 1) * self.panel)
        entries = [self.digits.digits(weights, pair) for pair in pairs]
        return [load_word(inputs, pixel) for pixel in range(self.strip)], entries

    def finished(self, total: Value, pixel: int) -> Value:
        total *= self.digits.format.step
        return total + load_word(self._offsets, pixel) if self.digits.format.low else total


class FloatColumnConv(ColumnConv):
    accumulators = 16
    most_steps = 4

    def entries(self) -> Array:
        return self.conv.filters.reshape(len(self.conv.filters), -1, 1)

    def pack(self, passes: Array) -> Array:
        return self.packed(passes.reshape(*passes.shape[:3], -1))

    def widen(self, piece: Value) -> list[Value]:
        return [piece.load(I32)]

    def operands(self, inputs: Value, weights: Value, step: int) -> tuple[list[Value], list[Value]]:
        entries = [self.weight(weights, step * self.panel + filter) for filter in range(self.panel)]
        return [inputs.item(pixel, F32) for pixel in range(self.strip)], entries


class PixelColumnConv(RawSumConv, ByteColumnConv):
    """Binary weights on pixels."""

    pools_first = False

    def prepare(self) -> None:
        self.raw_offsets = np.zeros(self.filters, np.int64)
        super().prepare()

    def raw(self, row: Index, column: Index, channel: int, lanes: int) -> Value:
        return self.load_sums(row, column, lanes)


class BitColumnConv(RawSumConv, ColumnConv):
    pools_first = False
    step_words = CarrySave.words
    piece = step_words * I32.size
    accumulators = 4
    most_steps = 1

    def entries(self) -> Array:
        """They are complemented, so that the microkernel counts the bits that agree."""
        bits = ~pad_last(self.conv.weights.tap_bytes().reshape(self.filters, -1), self.piece)
        words = np.ascontiguousarray(bits).view(np.int32).reshape(self.filters, -1, self.step_words)
        return np.stack(CarrySave.encode(*words.transpose(2, 0, 1)), axis=-1)

    def pack(self, passes: Array) -> Array:
        return passes.reshape(*passes.shape[:3], -1)

    def prepare(self) -> None:
        super().prepare()
        self.raw_offsets = positive_counts(self.conv) - self.pieces * self.micro.macs

    def widen(self, piece: Value) -> list[Value]:
        return CarrySave.encode(*(piece.item(index, I32) for index in range(self.step_words)))

    def operands(self, inputs: Value, weights: Value, step: int) -> tuple[list[Value], list[Value]]:
        def triple(words: Value, number: int) -> Value:
            vector = self.code.value(0, I32 * self.step_words)
            for lane in range(self.step_words):
                vector = vector.with_lane(lane, load_word(words, number * self.step_words + lane))
            return vector

        entries = [triple(weights, filter) for filter in range(self.panel)]
        return [triple(inputs, pixel) for pixel in range(self.strip)], entries

    def raw(self, row: Index, column: Index, channel: int, lanes: int) -> Value:
        """In 16 bits if that holds them, which halves the tables of levels."""
        raw = self.load_sums(row, column, lanes)
        return raw.to(I16) if self.pieces * self.micro.macs < 2**14 else raw


@contextmanager
def _advancing(
    packed: Array, inputs: tuple[Variable, int], weights: Variable
) -> Iterator[Sequence[Value]]:
    """Loops over a panel of weights that are `packed` as (..., passes, words).

    It gives each pass's inputs and weights, and moves both pointers on. The inputs come with the
    bytes that a pass takes.
    """
    (pointer, size), (passes, words) = inputs, packed.shape[-2:]
    with weights.get().code.loop(0, passes):
        yield pointer.get(), weights.get()
        pointer.set(pointer.get() + size)
        weights.set(weights.get() + words * I32.size)
