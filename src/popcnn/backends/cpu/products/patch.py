"""A tile's input, copied to scratch with its padding, so that inner loops meet no border.

source map               patch            a window's runs
. . . . . . .          0 0 0 0 0
. . . . . . .    ->    0 a b c d          [0 a b]  one for each row (and plane) of the window,
. . . . . . .          0 e f g h          [0 e f]  contiguous in memory
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from popcnn.backends.cpu.ir import I8, I64, Index, Type, Value, maximum, minimum
from popcnn.backends.cpu.memory import ALIGNMENT, round_up
from popcnn.backends.cpu.schedule import Place
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.tiling import Tiling, covered_extent
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair, Window
from popcnn.plan.stage import Product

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
    """It keeps the source's order of planes, rows, columns and channels."""

    def __init__(
        self,
        scope: Scope,
        product: Product,
        source: Place,
        tiling: Tiling,
        extent: Pair,
        element: Type,
    ) -> None:
        self._scope, self._product, self._source, self._tiling = scope, product, source, tiling
        self._element = element
        self.window, self.planes = _without_idle_strides(product), source.layout.planes
        self.tile_extent = extent  # the tiling's, or more if the product fills it up
        self.rows, self.columns = covered_extent(self.window, extent)
        self.pixel_size = source.layout.depth * element.size
        self.row_size = self.columns * self.pixel_size
        self.run_size = product.window.size[1] * self.pixel_size
        self.size = round_up(source.layout.planes * self.rows * self.row_size, ALIGNMENT)
        self.start = scope.scratch(tiling.images * self.size + SLACK)

    def run_offsets(self) -> Array:
        """Where each run starts, in bytes from its window's origin."""
        planes = np.arange(self.planes)[:, None]
        rows = planes * self.rows + np.arange(self.window.size[0])
        offsets: Array = rows.reshape(-1) * self.row_size
        return offsets

    def origins(self) -> Array:
        """Where the window starts for each pixel of the tile, in bytes."""
        down, across = self.window.stride
        image, row, column = np.indices((self._tiling.images, *self.tile_extent))
        origins: Array = image * self.size + row * down * self.row_size
        origins += column * across * self.pixel_size
        return origins.reshape(-1)

    def gather(self, images: Index) -> None:
        scope, code, layout = self._scope, self._scope.code, self._source.layout
        window, (height, width) = self.window, self._product.source_type.extent
        y, x = self._tiling.first_pixel(scope.tile)
        top = y * window.stride[0] - window.pad_before[0]
        left = x * window.stride[1] - window.pad_before[1]
        first_row, end_row = maximum(top, 0), minimum(top + self.rows, height)
        first_column, end_column = maximum(left, 0), minimum(left + self.columns, width)
        columns = end_column - first_column
        down, across = self._tiling.to_next(scope.tile)
        stored_size = layout.depth * layout.element.size
        ahead = (down * (window.stride[0] * width) + across * window.stride[1]) * stored_size
        vector = I8 * scope.target.isa.vector_bytes

        with code.loop(0, images) as image:
            patch = self.start + image * self.size
            inside = code.value((end_row - first_row) * columns, I64)
            hangs_over = (inside < self.rows * self.columns) | (code.value(columns, I64) < 0)
            with code.when(hangs_over), code.loop(0, self.size, vector.size) as offset:
                (patch + offset).store(code.value(0, vector))
            source = scope.tensor(self._source, scope.image + image)
            with code.loop(0, layout.planes) as plane, code.loop(first_row, end_row) as row:
                pixel = (plane * height + row) * width + first_column
                target = patch + (plane * self.rows + row - top) * self.row_size
                self._copy(
                    source + pixel * stored_size,
                    target + (first_column - left) * self.pixel_size,
                    columns * layout.depth,
                    ahead,
                )

    def _copy(self, source: Value, target: Value, count: Index, ahead: Index) -> None:
        """Copies and converts exactly `count` elements. The last vector overlaps the one before.

        In a large map it prefetches the next tile's, which are `ahead` bytes on.
        """
        code = self._scope.code
        stored, count = self._source.layout.element, code.value(count, I64)
        widest = self._scope.target.isa.vector_bytes // self._element.size
        too_many: Value | None = None
        for lanes in (widest, widest // 4, 1) if widest > 4 else (widest, 1):
            fits = count >= lanes if too_many is None else (count >= lanes) & (count < too_many)
            with code.when(fits), code.loop(0, count, lanes) as index:
                start = minimum(index, count - lanes)
                values = (source + start * stored.size).load(stored * lanes)
                if lanes == widest and self._source.layout.size > _CACHED_BYTES:
                    (source + start * stored.size + ahead).prefetch()
                (target + start * self._element.size).store(values.to(self._element))
            too_many = code.value(lanes, I64)


def _without_idle_strides(product: Product) -> Window:
    """A stride that is never taken may be huge, and would stretch a tile's filling with it."""
    window, (rows, columns) = (
        product.window,
        product.window.output_extent(product.source_type.extent),
    )
    down, across = window.stride
    return replace(window, stride=(down if rows > 1 else 1, across if columns > 1 else 1))
