"""What all convolutions share: their row of the table, their gathered input and their reduction.

A tile's input is copied to a *patch* in scratch, with its padding, so that no loop meets a border:

    source map               patch            a window's runs
    . . . . . . .          0 0 0 0 0
    . . . . . . .    ->    0 a b c d          [0 a b]  one for each row (and plane) of the window,
    . . . . . . .          0 e f g h          [0 e f]  contiguous in memory

Where a window's columns are dilated, each of its taps is a run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from popcnn.backends.cpu.ir import F32, I8, I32, I64, Index, Type, Value, maximum, minimum
from popcnn.backends.cpu.kernels.blocking import covered_extent
from popcnn.backends.cpu.kernels.microkernels import (
    DirectMicrokernel,
    Microkernel,
    Origin,
    run_taps,
)
from popcnn.backends.cpu.kernels.scope import Access, Scope
from popcnn.backends.cpu.kernels.stage import StageWriter
from popcnn.backends.cpu.memory import ALIGNMENT
from popcnn.backends.rounding import divide_up, even_share, round_up
from popcnn.graph.tensor import FLOAT32, MAX_ELEMENTS, Array
from popcnn.graph.window import Pair, Window
from popcnn.plan.convolutions import Convolution, Kernel

# Microkernels read whole vectors, so they may pass a patch's end by this much.
_SLACK = 2 * ALIGNMENT
_CACHED_BYTES = 128 * 1024  # a smaller source is not worth prefetching


@dataclass(frozen=True, eq=False, kw_only=True)
class CpuKernel(Kernel):
    """A row of the table, for one target."""

    microkernel: Microkernel
    writer: Callable[[Access], StageWriter]
    macs_per_nanosecond: int = 32  # roughly: only to tell whether threads should share a stage
    reads_in_place: bool = False  # whether it reads an earlier stage's result without a patch


def kernel_of(conv: Convolution) -> CpuKernel:
    assert isinstance(conv.kernel, CpuKernel), "the plan was not made from the CPU's table"
    return conv.kernel


class ConvWriter(StageWriter):
    """A stage that starts with a convolution."""

    def __init__(self, access: Access) -> None:
        super().__init__(access)
        assert access.stage.conv is not None
        self.conv = access.stage.conv
        self.micro = kernel_of(self.conv).microkernel
        self.name = self.micro.name


class Patch:
    """It keeps the source's order of planes, rows and columns, unless it `interleaves` them."""

    padding = 0  # each byte of it

    def __init__(
        self, writer: ConvWriter, extent: Pair, groups: int = 1, interleaves: bool = False
    ) -> None:
        """`extent` is the tile's, or more if that is rounded up. It holds one of `groups`."""
        conv, source = writer.conv, writer.access.places[writer.conv.source]
        self._scope, self._tiling, self._source = writer.scope, writer.tiling, source
        self._extent, self._tile_extent, self._groups = conv.source_type.extent, extent, groups
        self.element: Type = writer.micro.element
        self._widest = F32 if conv.kernel.input == FLOAT32 else self.element  # during a copy
        self.window = _without_idle_strides(conv)
        self.planes = 1 if interleaves else source.layout.planes
        self.rows, self.columns = covered_extent(self.window, extent)
        depth = source.layout.planes // self.planes * source.layout.depth // groups
        # The bytes from one pixel, row or channel to the next.
        self.pixel_size = depth * self.element.size
        self.row_size = self.columns * self.pixel_size
        self.channel_size = self.rows * self.row_size if self.planes > 1 else self.element.size
        self.run_size = run_taps(self.window) * self.pixel_size
        self.size = round_up(self.planes * self.rows * self.row_size, ALIGNMENT)  # of one image
        self.start = self._scope.scratch(self._tiling.images * self.size + _SLACK)

    def run_offsets(self) -> Array:
        """Where each run starts, in bytes from its window's origin."""
        (height, width), (down, across) = self.window.size, self.window.dilation
        plane, row, run = np.indices((self.planes, height, width // run_taps(self.window)))
        offsets: Array = (plane * self.rows + row * down) * self.row_size
        offsets += run * across * self.pixel_size
        return offsets.reshape(-1)

    def origins(self) -> Array:
        """Where the window starts for each pixel of the tile, in bytes."""
        down, across = self.window.stride
        image, row, column = np.indices((self._tiling.images, *self._tile_extent))
        origins: Array = image * self.size + row * down * self.row_size
        origins += column * across * self.pixel_size
        return origins.reshape(-1)

    def gather(self, group: Index = 0) -> None:
        scope, code, layout = self._scope, self._scope.code, self._source.layout
        (height, width), (top, left) = self._extent, self._corner(scope.tile)
        first_row, end_row = maximum(top, 0), minimum(top + self.rows, height)
        first_column, end_column = maximum(left, 0), minimum(left + self.columns, width)
        columns = code.value(end_column - first_column, I64)
        hangs_over = (columns < self.columns) | (end_row - first_row < self.rows)
        vector = I8 * scope.target.isa.vector_bytes

        with code.loop(0, scope.images) as image:
            patch = self.start + image * self.size
            with code.when(hangs_over), code.loop(0, self.size, vector.size) as offset:
                (patch + offset).store(code.value(self.padding, vector))
            with code.loop(0, layout.planes) as plane, code.loop(first_row, end_row) as row:
                source = self._in_source(image, plane, row, first_column)
                corner = (row - top) * self.row_size + (first_column - left) * self.pixel_size
                if self._groups > 1:
                    self._pick(source + group * self.pixel_size, patch + corner, columns)
                elif self.planes == layout.planes:
                    target = patch + plane * (self.rows * self.row_size) + corner
                    self._copy(source, target, columns * layout.depth)
                else:
                    self._spread(source, patch + plane * self.element.size + corner, columns)

    def convert(self, values: Value, index: Index) -> Value:
        """What the patch holds for a row's stored values, from number `index` on."""
        return values

    def prefetch_next(self, share: Index, shares: int) -> None:
        """Fetches one of so many shares of the next tile's input.

        The caller's images come from main memory, in rows too short for the CPU's prefetcher.
        """
        code, layout = self._scope.code, self._source.layout
        if layout.size < _CACHED_BYTES or self._tiling.count == 1:
            return
        with code.at_entry():
            corner = self._in_source(0, 0, *self._corner(self._scope.tile + 1))
        (height, width), stored = self._extent, layout.depth * layout.element.size
        rows = divide_up(self.rows, shares)
        with (
            code.loop(share * rows, minimum((share + 1) * rows, self.rows)) as row,
            code.loop(0, layout.planes) as plane,
            code.loop(0, self.columns * stored + ALIGNMENT - 1, ALIGNMENT) as offset,
        ):
            (corner + (plane * height + row) * (width * stored) + offset).prefetch()

    def _corner(self, tile: Index) -> tuple[Index, Index]:
        """The source's row and column at which a tile's patch starts."""
        y, x = self._tiling.first_pixel(tile)
        stride, pad = self.window.stride, self.window.pad_before
        return y * stride[0] - pad[0], x * stride[1] - pad[1]

    def _in_source(self, image: Index, plane: Index, row: Index, column: Index) -> Value:
        width, layout = self._extent[1], self._source.layout
        start = self._scope.tensor(self._source, image)
        return layout.address(start, layout.index(row, column, width), plane)

    def _pick(self, source: Value, target: Value, count: Value) -> None:
        """Copies one group's bits from each pixel of a row."""
        code = self._scope.code
        with code.loop(0, count) as index:
            for offset, size in code.pieces(self.pixel_size, ALIGNMENT):
                bits = (source + index * self._source.layout.pixel_size + offset).load(I8 * size)
                (target + index * self.pixel_size + offset).store(bits)

    def _spread(self, source: Value, target: Value, count: Value) -> None:
        """Copies a row of one plane into a channel of the patch's pixels."""
        with self._scope.code.loop(0, count) as index:
            value = source.item(index, self._source.layout.element * 1)
            (target + index * self.pixel_size).store(self.convert(value, index))

    def _copy(self, source: Value, target: Value, count: Value) -> None:
        """Copies and converts exactly `count` elements. The last vector overlaps the one before."""
        code, stored = self._scope.code, self._source.layout.element
        widest = self._scope.target.isa.vector_bytes // self._widest.size
        widths = sorted({widest, max(widest // 4, 1), 1}, reverse=True)
        for lanes, wider in zip(widths, [MAX_ELEMENTS + 1, *widths], strict=False):
            with code.when((count >= lanes) & (count < wider)), code.loop(0, count, lanes) as index:
                start = minimum(index, count - lanes)
                values = (source + start * stored.size).load(stored * lanes)
                (target + start * self.element.size).store(self.convert(values, start))


class ConvertingPatch(Patch):
    """It normalises pixels, or widens and shifts uint8, whose padding is the zero point."""

    def __init__(self, writer: ConvWriter, extent: Pair, interleaves: bool) -> None:
        super().__init__(writer, extent, interleaves=interleaves)
        conv, micro = writer.conv, writer.micro
        assert isinstance(micro, DirectMicrokernel)
        self._micro, self._normalize, self._shift = micro, conv.normalize, micro.shift(conv.zero)
        self.padding = conv.zero - self._shift

    def convert(self, values: Value, index: Index) -> Value:
        if self._normalize is None:
            return self._micro.as_elements(values) - self._shift
        means = self._along_row(self._normalize.mean, index, values)
        scales = self._along_row(self._normalize.scale, index, values)
        return self._micro.as_elements((values.to(I32, signed=False).to(F32) - means) * scales)

    def _along_row(self, by_channel: Array, index: Index, like: Value) -> Value:
        key = self._scope.key_of(by_channel)
        table = self._scope.constant(key, lambda: np.tile(by_channel, self.columns))
        return (table + index * F32.size).load(F32 * like.type.lanes)


def _without_idle_strides(conv: Convolution) -> Window:
    """A stride that is never taken may be huge, and would make a rounded-up tile's patch huge."""
    rows, columns = conv.window.output_extent(conv.source_type.extent)
    down, across = conv.window.stride
    return replace(conv.window, stride=(down if rows > 1 else 1, across if columns > 1 else 1))


class WindowSums:
    """The sums, over each window of a patch, of one number a pixel. All blocks share them."""

    def __init__(self, scope: Scope, patch: Patch, type: Type) -> None:
        self._scope, self._patch, self._type = scope, patch, type
        self._pixels = patch.rows * patch.columns
        size = (scope.most_images * self._pixels + ALIGNMENT) * type.size
        self._of_pixels, self._of_windows = scope.scratch(size), scope.scratch(size)

    def count(self, of_pixel: Callable[[Value], Value]) -> None:
        """At every position, even those that a stride skips, so that it can use whole vectors."""
        scope, code, patch, size = self._scope, self._scope.code, self._patch, self._type.size
        with code.loop(0, scope.images) as image, code.loop(0, self._pixels) as pixel:
            number = of_pixel(patch.start + (image * patch.size + pixel * patch.pixel_size))
            self._of_pixels.set_item(image * self._pixels + pixel, number.to(self._type))

        (height, width), (down, across) = patch.window.span, patch.window.dilation
        vector = self._type * (scope.target.isa.vector_bytes // size)
        positions = scope.images * self._pixels - ((height - 1) * patch.columns + width - 1)
        with code.loop(0, positions, vector.lanes) as position:
            total = code.variable(0, vector)
            with code.loop(0, height, down) as row, code.loop(0, width, across) as column:
                tap = position + row * patch.columns + column
                total.set(total.get() + (self._of_pixels + tap * size).load(vector))
            (self._of_windows + position * size).store(total.get())

    def in_window(self, row: Index, column: Index, image: Index = 0) -> Value:
        """For a pixel of the tile."""
        down, across = self._patch.window.stride
        position = row * (down * self._patch.columns) + column * across
        return self._of_windows.item(image * self._pixels + position, self._type)


@dataclass(frozen=True)
class Chunk:
    """The groups of steps in one flush interval."""

    first: Index
    end: Index
    is_first: Value | None  # None if it is the only one


class Reduction:
    """The steps of a window, cut into groups that are unrolled, and the groups into chunks.

    After each chunk, accumulators are flushed to scratch. A chunk is short enough that they cannot
    overflow, and that its weights stay in the first-level cache for every pixel of the tile.
    """

    def __init__(
        self, scope: Scope, starts: Array, offsets: Sequence[int], pitch: int, flush_interval: int
    ) -> None:
        """In bytes: each group `starts` so far into the window, and its steps have `offsets`.

        The weights of neighbouring steps are `pitch` apart.
        """
        self._scope, self._starts, self.offsets, self.pitch = scope, starts, offsets, pitch
        self.groups, self.group_size = len(starts), len(offsets) * pitch
        self.steps = self.groups * len(offsets)
        self._chunk = even_share(self.groups, flush_interval // len(offsets))
        self.chunk_count = divide_up(self.groups, self._chunk)

    @contextmanager
    def chunks(self) -> Iterator[Chunk]:
        with self._scope.code.loop(0, self.groups, self._chunk) as first:
            is_first = first.equals(0) if isinstance(first, Value) else None
            yield Chunk(first, minimum(first + self._chunk, self.groups), is_first)

    @contextmanager
    def groups_of(
        self, chunk: Chunk, origins: Sequence[Origin], panel: Value
    ) -> Iterator[tuple[Index, list[Origin], Value]]:
        """Loops over a chunk, and gives each group's number, inputs and weights."""
        stride = int(self._starts[min(1, self.groups - 1)])
        with self._scope.code.loop(chunk.first, chunk.end) as group:
            if np.array_equal(self._starts, np.arange(self.groups) * stride):
                start = group * stride
            else:
                start = self._scope.constant(self, lambda: self._starts.astype("i8")).item(group)
            inputs = [(origin + start, right) for origin, right in origins]
            yield group, inputs, panel + group * self.group_size

    def prefetch(
        self, start: Value, size: int, chunk: Chunk, group: Index, share: Index, shares: int
    ) -> None:
        """Fetches a group's part of one of so many shares of what lies from `start` on.

        That is `size` bytes for each group of a chunk. In one burst they would stall the core.
        """
        part = round_up(divide_up(size, shares), ALIGNMENT)
        first = start + (share * (self._chunk * part) - chunk.first * part) + group * part
        for line in range(0, part, ALIGNMENT):
            (first + line).prefetch()

    def prefetch_next(
        self, chunk: Chunk, group: Index, panel: Value, share: Index, shares: int
    ) -> None:
        """The same, of the next chunk's weights."""
        following = panel + chunk.end * self.group_size
        self.prefetch(following, self.group_size, chunk, group, share, shares)

    def flush(self, chunk: Chunk, sums: Value, parts: dict[int, Value]) -> dict[int, Value]:
        """Adds vectors to the sums at their offsets, which start as 0, and gives the results."""
        if chunk.is_first is not None:
            size = max(offset + part.type.size for offset, part in parts.items())
            zeros = self._scope.constant(("zeros", size), lambda: np.zeros(size, np.uint8))
            earlier = chunk.is_first.choose(zeros, sums)
            parts = {at: part + (earlier + at).load(part.type) for at, part in parts.items()}
        for offset, part in parts.items():
            (sums + offset).store(part)
        return parts
