"""Convolution on AMX, for int8, bfloat16 and binary weights.

A register takes a *strip* of up to 16 windows straight from the patch, so their starts must be
evenly spaced. A strip may run on into the next row: the windows between rows are then computed
too, and never read.

    patch    0 0 0 0 0 0        slots    0  1  2  3  .  .                  16 filters  16 filters
             0 a b c d 0                 6  7  8  9  .  .        strip 0     sums 0      sums 1
             0 e f g h 0                12 13 14 15              strip 1     sums 2      sums 3
             ..

A step multiplies up to 64 bytes of each window, for two strips and a panel of 32 filters. That
takes all eight registers. Bits become bytes first: input 0 or 1 once a tile, and weights +-1 a
panel at a time, so that in memory they stay bits.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from popcnn.backends.cpu.ir import I1, I8, I32, I64, POINTER, Function, Index, Value
from popcnn.backends.cpu.kernels.binary import BinaryConv
from popcnn.backends.cpu.kernels.blocking import (
    Panel,
    Panels,
    Tiling,
    choose_tiling,
    covered_extent,
    pack_panels,
)
from popcnn.backends.cpu.kernels.convolution import (
    ConvertingPatch,
    ConvWriter,
    Patch,
    Reduction,
    kernel_of,
)
from popcnn.backends.cpu.kernels.microkernels import Bf16Pairs, DirectMicrokernel, Int8Dot, run_taps
from popcnn.backends.cpu.kernels.scope import Access, Pixel, Word
from popcnn.backends.cpu.kernels.tile_registers import (
    MOST_ROWS,
    ROW_BYTES,
    TileRegisters,
    tile_registers,
)
from popcnn.backends.rounding import divide_up, even_share, pad_last, round_up
from popcnn.graph.tensor import BINARY, Array
from popcnn.graph.window import Pair, Window
from popcnn.plan.convolutions import Convolution

_SUMS, _INPUTS, _WEIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)  # registers
_LANES = ROW_BYTES // I32.size  # filters in a register
_PANEL, _PANEL_ROW = 2 * _LANES, 2 * ROW_BYTES  # its filters, and the bytes of a word of each

_MOST_PIXELS = 256  # in a tile; twice as many where each tile widens the weights again
_CACHED_WEIGHTS = 256 * 1024  # bytes. More are prefetched
_DENSE_IMAGES = 16  # that a dense layer is assumed to get. With one, either kernel waits on memory

# Cycles: for a product of two registers, to clear and store sums, and to configure and release.
_PRODUCT_CYCLES, _SUMS_CYCLES, _CONFIGURING_CYCLES = 16, 48, 500
_WIDENING_STRIPS = 4  # Sapphire Rapids multiplies so many by a panel in the time that it widens it


class AmxMicrokernel(DirectMicrokernel):
    """It packs words as the vector microkernel that it extends, whose `step` it does not use."""

    def registers(self, code: Function, rows: int, size: int) -> TileRegisters:
        """For strips of so many `rows`, and steps of `size` bytes."""
        sums, inputs, weights = (rows, ROW_BYTES), (rows, size), (size // I32.size, ROW_BYTES)
        return tile_registers(code, self.target, [sums] * 4 + [inputs] * 2 + [weights] * 2)

    def multiply(
        self, tiles: TileRegisters, inputs: Sequence[Value], stride: int, panel: Value, columns: int
    ) -> None:
        """One step. Each register is loaded just before its first use."""
        for row, column in itertools.product(range(len(inputs)), range(columns)):
            if column == 0:
                tiles.load(_INPUTS[row], inputs[row], stride)
            if row == 0:
                tiles.load(_WEIGHTS[column], panel + column * ROW_BYTES, _PANEL_ROW)
            operands = _SUMS[row][column], _INPUTS[row], _WEIGHTS[column]
            tiles.multiply(*operands, self.accumulator.is_float)

    def write_probe(self) -> tuple[Function, int]:
        """As `microkernels.write_probe`."""
        code, size = Function(POINTER, I64), MOST_ROWS * ROW_BYTES
        data, repeats = code.parameters
        tiles = self.registers(code, MOST_ROWS, ROW_BYTES)
        with tiles.configured(), code.loop(0, repeats):
            self.multiply(tiles, [data, data + size], ROW_BYTES, data + 2 * size, 2)
        return code, 2 * size // self.element.size * _PANEL


class Int8Tiles(AmxMicrokernel, Int8Dot):
    name = "int8 tiles"


class Bf16Tiles(AmxMicrokernel, Bf16Pairs):
    name = "bf16 tiles"


class BinaryTiles(Int8Tiles):
    name = "binary tiles"


class PixelTiles(Int8Tiles):
    name = "uint8 tiles"


def is_faster(conv: Convolution, macs_per_cycle: int) -> bool:
    """Than a vector kernel of this rate. A panel must lie in one group, and a run fill a word."""
    can_run = conv.groups == 1 or conv.weights.shape[0] // conv.groups % _PANEL == 0
    return can_run and _Steps.of(conv).depth > 0 and _macs_per_cycle(conv) > macs_per_cycle


def _macs_per_cycle(conv: Convolution) -> float:
    """By a model. Spare filters count, since they would cost a vector kernel the same."""
    filters, steps = conv.weights.shape[0] // conv.groups, _Steps.of(conv)
    extent = conv.window.output_extent(conv.source_type.extent)
    images = _DENSE_IMAGES if extent == (1, 1) else 1
    pixels, columns = images * math.prod(extent), conv.groups * divide_up(filters, _LANES)
    strips = _Strips.of(conv.window, extent, images).count
    tiles = divide_up(pixels, _most_pixels(conv))
    products = steps.count * (strips + tiles * _WIDENING_STRIPS * _takes_bits(conv))
    cycles = columns * (products * _PRODUCT_CYCLES + strips * _SUMS_CYCLES)
    return pixels * columns * _LANES * conv.fan_in / (cycles + tiles * _CONFIGURING_CYCLES)


class _AmxWriter(ConvWriter):
    """A block's sums go to scratch, a slot after another, and the epilogue finds them there."""

    micro: AmxMicrokernel
    _reduction: Reduction

    def write(self) -> tuple[int, int]:
        with self._tiles.configured():
            return super().write()

    def _choose_tiling(self) -> Tiling:
        domain, conv, most = self.stage.domain, self.conv, _most_pixels(self.conv)

        def multiplied(extent: Pair) -> int:
            strips = _Strips.of(conv.window, extent, 1).count
            return (strips + _WIDENING_STRIPS * _takes_bits(conv)) * MOST_ROWS

        work = math.prod(domain.extent) * divide_up(domain.channels, self.block)
        pixels = min(max(divide_up(2 * work, self.scope.tasks), most // 4), most)
        return choose_tiling(self.stage, self.scope.most_images, pixels, multiplied)

    def _lay_out(self, patch: Patch, scale: int = 1) -> None:
        """The input has the shape of the patch, with `scale` bytes for each of its bytes."""
        conv, window, size = self.conv, patch.window, self.micro.element.size
        steps = self._steps = _Steps.of(conv)
        strips = self._strips = _Strips.of(window, self.tiling.extent, self.tiling.images)
        self._tiles = self.micro.registers(self.code, strips.rows, steps.depth * size)
        self._panels = Panels(_PANEL, conv.groups, self.stage.domain.channels // conv.groups)
        self._pitch = min(round_up(self.stage.domain.channels, _PANEL), self.block) * I32.size
        self._sums = self.scope.scratch(strips.lines * strips.length * self._pitch)

        pixel, row = patch.pixel_size * scale, patch.row_size * scale
        self._stride = patch.size * scale if self.tiling.images > 1 else window.stride[1] * pixel
        line, first = strips.starts()
        self._origins = line * window.stride[0] * row + first * self._stride
        self._slots = line * strips.length + first

        y, x = np.indices((window.size[0], window.size[1] // steps.taps))
        runs = y * window.dilation[0] * row + x * window.dilation[1] * pixel
        starts = (runs.reshape(-1, 1) + steps.firsts() * size).reshape(-1)
        step_size = steps.depth * size * _PANEL
        self._reduction = Reduction(self.scope, starts, [0], step_size, steps.count)

    def _multiply(self, source: Value, weights: Value, panel: Panel, block: Index) -> None:
        """Sums a panel's filters for every slot."""
        scope, tiles, reduction = self.scope, self._tiles, self._reduction
        columns, pairs = divide_up(panel.count, _LANES), divide_up(self._strips.count, 2)
        is_heavy = self.conv.weights.size * self.micro.element.size > _CACHED_WEIGHTS
        sums = self._sums + (panel.first - block * self.block) * I32.size
        for first, count in self.code.pieces(self._strips.count, 2):
            strips = [first + row for row in range(count)]
            for row, column in np.ndindex(count, columns):
                tiles.zero(_SUMS[row][column])
            origins = [
                (source + scope.constant_item("origins", self._origins, n), 0) for n in strips
            ]
            with (
                reduction.chunks() as chunk,
                reduction.groups_of(chunk, origins, weights) as (step, inputs, words),
            ):
                if is_heavy and not _takes_bits(self.conv):
                    reduction.prefetch_next(chunk, step, weights, first // 2, pairs)
                self.micro.multiply(tiles, [x for x, _ in inputs], self._stride, words, columns)
            for row, strip in enumerate(strips):
                start = sums + scope.constant_item("slots", self._slots, strip) * self._pitch
                for column in range(columns):
                    tiles.store(_SUMS[row][column], start + column * ROW_BYTES, self._pitch)

    def _weights_of(self, panel: Panel) -> Value:
        def pack() -> Array:
            runs = self._steps.padded(self.conv.filters)
            return pack_panels(self.micro.pack(runs), _PANEL, self.conv.groups)

        size = self._steps.count * self._reduction.pitch
        return self.scope.constant("weights", pack) + panel.number * size

    def raw(self, row: Index, column: Index, channel: int, lanes: int) -> Value:
        """Positions count from the tile and the block. With several images, a row is an image."""
        sums = self._sums + (row * self._strips.pitch + column) * self._pitch
        return (sums + channel * I32.size).load(self.micro.accumulator * lanes)


class AmxConv(_AmxWriter):
    """For int8 and bfloat16 weights."""

    pools_first = True

    def __init__(self, access: Access) -> None:
        super().__init__(access)
        self.tiling = self._choose_tiling()
        self._patch = ConvertingPatch(self, self.tiling.extent, interleaves=True)
        self._lay_out(self._patch)

    def prepare(self) -> None:
        self._patch.gather()

    def write_block(self, index: Index, channels: int) -> None:
        group_size = self.conv.weights.shape[3] * self.micro.element.size
        for panel in self._panels.covering(self.code, index * self.block, channels):
            source = self._patch.start + panel.group * group_size
            self._multiply(source, self._weights_of(panel), panel, index)
        super().write_block(index, channels)

    def source(self, pixel: Pixel, word: Word) -> dict[str, Value]:
        conv, (top, left) = self.conv, self.tiling.first_pixel(self.scope.tile)
        sums = self.raw(pixel.image + pixel.y - top, pixel.x - left, word.offset, word.lanes)
        if conv.bias is not None:
            sums += word.floats(conv.bias)
        elif conv.zero:  # the patch keeps the zero point. The total fits, so wrapping is harmless
            sums -= word.table(
                "centres", lambda: conv.zero * conv.filters.sum((1, 2, 3), np.int64), I32
            )
        return {conv.name: sums}


class AmxPixelConv(_AmxWriter, BinaryConv):
    """For binary weights on pixels. A first layer has few, so they are kept as bytes."""

    def __init__(self, access: Access) -> None:
        super().__init__(access)
        if self.conv.groups > 1:
            self.block = self.block_in_a_group(self.block)
        self.raw_offsets = np.zeros(self.stage.domain.channels, np.int64)
        self.tiling = self._choose_tiling()
        self.patch = Patch(self, self.tiling.extent, self.conv.groups)
        self._input = self.patch.start
        self._lay_out(self.patch, scale=8 if _takes_bits(self.conv) else 1)

    def multiply(self, block: Index, channels: int) -> None:
        for panel in self._panels.covering(self.code, block * self.block, channels):
            self._multiply(self._input, self._weights_of(panel), panel, block)


class AmxBitConv(AmxPixelConv):
    """For binary weights on bits. It widens both to bytes, in scratch."""

    def __init__(self, access: Access) -> None:
        super().__init__(access)
        self._input = self.scope.scratch(8 * self.tiling.images * self.patch.size + ROW_BYTES)
        self._widened = self.scope.scratch(self._steps.count * self._reduction.pitch)

    def gather(self, group: Index) -> None:
        super().gather(group)
        with self.code.loop(0, self.scope.images * self.patch.size, I64.size) as at:
            _widen(self.patch.start + at, self._input + at * 8, clear=0)

    def _weights_of(self, panel: Panel) -> Value:
        """A run is filled up to whole steps with zeros, which no bit can stand for."""
        code, steps = self.code, self._steps
        size, filled = steps.length * _PANEL, round_up(steps.length, steps.depth) * _PANEL
        packed = self.scope.constant("weights", self._pack_bits)
        with code.loop(0, steps.runs) as run:
            bits = packed + (panel.number * steps.runs + run) * (size // 8)
            widened = self._widened + run * filled
            with code.loop(0, size // 8, _PANEL) as first:
                for at in range(0, _PANEL, I64.size):
                    _widen(bits + first + at, widened + first * 8 + at * 8, clear=-1)
            with code.loop(size, filled, ROW_BYTES) as spare:
                (widened + spare).store(code.value(0, I8 * ROW_BYTES))
        return self._widened

    def _pack_bits(self) -> Array:
        """A bit for each byte of the panels."""
        positive = pad_last(self.conv.weights.positive(), 8)
        words = self.micro.pack(positive.reshape(len(positive), 1, -1))
        panels = np.ascontiguousarray(pack_panels(words, _PANEL, self.conv.groups))
        return np.packbits(panels.view(np.uint8), bitorder="little")


@dataclass(frozen=True)
class _Steps:
    """How a window is cut into runs, and each run into steps of `depth` values."""

    runs: int
    taps: int  # in a run
    length: int  # of a run, in values
    depth: int
    is_float: bool

    @classmethod
    def of(cls, conv: Convolution) -> _Steps:
        """Only a patch of bits holds one group alone. Its pixels are whole bytes."""
        micro, bits = kernel_of(conv).microkernel, _takes_bits(conv)
        taps = run_taps(conv.window) if conv.groups == 1 or bits else 1
        length = taps * round_up(conv.weights.shape[3], 8 if bits else 1)
        is_float = micro.accumulator.is_float
        words = length // micro.macs if is_float else divide_up(length, micro.macs)
        depth = min(words, MOST_ROWS) * micro.macs
        return cls(conv.window.taps // taps, taps, length, depth, is_float)

    @property
    def count(self) -> int:
        return self.runs * divide_up(self.length, self.depth)

    def firsts(self) -> Array:
        """Where a run's steps start. Floats never pass its end, since 0 does not cancel NaN."""
        firsts = np.arange(0, self.length, self.depth)
        return np.minimum(firsts, self.length - self.depth) if self.is_float else firsts

    def padded(self, filters: Array) -> Array:
        """As (filters, runs, values), with zeros for what a run's last step must not count."""
        runs, spare = filters.reshape(len(filters), self.runs, -1), -self.length % self.depth
        at = self.length - self.length % self.depth if self.is_float else self.length
        return np.insert(runs, [at] * spare, 0, axis=2) if spare else runs


@dataclass(frozen=True)
class _Strips:
    """They cover *lines* of evenly spaced slots: a tile's rows, all of them as one, or images."""

    lines: int
    length: int  # of a line
    pitch: int  # slots from a row of the tile to the next

    @classmethod
    def of(cls, window: Window, extent: Pair, images: int) -> _Strips:
        if images > 1:
            return cls(1, images, 1)
        (rows, columns), (down, across) = extent, window.stride
        by_rows = cls(rows, columns, columns)
        pitch, rest = divmod(down * covered_extent(window, extent)[1], across)
        as_one = cls(1, (rows - 1) * pitch + columns, pitch)
        return as_one if not rest and as_one.count < by_rows.count else by_rows

    @property
    def rows(self) -> int:
        """The slots in a strip, which are the rows of its registers."""
        return even_share(self.length, MOST_ROWS)

    @property
    def count(self) -> int:
        return self.lines * divide_up(self.length, MOST_ROWS)

    def starts(self) -> tuple[Array, Array]:
        """Each strip's line, and its first slot there. A line's last strip starts early."""
        line, number = np.divmod(np.arange(self.count), self.count // self.lines)
        return line, np.minimum(number * self.rows, self.length - self.rows)


def _takes_bits(conv: Convolution) -> bool:
    return conv.kernel.input == BINARY


def _most_pixels(conv: Convolution) -> int:
    return 2 * _MOST_PIXELS if _takes_bits(conv) else _MOST_PIXELS


def _widen(bits: Value, target: Value, clear: int) -> None:
    """Stores a byte for each of 64 bits: 1 if it is set, or else `clear`."""
    ones = bits.code.value(1, I8 * ROW_BYTES)
    target.store(bits.load(I64).view(I1 * ROW_BYTES).choose(ones, clear))
