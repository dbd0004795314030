"""Direct convolution with float32 or int8 weights: no im2col, and for floats often no patch.

The order of its loops keeps the weights in the first-level cache:

    light weights, which fit whole         heavy weights
        for each strip of pixels:              for each panel, and each chunk of its weights:
            for each panel                         for each strip of the tile's pixels

A short epilogue with no pool runs on the sums while they are still in registers. Otherwise they
wait for it in scratch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from popcnn.backends.cpu import memory
from popcnn.backends.cpu.ir import F32, I64, Index, Value, Variable, concatenate, minimum
from popcnn.backends.cpu.kernels import blocking
from popcnn.backends.cpu.kernels.blocking import Panel, Panels, TileShape, Tiling, pack_panels
from popcnn.backends.cpu.kernels.convolution import (
    Chunk,
    ConvertingPatch,
    ConvWriter,
    Reduction,
)
from popcnn.backends.cpu.kernels.microkernels import DirectMicrokernel, Origin, RegisterTile
from popcnn.backends.cpu.kernels.scope import Access, Pixel, Scope, Word
from popcnn.backends.cpu.memory import ALIGNMENT, WORD, Haloed, Interleaved, Owner
from popcnn.backends.rounding import divide_up, round_up
from popcnn.graph import operations as ops
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair

_WHOLE_WINDOW, _LONGEST_GROUP = 27, 8  # steps that are unrolled

# An epilogue that runs on registers is written once for each of them, so it must be short.
_MOST_FUSED_STEPS = 8
_STEPS_OF_A_RESCALE = 3

_LIGHT_BYTES = 24 * 1024  # of all weights
_CHUNK_BYTES = 16 * 1024  # of a heavy panel: half of a first-level cache
_INPUT_BYTES = 384 * 1024  # of a tile, which all panels read from the second-level cache
_STREAMED_BYTES = 32 * 1024  # of a tile's patch and sums, if they are read once
_LEAST_PIXELS, _MOST_PIXELS = 64, 256  # in a tile, to repay bringing in heavy weights
_LEAST_LIGHT_PIXELS = 12
_STREAMED_ROW_COST = 4.0  # in pixels, to start a row that is read once

_SHORT_PIXEL_BYTES = 1536  # the CPU's prefetcher does not follow shorter pixels
_LONGEST_STRIDE = 2  # of a depthwise convolution whose input is prefetched


class DirectConv(ConvWriter):
    micro: DirectMicrokernel
    pools_first = True

    def __init__(self, access: Access, outer: DirectConv | None = None) -> None:
        """A chained stage runs inside the kernel of the `outer` one, on the same tiles."""
        super().__init__(access)
        scope, conv, micro, domain = self.scope, self.conv, self.micro, self.stage.domain
        self.chained: Access | None = None  # the depthwise stage that runs inside this one
        self._stream: tuple[Variable, int] | None = None  # where to prefetch its input, how much

        shape = blocking.choose_tile_shape(conv, domain.extent, scope.most_images, micro)
        width, groups = shape.vectors * micro.vector.lanes, 1 if micro.is_depthwise else conv.groups
        panels = self._panels = Panels(width, groups, domain.channels // groups)
        if groups > 1 and panels.filters < (lanes := micro.vector.lanes):
            self.slow_notes.append(f"a group's filters fill {panels.filters} of {lanes} lanes")
        is_small = conv.filters.size * micro.element.size <= _LIGHT_BYTES
        self._is_light = micro.is_depthwise or is_small
        # A group's panels may start anywhere in a word, so their sums are lined up in scratch.
        self._is_fused = groups == 1 and (outer is not None or _has_short_epilogue(access))

        whole_words = math.lcm(width, WORD)
        self.block = max(whole_words, 2 * WORD)
        if self._is_light and self._is_fused:
            self.block = round_up(domain.channels, width)
        # A group's panel may pass either end of a block, so a pixel's sums have margins.
        self._margin = width if groups > 1 else 0
        sums = min(self.block, round_up(domain.channels, whole_words)) + 2 * self._margin
        self._pitch = 0 if self._is_fused else sums * micro.accumulator.size
        self.tiling = outer.tiling if outer else self._choose_tiling(shape)
        self._strips = _Strips(scope, self.tiling, domain.extent, shape)
        self._input = _Input(self)

        offsets, entries = self._input.steps()
        group, pitch = micro.unrolled(_steps_in_a_group(offsets)), width * micro.lane.size
        interval = len(offsets) if self._is_light else max(_CHUNK_BYTES // pitch, group)
        in_group = offsets[:group].tolist()
        self._reduction = Reduction(scope, offsets[::group], in_group, pitch, interval)
        pack = functools.partial(pack_panels, width=width, groups=groups)
        self._weights = scope.constant((self, "weights"), lambda: pack(entries))
        self._initial = scope.constant((self, "initial"), lambda: pack(self._initial_sums()))
        flushed = self._strips.count * self._strips.pixels * (self._reduction.chunk_count > 1)
        self._partial = scope.scratch(flushed * pitch)
        self._sums = scope.scratch(scope.most_images * math.prod(self.tiling.extent) * self._pitch)

    def prepare(self) -> None:
        if self._input.patch:
            self._input.patch.gather()
        self._strips.prepare()
        if self.chained is not None:
            self._run_chained(self.chained)

    def write_block(self, index: Index, channels: int) -> None:
        code, reduction, strips = self.code, self._reduction, self._strips
        first = index * self.block
        if self._is_light:
            for strip in strips:
                self._input.prefetch_next_tile(strip.before // strips.pixels, strips.count)
                for panel in self._panels.covering(code, first, channels):
                    self._register_tile(strip, panel, Chunk(0, reduction.groups, None), first)
        else:
            for panel in self._panels.covering(code, first, channels):
                with reduction.chunks() as chunk:
                    for strip in strips:
                        self._register_tile(strip, panel, chunk, first)
        if not self._is_fused:
            super().write_block(index, channels)

    def source(self, pixel: Pixel, word: Word) -> dict[str, Value]:
        type = self.micro.accumulator
        sums = (self._in_scratch(pixel) + word.offset * type.size).load(type * word.lanes)
        return {self.conv.name: sums}

    def _choose_tiling(self, shape: TileShape) -> Tiling:
        stage, conv, images = self.stage, self.conv, self.scope.most_images
        depth = conv.source_type.channels * self.micro.element.size * math.prod(conv.window.stride)
        is_outer = self.access.places[conv.source].owner is Owner.TILE  # then only tiles are shared
        blocks = 1 if is_outer else divide_up(stage.domain.channels, self.block)
        most = divide_up(math.prod(stage.domain.extent) * blocks, self.scope.tasks)
        if not self._is_light:
            most = max(min(most, _INPUT_BYTES // depth, _MOST_PIXELS), _LEAST_PIXELS)
            return blocking.choose_tiling(stage, images, most, shape.multiplied, stops_at_edge=True)
        gathers = is_outer or not _reads_in_place(self)
        if streamed := depth * gathers + self._pitch:
            most = min(most, max(_STREAMED_BYTES // streamed, _LEAST_PIXELS))
        most = max(most, _LEAST_LIGHT_PIXELS)
        return blocking.choose_tiling(stage, images, most, shape.multiplied, _STREAMED_ROW_COST)

    def _initial_sums(self) -> Array:
        """As (filters, 1): the bias, or what cancels the zero point that is left in the patch."""
        conv = self.conv
        if conv.bias is not None:
            return conv.bias[:, None]
        left = conv.zero - self.micro.shift(conv.zero)
        sums: Array = -left * conv.filters.sum(axis=(1, 2, 3), dtype=np.int64)[:, None]
        return sums.astype(self.micro.accumulator.dtype)  # the total fits, so wrapping is harmless

    def _run_chained(self, access: Access) -> None:
        """Computes the tile of the depthwise stage that this one is about to read."""
        scope, tiling, domain = self.scope, self.tiling, access.stage.domain
        (top, left), (rows, columns) = tiling.first_pixel(scope.tile), tiling.extent
        ((result, _),), width = access.destinations, domain.extent[1]
        scope.keep_in_scratch(result, top * width + left, (rows - 1) * width + columns)
        depthwise = DepthwiseConv(access, outer=self)
        depthwise.prepare()
        depthwise.write_block(0, domain.channels)
        self.shares_blocks = False  # or each thread would compute the tile again
        if columns == width and tiling.grid[0] > 1:
            # Each register tile prefetches its share of what the next tile's depthwise stage reads.
            start, size = depthwise.input_of_next_tile()
            panels = divide_up(self.stage.domain.channels, self._panels.width)
            shares = self._strips.count * panels * self._reduction.chunk_count
            self._stream = Variable(start), round_up(divide_up(size, shares), ALIGNMENT)

    def _register_tile(self, strip: _Strip, panel: Panel, chunk: Chunk, block: Index) -> None:
        code, micro, reduction = self.code, self.micro, self._reduction
        vectors = divide_up(panel.count, micro.vector.lanes)
        start = self._initial + panel.number * reduction.pitch
        initial = [start.item(column, micro.sum_type) for column in range(vectors)]
        if chunk.is_first is not None:
            initial = [chunk.is_first.choose(sums, 0) for sums in initial]
        tile = RegisterTile(micro, len(strip.pixels), initial)
        channel = self._first_channel(panel) * self._input.channel_size
        origins = [(at + channel, right) for at, right in map(self._input.origin, strip.pixels)]
        all_weights = self._weights_of(panel)
        self._prefetch(strip, panel)
        with reduction.groups_of(chunk, origins, all_weights) as (group, inputs, weights):
            if not self._is_light:
                number = strip.before // self._strips.pixels
                reduction.prefetch_next(chunk, group, all_weights, number, self._strips.count)
            self._multiply(tile, inputs, weights, panel)

        totals = [total.get() for row in tile.rows for total in row]
        if chunk.is_first is None:
            self._hand_over(strip, panel, totals, block)
            return
        parts = {index * micro.vector.size: total for index, total in enumerate(totals)}
        parts = reduction.flush(chunk, self._partial + strip.before * reduction.pitch, parts)
        with code.when(chunk.end >= reduction.groups):
            self._hand_over(strip, panel, list(parts.values()), block)

    def _first_channel(self, panel: Panel) -> Index:
        """Of the input that a panel reads."""
        return panel.group * (self.conv.source_type.channels // self.conv.groups)

    def _weights_of(self, panel: Panel) -> Value:
        return self._weights + panel.number * (self._reduction.steps * self._reduction.pitch)

    def _prefetch(self, strip: _Strip, panel: Panel) -> None:
        if self._is_fused and not self._is_light:
            # A heavy panel writes only a line or two of each pixel: no pattern for the prefetcher.
            for pixel in strip.pixels:
                for offset in range(0, panel.count, ALIGNMENT // self.micro.accumulator.size):
                    self.access.prefetch(pixel, panel.first + offset)
        if self._stream is not None:
            cursor, size = self._stream
            with self.code.loop(0, size, ALIGNMENT) as line:
                (cursor.get() + line).prefetch()
            cursor.set(cursor.get() + size)

    def _multiply(
        self, tile: RegisterTile, inputs: list[Origin], weights: Value, panel: Panel
    ) -> None:
        """Writes a group of steps."""
        if not self._is_light and self._input.pixel_size <= _SHORT_PIXEL_BYTES:
            next_strip = len(inputs) * self._input.pixel_size * self.conv.window.stride[1]
            for start, right in inputs:
                (start + (right + next_strip)).prefetch(level=1)
        tile.multiply(inputs, self._reduction.offsets, weights, self._reduction.pitch)

    def _hand_over(self, strip: _Strip, panel: Panel, totals: list[Value], block: Index) -> None:
        """Gives a register tile's finished sums, pixel after pixel, to the epilogue or scratch."""
        vectors, lanes = len(totals) // len(strip.pixels), self.micro.vector.lanes
        together = max(memory.LEAST_LANES // lanes, 1)
        for number, pixel in enumerate(strip.pixels):
            row = totals[number * vectors : (number + 1) * vectors]
            if self._is_fused:
                for column in range(0, vectors, together):
                    count = min(panel.count - column * lanes, together * lanes)
                    word = Word(self.scope, panel.first, column * lanes, count)
                    sums = concatenate(row[column : column + together]).resize(word.lanes)
                    self.finish(pixel, word, {self.conv.name: sums})
            else:
                start = self._in_scratch(replace(pixel, right=0))
                start += (panel.first - block) * self.micro.accumulator.size
                for column, sums in enumerate(row):
                    (start + (pixel.right * self._pitch + column * sums.type.size)).store(sums)

    def _in_scratch(self, pixel: Pixel) -> Value:
        number = self.tiling.pixel_number(self.tiling.first_pixel(self.scope.tile), pixel)
        return self._sums + (number * self._pitch + self._margin * self.micro.accumulator.size)


class DepthwiseConv(DirectConv):
    """A lane is one channel, so nothing is broadcast.

    input     a b c d e f        Each vector of input is loaded once, and goes into the sums of
    pixel 0   0 1 2              all pixels of the register tile whose windows cover it.
    pixel 1     0 1 2
    pixel 2       0 1 2
    """

    def input_of_next_tile(self) -> tuple[Value, int]:
        """Where the rows start that only the tile below reads, and their size in bytes."""
        window, rows = self.conv.window, self.tiling.extent[0]
        below = Pixel(0, self.tiling.first_pixel(self.scope.tile)[0] + rows, 0)
        shared = max(window.span[0] - window.stride[0], 0) * self._input.row_size
        return self._input.origin(below)[0] + shared, rows * window.stride[0] * self._input.row_size

    def _first_channel(self, panel: Panel) -> Index:
        return panel.first

    def _prefetch(self, strip: _Strip, panel: Panel) -> None:
        """Fetches a share of the next strip's input, from the rows that no strip above has read."""
        window, input, size = self.conv.window, self._input, self.conv.source_type.size
        is_cached = input.patch is not None or size * F32.size < memory.UNCACHED_BYTES
        if is_cached or max(window.stride) > _LONGEST_STRIDE:
            return
        pixels = len(strip.pixels) * window.stride[1]
        share = pixels * self._reduction.pitch
        start = input.origin(strip.pixels[0])[0] + panel.number * share
        for row in range(window.span[0])[-window.stride[0] :]:
            for line in range(0, share, ALIGNMENT):
                (start + (row * input.row_size + pixels * input.pixel_size + line)).prefetch()

    def _multiply(
        self, tile: RegisterTile, inputs: list[Origin], weights: Value, panel: Panel
    ) -> None:
        vector, starts = self.micro.vector, {start.name: start for start, _ in inputs}
        uses: dict[tuple[int, str], list[tuple[int, int]]] = {}  # of each address of input
        for step, offset in enumerate(self._reduction.offsets):
            for pixel, (start, right) in enumerate(inputs):
                uses.setdefault((right + offset, start.name), []).append((pixel, step))

        @functools.cache
        def weight(step: int, column: int) -> Value:
            return (weights + step * self._reduction.pitch).item(column, vector)

        for column in range(len(tile.rows[0])):
            element = self.micro.element
            channels = element * min(panel.count - column * vector.lanes, vector.lanes)
            for (offset, name), users in sorted(uses.items()):
                address = starts[name] + (offset + column * vector.lanes * element.size)
                x = address.load(channels).resize(vector.lanes).to(F32, signed=False)
                for pixel, step in users:
                    total = tile.rows[pixel][column]
                    total.set(self.micro.step(total.get(), x, weight(step, column)))


def _has_short_epilogue(access: Access) -> bool:
    stage = access.stage
    rescales = sum(isinstance(node.operation, ops.Rescale) for node in stage.epilogue)
    steps = len(stage.epilogue) + rescales * (_STEPS_OF_A_RESCALE - 1) + len(stage.stores)
    return steps <= _MOST_FUSED_STEPS and access.is_plain and not stage.pools


def _steps_in_a_group(offsets: Array) -> int:
    """The most steps to unroll, such that every group has the same pattern of offsets."""
    if len(offsets) <= _WHOLE_WINDOW:
        return len(offsets)
    lengths = (n for n in range(_LONGEST_GROUP, 0, -1) if len(offsets) % n == 0)
    patterns = (np.diff(offsets.reshape(-1, length)) for length in lengths)
    return next(int(p.shape[1]) + 1 for p in patterns if (p == p[0]).all())


def _reads_in_place(writer: DirectConv) -> bool:
    """Whether a patch would only be a copy, and no step reads past its window."""
    conv, micro, layout = writer.conv, writer.micro, writer.access.places[writer.conv.source].layout
    return (
        isinstance(layout, Haloed if conv.window.is_padded else Interleaved)
        and layout.element == micro.element
        and not (conv.normalize or micro.shift(conv.zero))
        and conv.weights.shape[3] % micro.macs == 0
    )


class _Input:
    """The source tensor itself, or else a patch of it. Sizes are in bytes, as `Patch` has them."""

    def __init__(self, writer: DirectConv) -> None:
        self._scope, self._conv, self._micro = writer.scope, writer.conv, writer.micro
        self._tiling, self._source = writer.tiling, writer.access.places[writer.conv.source]
        self.patch = None
        if not _reads_in_place(writer):
            takes_several_channels = writer.micro.is_depthwise or writer.micro.macs > 1
            self.patch = ConvertingPatch(writer, writer.tiling.extent, takes_several_channels)
        sizes = self.patch or self._source.layout
        self.pixel_size, self.channel_size = sizes.pixel_size, sizes.channel_size
        margin = sizes.margin if isinstance(sizes, Haloed) else 0
        columns = self.patch.columns if self.patch else margin + self._conv.source_type.extent[1]
        self.row_size = columns * self.pixel_size

    def prefetch_next_tile(self, share: Index, shares: int) -> None:
        if self.patch is not None and self._source.layout.planes > 1:
            self.patch.prefetch_next(share, shares)

    def origin(self, pixel: Pixel) -> Origin:
        """Where a pixel's window starts."""
        scope, window = self._scope, self._conv.window
        (down, across), (above, before) = window.stride, window.pad_before
        offset = pixel.right * across * self.pixel_size
        if self.patch is None:
            layout, width = self._source.layout, self._conv.source_type.extent[1]
            index = layout.index(pixel.y * down + -above, pixel.x * across + -before, width)
            image = scope.tensor(self._source, pixel.image)
            return layout.address(image, index, 0), offset
        top, left = self._tiling.first_pixel(scope.tile)
        rows, columns = (pixel.y - top) * down, (pixel.x - left) * across
        image = self.patch.start + pixel.image * self.patch.size
        return image + (rows * self.row_size + columns * self.pixel_size), offset

    def steps(self) -> tuple[Array, Array]:
        """Each step's offset from a window's origin, and its weights as (filters, steps)."""
        weights, (down, across) = self._conv.filters, self._conv.window.dilation
        filters, (width, depth) = len(weights), weights.shape[2:]
        row, column, channel = np.indices((weights.shape[1], width, depth))
        offsets = row * down * self.row_size + column * across * self.pixel_size
        offsets = offsets + channel * self.channel_size
        is_unbroken = across * self.pixel_size == depth * self.channel_size
        run = width * depth if is_unbroken else depth
        runs, macs = weights.reshape(filters, -1, run), self._micro.macs
        firsts = np.arange(0, run, macs)
        if self._micro.accumulator.is_float and (spare := -run % macs):
            # The last step starts early: what follows the run may be NaN, which 0 does not cancel.
            runs = np.insert(runs, [firsts[-1]] * spare, 0, axis=2)
            firsts[-1] -= spare
        return offsets.reshape(-1, run)[:, firsts].reshape(-1), self._micro.pack(runs)


@dataclass(frozen=True)
class _Strip:
    """The pixels that a register tile covers at one time."""

    pixels: list[Pixel]
    before: Index  # pixels in the strips before it


class _Strips:
    """The strips of a tile. One that would pass the tile's edge repeats some pixels instead."""

    def __init__(self, scope: Scope, tiling: Tiling, extent: Pair, shape: TileShape) -> None:
        self._scope, self._tiling, self._extent = scope, tiling, extent
        narrowest = min(extent[1] - (tiling.grid[1] - 1) * tiling.extent[1], tiling.extent[1])
        self._shape = replace(shape, pixels=min(shape.pixels, narrowest)) if shape.in_row else shape
        self.pixels = self._shape.pixels  # in one strip
        covered = (tiling.images, 1) if tiling.images > 1 else tiling.extent
        self.count = self._shape.multiplied(covered) // self.pixels
        self._has_places = not shape.in_row and tiling.images == 1
        self._places = scope.scratch(self._has_places * self.count * self.pixels * 2 * I64.size)

    def prepare(self) -> None:
        """Lists each pixel's row and column, so that a strip across rows need not divide."""
        if not self._has_places:
            return
        code, (top, left), columns = self._scope.code, self._corner(), self._tiling.extent[1]
        last = self._pixel_count() - 1
        with code.loop(0, self.count * self.pixels) as index:
            number = minimum(index, last)
            place = top + number // columns, minimum(left + number % columns, self._extent[1] - 1)
            for axis, position in enumerate(place):
                self._places.set_item(2 * index + axis, position)

    def __iter__(self) -> Iterator[_Strip]:
        """Yields inside each loop that it writes."""
        if isinstance(images := self._scope.images, Value):
            return self._over_images(images)
        return self._along_rows() if self._shape.in_row else self._across_rows()

    def _over_images(self, images: Value) -> Iterator[_Strip]:
        code, whole = self._scope.code, images - images % self.pixels
        with code.loop(0, whole, self.pixels) as first:
            yield _Strip([Pixel(first + i, 0, 0) for i in range(self.pixels)], first)
        with code.loop(whole, images) as image:
            yield _Strip([Pixel(image, 0, 0)], image)

    def _along_rows(self) -> Iterator[_Strip]:
        code, (top, left), (rows, columns) = self._scope.code, self._corner(), self._size()
        in_a_row = self._shape.multiplied((1, self._tiling.extent[1]))
        with code.loop(0, rows) as row, code.loop(0, columns, self.pixels) as column:
            y, x = top + row, left + minimum(column, columns - self.pixels)
            yield _Strip([Pixel(0, y, x, i) for i in range(self.pixels)], row * in_a_row + column)

    def _across_rows(self) -> Iterator[_Strip]:
        with self._scope.code.loop(0, self._pixel_count(), self.pixels) as first:
            start = self._places + first * (2 * I64.size)
            places = [(start.item(2 * i), start.item(2 * i + 1)) for i in range(self.pixels)]
            yield _Strip([Pixel(0, y, x) for y, x in places], first)

    def _pixel_count(self) -> Index:
        return self._size()[0] * self._tiling.extent[1]

    def _corner(self) -> tuple[Index, Index]:
        with self._scope.code.at_entry():
            return self._tiling.first_pixel(self._scope.tile)

    def _size(self) -> tuple[Index, Index]:
        """The tile's rows and columns that lie on the map."""
        corner, most = self._corner(), self._tiling.extent
        rows, columns = (minimum(self._extent[axis] - corner[axis], most[axis]) for axis in (0, 1))
        return rows, columns
