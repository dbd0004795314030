"""A tile's input, copied to scratch with its padding, so that inner loops meet no border.

source map               patch            a window's runs
. . . . . . .          0 0 0 0 0
. . . . . . .    ->    0 a b c d          [0 a b]  one for each row (and plane) of the window,
. . . . . . .          0 e f g h          [0 e f]  contiguous in memory

Where a window's columns are dilated, each of its taps is a run.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from popcnn.backends.cpu.ir import I8, I64, Index, Type, Value, maximum, minimum
from popcnn.backends.cpu.memory import ALIGNMENT
from popcnn.backends.cpu.schedule import Place
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.tiling import Tiling, covered_extent
from popcnn.backends.rounding import divide_up, round_up
from popcnn.graph.tensor import BINARY, MAX_ELEMENTS, Array
from popcnn.graph.window import Pair, Window
from popcnn.plan.convolutions import Convolution

# Inner loops read whole vectors, so they may pass a patch's end by this much.
SLACK = 2 * ALIGNMENT
_CACHED_BYTES = 128 * 1024


@dataclass(frozen=True)
class Windows:
    """Where an inner loop finds its input. Offsets are in bytes."""

    start: Value
    origins: Array  # of each pixel's window, from the start
    runs: Array  # from a window's origin
    run_steps: int
    step_size: int
    prepare: Callable[[], None] = lambda: None  # writes the code that derives it from the patch


class Patch:
    """It keeps the source's order of planes, rows and columns, unless it `interleaves`."""

    padding = 0  # each byte of it

    def __init__(
        self,
        scope: Scope,
        conv: Convolution,
        source: Place,
        tiling: Tiling,
        extent: Pair,
        element: Type,
        interleaves: bool = False,
    ) -> None:
        self._scope, self._source, self._tiling = scope, source, tiling
        self.element, self._extent = element, conv.source_type.extent
        self.window = _without_idle_strides(conv)
        self.planes = 1 if interleaves else source.layout.planes
        self.tile_extent = extent  # the tiling's, or more if the product fills it up
        self.rows, self.columns = covered_extent(self.window, extent)
        self._groups = (
            conv.groups if conv is not None and conv.kernel.weights == BINARY else 1
        )  # it holds one
        depth = source.layout.planes // self.planes * source.layout.depth // self._groups
        self.pixel_size = depth * element.size
        self.row_size = self.columns * self.pixel_size
        self.run_size = run_taps(self.window) * self.pixel_size
        self.size = round_up(self.planes * self.rows * self.row_size, ALIGNMENT)
        self.start = scope.scratch(tiling.images * self.size + SLACK)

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
        image, row, column = np.indices((self._tiling.images, *self.tile_extent))
        origins: Array = image * self.size + row * down * self.row_size
        origins += column * across * self.pixel_size
        return origins.reshape(-1)

    def gather(self, images: Index, group: Index = 0) -> None:
        scope, code, layout = self._scope, self._scope.code, self._source.layout
        (height, width), (top, left) = self._extent, self._corner(scope.tile)
        first_row, end_row = maximum(top, 0), minimum(top + self.rows, height)
        first_column, end_column = maximum(left, 0), minimum(left + self.columns, width)
        columns = code.value(end_column - first_column, I64)
        hangs_over = (columns < self.columns) | (end_row - first_row < self.rows)
        vector = I8 * scope.target.isa.vector_bytes

        with code.loop(0, images) as image:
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
        return values.to(self.element, signed=values.type.bits > 8)

    def prefetch_next(self, lap: Index, laps: int) -> None:
        """Fetches a few rows of the next tile's input, so that `laps` fetch all.

        The caller's images come from main memory, in rows too short for hardware to foresee.
        """
        code, layout = self._scope.code, self._source.layout
        if layout.size < _CACHED_BYTES or self._tiling.count == 1:
            return
        with code.at_entry():
            corner = self._in_source(0, 0, *self._corner(self._scope.tile + 1))
        (height, width), stored = self._extent, layout.depth * layout.element.size
        share = divide_up(self.rows, laps)
        with (
            code.loop(lap * share, minimum((lap + 1) * share, self.rows)) as row,
            code.loop(0, layout.planes) as plane,
            code.loop(0, self.columns * stored + ALIGNMENT - 1, ALIGNMENT) as offset,
        ):
            (corner + (plane * height + row) * (width * stored) + offset).prefetch()

    def _corner(self, tile: Index) -> tuple[Index, Index]:
        """The source's row and column at which a tile's patch starts."""
        (y, x), stride, pad = (
            self._tiling.first_pixel(tile),
            self.window.stride,
            self.window.pad_before,
        )
        return y * stride[0] - pad[0], x * stride[1] - pad[1]

    def _in_source(self, image: Index, plane: Index, row: Index, column: Index) -> Value:
        width, layout = self._extent[1], self._source.layout
        start = self._scope.tensor(self._source, self._scope.image + image)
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
        widest = self._scope.target.isa.vector_bytes // self.element.size
        widths = sorted({widest, max(widest // 4, 1), 1}, reverse=True)
        for lanes, wider in zip(widths, [MAX_ELEMENTS + 1, *widths], strict=False):
            with code.when((count >= lanes) & (count < wider)), code.loop(0, count, lanes) as index:
                start = minimum(index, count - lanes)
                values = (source + start * stored.size).load(stored * lanes)
                (target + start * self.element.size).store(self.convert(values, start))


def run_bytes(conv: Convolution) -> Array:
    """The packed filters as (filters, runs, bytes)."""
    taps = conv.weights.tap_bytes()
    return taps.reshape(len(taps), -1, run_taps(conv.window) * taps.shape[-1])


def run_taps(window: Window) -> int:
    return window.size[1] if window.dilation[1] == 1 else 1


def _without_idle_strides(conv: Convolution) -> Window:
    """A stride that is never taken may be huge, and would stretch a tile's filling with it."""
    window, (rows, columns) = (
        conv.window,
        conv.window.output_extent(conv.source_type.extent),
    )
    down, across = window.stride
    return replace(window, stride=(down if rows > 1 else 1, across if columns > 1 else 1))
