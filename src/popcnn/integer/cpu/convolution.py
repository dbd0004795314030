"""A convolution's three directions, each as one matrix multiplication on the int8 microkernels.

A *word* is 32 bits that hold four bytes or two 16-bit numbers. A *patch* is a tile of one operand
as words, with its padding. A *panel* of the other has a word for each step and each of `width`
channels. Two tables hold the geometry, so the loop is the same for every shape:

    sums[targets[row], channel] = sum of  patch[origins[row] + offsets[step]] . panel[step, channel]

                        rows                  steps                 a word holds
    FORWARD, BACKWARD   pixels                the window's words    neighbouring channels
    WEIGHTS             a filter's elements   pixels                neighbouring images
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from popcnn.backends.cpu import ir
from popcnn.backends.cpu.ir import I8, I32, I64, POINTER, Function, Index, Record, Value, minimum
from popcnn.backends.cpu.kernels import microkernels
from popcnn.backends.cpu.kernels.blocking import covered_extent
from popcnn.backends.cpu.kernels.microkernels import DirectMicrokernel, Int8Dot, Int8Pairs
from popcnn.backends.cpu.memory import ALIGNMENT
from popcnn.backends.cpu.target import Target
from popcnn.backends.rounding import divide_up, even_share
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair, Window
from popcnn.integer.cpu.elementwise import Elements
from popcnn.integer.cpu.tasks import Table, TaskScope, fill, share
from popcnn.integer.numbers import INT8, INT32
from popcnn.integer.program.kernel import CHANNEL_MULTIPLE, Direction, Product, padded

WORD = I32.size
_BIAS = 0x80
_MOST_VECTORS = 4
_MOST_ROWS = 8  # each has a pointer in a general register
_UNROLLED_STEPS = 2  # with more, LLVM spills sums

_ALIASING_PITCH = 512  # pixels a multiple of this apart would meet in a few sets of the cache

_TILE_BYTES = 16 * 1024  # of sums
_LEAST_PIXELS = 48  # in a tile, so that a panel is worth bringing into the cache

_MOST_TERMS = INT32 // INT8**2  # of a 32-bit sum
_TILE_STEPS = 192
_ATOMIC_TERMS = 512  # an atomic addition takes as long as this many multiplications


class Convolution:
    """FORWARD and BACKWARD. Panels hold filters.

    With a stride, the inputs of a BACKWARD fall into classes by their remainders. Each class is a
    convolution of stride 1 with some of the taps, so no zeros are multiplied.
    """

    def __init__(self, scope: TaskScope, product: Product) -> None:
        self._scope, self._product, self._channels = scope, product, scope.kernel.channels
        is_forward = product.direction is Direction.FORWARD
        size = product.input_size if is_forward else product.output_size
        depth = product.in_channels if is_forward else product.out_channels
        self._source = Source(scope.slot(0), product.images, size, padded(depth), depth)
        is_unsigned = is_forward and product.input_is_unsigned
        self._matmul = _Matmul(scope, self._channels, is_unsigned)
        self._down, self._across = down, across = _Axis.of(product, 0), _Axis.of(product, 1)
        row_size = len(down.classes) * across.size * self._channels * WORD
        most_rows = max(_TILE_BYTES // row_size, divide_up(_LEAST_PIXELS, across.count))
        self._tiles = tiles = Tiles.of(product.images, down.count, most_rows, scope.parts)
        scope.parts = min(scope.parts, tiles.count)
        self._height = min(tiles.rows * len(down.classes), down.size)  # of a tile's results
        self._rows, self._columns = down.reach(tiles.rows), across.reach(across.count)
        shape = tiles.images, len(self._rows), len(self._columns)
        left, bias = self._columns.start, self._matmul.bias
        self._patch = Patch(scope, self._matmul, self._source, shape, left, False, bias)
        self._sums_size = tiles.images * self._height * across.size * self._channels * WORD

    def write(self, elements: Elements) -> None:
        scope, matmul, down, across = self._scope, self._matmul, self._down, self._across
        remainders = itertools.product(range(len(down.classes)), range(len(across.classes)))
        classes = [each for each in itertools.starmap(self._prepare_class, remainders) if each]
        sums = scope.take(self._sums_size + self._channels * WORD)
        patch, pitch = self._patch, matmul.width * WORD
        with scope.code.loop(*share(self._tiles.count, scope.part, scope.parts)) as tile:
            image, row = self._tiles.corner(tile)
            patch.pack(image, row * down.stride + self._rows.start)
            for rows, (offsets, steps), panels in classes:
                with scope.code.loop(0, self._channels, matmul.width) as channel:
                    initial = panels + channel * ((steps + 1) * WORD)
                    panel, target = (initial + pitch, pitch), sums + channel * WORD
                    matmul.multiply(patch.start, rows, (offsets, steps), panel, target, initial)
            top, last = row * len(down.classes), image + self._tiles.images
            bottom = minimum(top + self._height, down.size)
            end = (minimum(last, self._product.images) - 1) * down.size + bottom
            elements.run((image * down.size + top) * across.size, end * across.size, sums)

    def _prepare_class(self, row: int, column: int) -> tuple[Table, Table, Value] | None:
        """Its tables of rows and of offsets, and its panels; or None if it has no results."""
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
        if not targets.size:
            return None
        offsets, sources = [], []  # of each tap: in the patch, and in a filter
        for (i, lower), (j, right) in itertools.product(
            down.classes[row].items(), across.classes[column].items()
        ):
            lower, right = lower - self._rows.start, right - self._columns.start
            offsets.append(lower * patch.row_pitch + right * patch.pitch)
            sources.append((i * self._product.window[1] + j) * self._source.pitch)
        words = np.arange(patch.words)
        return (
            self._scope.table(self._matmul.row_table(origins, targets, self._sums_size)),
            self._scope.table(np.add.outer(offsets, words * WORD).ravel()),
            self._pack_filters(np.add.outer(sources, words * self._matmul.depth).ravel()),
        )

    def _pack_filters(self, sources: Array) -> Value:
        """Each panel starts with a row that holds the initial sums."""
        scope, matmul, steps = self._scope, self._matmul, len(sources)
        code, width, pitch = scope.code, matmul.width, matmul.width * WORD
        panels, (table, _) = scope.take((steps + 1) * self._channels * WORD), scope.table(sources)
        with code.loop(0, self._channels, width) as first:
            initial = panels + first * ((steps + 1) * WORD)
            fill(initial, pitch)
            if steps:
                with code.loop(0, width, CHANNEL_MULTIPLE) as lane, code.loop(0, steps) as step:
                    words = self._filter_words(first + lane, table.item(step, I64))
                    (initial + (step + 1) * pitch + lane * WORD).store(words)
                matmul.subtract_bias(initial, initial + pitch, pitch, steps)
        return panels

    def _filter_words(self, first: Index, offset: Value) -> Value:
        size = self._product.window[0] * self._product.window[1] * self._source.pitch
        start = self._scope.slot(1) + first * size + offset
        piece = ir.integer(8 * self._matmul.depth)
        pieces = self._scope.code.value(0, piece * CHANNEL_MULTIPLE)
        for lane in range(CHANNEL_MULTIPLE):
            pieces = pieces.with_lane(lane, (start + lane * size).load(piece))
        return self._matmul.words(pieces.as_lanes(I8))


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


class WeightGradient:
    """WEIGHTS. Panels hold gradients. Any tap and any stride is only an offset in the patch."""

    def __init__(self, scope: TaskScope, product: Product) -> None:
        self._scope, self._product = scope, product
        channels, (height, width) = padded(product.out_channels), product.output_size
        self._matmul = matmul = _Matmul(scope, channels, product.input_is_unsigned)
        panels, terms = channels // matmul.width, product.images * height * width
        channel_parts, pixel_parts = _split(panels, terms, scope.parts)
        images = divide_up(product.images, matmul.depth)
        self._tiles = Tiles.of(images, height, _TILE_STEPS // width, pixel_parts)
        self._pixel_parts = min(pixel_parts, self._tiles.count)
        scope.parts = channel_parts * self._pixel_parts
        self._channels = channels // channel_parts  # of one part
        self._first = scope.part // self._pixel_parts * self._channels
        # A panel's sums are (elements, width). A row for the bias and a spare one follow them.
        self._elements = math.prod(product.window) * padded(product.in_channels)
        self._pitch = matmul.width * WORD
        self._size = (self._elements + 2) * self._channels * WORD
        self._sums = scope.take(self._size)

    def write(self) -> None:
        scope, matmul, product = self._scope, self._matmul, self._product
        code, tiles = scope.code, self._tiles
        inputs, gradients = self._patches()
        rows, (offsets, steps) = self._tables(inputs)
        flush_interval = _MOST_TERMS // matmul.depth
        held = code.variable(0)  # steps in the sums
        fill(self._sums, self._size)
        part = scope.part % self._pixel_parts
        with code.loop(*share(tiles.count, part, self._pixel_parts)) as tile:
            image, row = tiles.corner(tile)
            inputs.pack(image, row * product.stride[0] - product.padding[0])
            gradients.pack(image, row)
            for step, count in code.pieces(steps, flush_interval):
                if steps * tiles.count > flush_interval:
                    with code.when(held.get() + count > flush_interval):
                        self._add_to_totals()
                        fill(self._sums, self._size)
                        held.set(0)
                    held.set(held.get() + count)
                with code.loop(0, self._channels, matmul.width) as channel:
                    panel = gradients.start + step * gradients.pitch + channel * WORD
                    sums = self._sums + channel * ((self._elements + 2) * WORD)
                    tables = rows, (offsets + step * I64.size, count)
                    matmul.multiply(inputs.start, *tables, (panel, gradients.pitch), sums, None)
                    bias = sums + self._elements * self._pitch
                    matmul.subtract_bias(bias, panel, gradients.pitch, count)
        self._add_to_totals()

    def _patches(self) -> tuple[Patch, Patch]:
        scope, matmul, product = self._scope, self._matmul, self._product
        outputs = self._tiles.images, self._tiles.rows, product.output_size[1]
        rows, columns = covered_extent(Window(product.window, product.stride), outputs[1:])
        images, depth = product.images, product.in_channels
        inputs = Source(scope.slot(1), images, product.input_size, padded(depth), depth)
        start, pitch = scope.slot(0) + self._first, padded(product.out_channels)
        gradients = Source(start, images, product.output_size, pitch, self._channels)
        shape, left = (outputs[0], rows, columns), -product.padding[1]
        return (
            Patch(scope, matmul, inputs, shape, left, True, matmul.bias),
            Patch(scope, matmul, gradients, outputs, 0, True, 0),
        )

    def _tables(self, inputs: Patch) -> tuple[Table, Table]:
        """Of rows, and of offsets."""
        product, tiles = self._product, self._tiles
        row, column, channel = np.indices((*product.window, product.in_channels))
        origins = row * inputs.row_pitch + column * inputs.pitch + channel * WORD
        elements = (row * product.window[1] + column) * padded(product.in_channels) + channel
        spare = (self._elements + 1) * self._pitch
        rows = self._matmul.row_table(origins, elements * self._pitch, spare)
        image, y, x = np.indices((tiles.images, tiles.rows, product.output_size[1]))
        offsets = y * product.stride[0] * inputs.row_pitch + x * product.stride[1] * inputs.pitch
        offsets += image * inputs.image_pitch
        return self._scope.table(rows), self._scope.table(offsets.ravel())

    def _add_to_totals(self) -> None:
        """It transposes the sums, 16 elements at a time so that they stay in the cache."""
        code, width, depth = self._scope.code, self._matmul.width, self._product.in_channels
        with (
            code.loop(0, self._channels, width) as channel,
            code.loop(0, self._elements, padded(depth)) as tap,
        ):
            sums = self._sums + channel * ((self._elements + 2) * WORD)
            for start, count in code.pieces(depth, CHANNEL_MULTIPLE):
                with code.loop(0, width) as lane:
                    first = (self._first + channel + lane) * self._elements + tap + start
                    totals = Record(self._scope.slot(2) + first * I64.size)
                    column = sums + lane * WORD + (tap + start) * self._pitch
                    bias = (sums + self._elements * self._pitch).item(lane, I32)
                    for i in range(count):
                        value = column.item(i * width, I32)
                        value = (value + bias if self._matmul.bias else value).to(I64)
                        if self._pixel_parts > 1:
                            totals.update(i, "add", value)
                        else:
                            totals[i] = totals[i] + value


def _split(panels: int, terms: int, parts: int) -> tuple[int, int]:
    """Parts of the channels, and parts of the pixels. The latter must add atomically."""
    splits = [(n, m) for n in range(1, parts + 1) if panels % n == 0 for m in (1, parts // n)]
    return min(splits, key=lambda x: (terms / x[1] + (x[1] > 1) * _ATOMIC_TERMS) / x[0])


@dataclass(frozen=True)
class Source:
    start: Value
    images: int
    size: Pair
    pitch: int  # its padded channels
    channels: int  # those to take


@dataclass(frozen=True)
class Tiles:
    """A tile is a band of one image's rows, or several whole images."""

    images: int
    rows: int
    bands: int  # in an image
    count: int

    @staticmethod
    def of(images: int, rows: int, most_rows: int, parts: int) -> Tiles:
        most_rows = max(min(most_rows, divide_up(images * rows, parts)), 1)
        band = even_share(rows, most_rows)
        together = even_share(divide_up(images, parts), max(most_rows // rows, 1))
        bands = divide_up(rows, band)
        return Tiles(together, band, bands, divide_up(images, together) * bands)

    def corner(self, tile: Index) -> tuple[Index, Index]:
        """Its first image and row."""
        return tile // self.bands * self.images, tile % self.bands * self.rows


class Patch:
    """A tile of an `int8` array as words in scratch, so that no loop meets a border.

        plain         | c0 c1 c2 c3 | c4 c5 c6 c7 | ..      a word holds neighbouring channels
        interleaved   | c0 c0 c0 c0 | c1 c1 c1 c1 | ..      a word holds neighbouring images

    `shape` is its images, rows and columns, and `left` the source's column at its first.
    """

    def __init__(
        self,
        scope: TaskScope,
        matmul: _Matmul,
        source: Source,
        shape: tuple[int, int, int],
        left: int,
        interleaves: bool,
        bias: int,
    ) -> None:
        self._code, self._matmul, self._source = scope.code, matmul, source
        self._shape, self._left, self._bias = shape, left, bias
        self._images = matmul.depth if interleaves else 1  # in a word
        self._channels = matmul.depth // self._images
        self.words = divide_up(source.channels, self._channels)  # of a pixel
        self.pitch = self.words * WORD
        if self.pitch % _ALIASING_PITCH == 0:
            self.pitch += ALIGNMENT
        self.row_pitch = shape[2] * self.pitch
        self.image_pitch = shape[1] * self.row_pitch
        self.start = scope.take(shape[0] * self.image_pitch)
        if left < 0 or left + shape[2] > source.size[1]:
            fill(self.start, shape[0] * self.image_pitch, bias)

    def pack(self, first: Index, top: Index) -> None:
        """From image `first`, where interleaved images count as one. What lies outside is 0."""
        code, source, (height, width) = self._code, self._source, self._source.size
        with code.loop(0, self._shape[0]) as neighbour, code.loop(0, self._shape[1]) as row:
            target = self.start + neighbour * self.image_pitch + row * self.row_pitch
            y, image = (code.value(x, I64) for x in (top + row, (first + neighbour) * self._images))
            inside = (y >= 0) & (y < height) & (image < source.images)
            with code.when(inside ^ 1):
                fill(target, self.row_pitch, self._bias)
            with code.when(inside):
                images = [minimum(image + i, source.images - 1) for i in range(self._images)]
                lines = [source.start + (y + i * height) * (width * source.pitch) for i in images]
                mask = self._mask(image)
                with code.loop(max(self._left, 0), min(self._left + self._shape[2], width)) as x:
                    pixels = [line + x * source.pitch for line in lines]
                    self._copy(pixels, mask, target + (x - self._left) * self.pitch)

    def _mask(self, image: Value) -> Value | None:
        """The bits of a word that belong to images which exist."""
        last = self._source.images % self._images
        if not last:
            return None
        bits = self._code.value((1 << I32.bits // self._images * last) - 1, I32)
        return (image + self._images > self._source.images).choose(bits, -1)

    def _copy(self, pixels: list[Value], mask: Value | None, target: Value) -> None:
        count = CHANNEL_MULTIPLE
        order = [image * count + lane for lane in range(count) for image in range(self._images)]
        for word, length in self._code.pieces(self.words, count // self._channels):
            loaded = [(pixel + word * self._channels).load(I8 * count) for pixel in pixels]
            words = self._matmul.words(ir.concatenate(loaded).shuffle(order))
            if mask is not None:
                words &= mask.broadcast(words.type.lanes)
            if self._bias:
                words = (words.as_lanes(I8) ^ self._bias).as_lanes(I32)
            (target + word * WORD).store(words.resize(length))


class _Uint7Pairs(Int8Pairs):
    """After a ReLU, input is below 128. `pmaddubsw` then cannot saturate, so bytes stay bytes."""

    macs, element = 4, I8

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        pairs = self.target.multiply_byte_pairs(x.as_lanes(I8), w.as_lanes(I8))
        ones = x.code.value(1, pairs.type)
        return super().step(accumulator, pairs.view(x.type), ones.view(x.type))


def _choose_microkernel(target: Target, is_unsigned: bool) -> tuple[DirectMicrokernel, int]:
    """With the registers that a step needs beside its sums and weights."""
    if target.has_dot_product:
        return Int8Dot(target), 2
    if is_unsigned and target.isa.vector_bytes >= 32:
        return _Uint7Pairs(target), 3
    return Int8Pairs(target), 10 if target.isa.name == "neon" else 2  # NEON takes words apart


class _Matmul:
    """The loops around the register tile, as a function that all kernels of a module share."""

    def __init__(self, scope: TaskScope, channels: int, patch_is_unsigned: bool) -> None:
        target, registers = scope.target, scope.target.isa.registers
        self._scope, (self._micro, spare) = scope, _choose_microkernel(target, patch_is_unsigned)
        self.depth, self._vector = self._micro.macs, self._micro.vector  # values in a word
        # vpdpbusd takes the patch as unsigned, so 128 is added to signed bytes, and made up for.
        wants_unsigned = target.has_dot_product and not target.has_signed_dot_product
        self.bias = _BIAS if wants_unsigned and not patch_is_unsigned else 0
        widest = _MOST_VECTORS * self._vector.lanes if registers > 16 else CHANNEL_MULTIPLE
        self.width = math.gcd(channels, widest)
        self._vectors = self.width // self._vector.lanes
        self.rows = min((registers - spare) // self._vectors - 1, _MOST_ROWS)

    def words(self, values: Value) -> Value:
        """From a vector of bytes."""
        return values.to(self._micro.element).as_lanes(I32)

    def row_table(self, origins: Array, targets: Array, spare_target: int) -> Array:
        """In bytes. Rows that only fill the last register tile go to the spare target."""
        filling = np.tile([0, spare_target], (-origins.size % self.rows, 1))
        return np.concatenate([np.stack([origins.ravel(), targets.ravel()], 1), filling])

    def multiply(
        self,
        patch: Value,
        rows: Table,
        offsets: Table,
        panel: tuple[Value, int],
        sums: Value,
        initial: Value | None,
    ) -> None:
        """The panel comes with its pitch. Each row of sums starts as `initial`, or as it was."""
        name = self._scope.module.add_once("multiply", self._loop(accumulates=initial is None))
        start = sums if initial is None else initial
        self._scope.code.call(name, patch, *rows, *offsets, *panel, sums, start)

    def subtract_bias(self, sums: Value, panel: Value, pitch: int, steps: Index) -> None:
        """Takes from one row of sums what the bias adds to every row."""
        if not self.bias:
            return
        code = self._scope.code
        bias = code.value(self.bias, I8 * self._vector.size).view(self._vector)
        excess = [code.variable(0, self._vector) for _ in range(self._vectors)]
        with code.loop(0, steps) as step:
            for column, total in enumerate(excess):
                w = (panel + step * pitch).item(column, self._vector)
                total.set(self._micro.step(total.get(), bias, w))
        for column, total in enumerate(excess):
            place = sums + column * self._vector.size
            place.store(place.load(self._vector) - total.get())

    def _loop(self, accumulates: bool) -> Function:
        code = Function(POINTER, POINTER, I64, POINTER, I64, POINTER, I64, POINTER, POINTER)
        patch, table, rows, offsets, steps, panel, pitch, sums, initial = code.parameters
        whole, vector = steps - steps % _UNROLLED_STEPS, self._vector
        with code.loop(0, rows, self.rows) as first:
            entries = table + first * (2 * I64.size)
            origins = [patch + entries.item(2 * row) for row in range(self.rows)]
            zeros = [code.value(0, vector)] * self._vectors
            tile = microkernels.RegisterTile(self._micro, self.rows, zeros, pins_weights=True)
            cursor = code.variable(panel)
            for start, stop, count in ((0, whole, _UNROLLED_STEPS), (whole, steps, 1)):
                with code.loop(start, stop, count) as step:
                    for later in range(count):  # one at a time: offsets are known only at run time
                        offset = offsets.item(step + later)
                        tile.multiply([(x + offset, 0) for x in origins], [0], cursor.get(), 0)
                        cursor.set(cursor.get() + pitch)
            opcode = "sub" if self._micro.subtracts else "add"
            for row, totals in enumerate(tile.rows):
                target = entries.item(2 * row + 1)
                for column, total in enumerate(totals):
                    before = (initial + target if accumulates else initial).item(column, vector)
                    place = sums + target + column * vector.size
                    place.store(before.binary(opcode, total.get()))
        return code
