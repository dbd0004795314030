"""Cuts a stage's map into tiles whose input and sums stay in cache."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from popcnn.backends.cpu.ir import Index
from popcnn.backends.rounding import divide_up, even_share
from popcnn.graph.window import Pair, Window
from popcnn.plan.stage import Stage

# Costs, in units of the time that the product takes for one pixel.
_GATHER_COST = 0.05  # to gather one pixel of input
_ROW_COST = 0.25  # to start a row of it, which the hardware has not fetched ahead
_TILE_COST = 3.0  # to start a tile and bring the weights in again


@dataclass(frozen=True)
class Tiling:
    """A tile is a rectangle of whole pool windows. With no pool, a window is one pixel.

    Tiles at the map's edge may be multiplied in full: the epilogue skips what hangs over.
    """

    pool: Window
    windows: Pair  # in a tile
    extent: Pair  # the pixels under them
    grid: Pair  # tiles in the map
    images: int  # at most so many in a tile; above 1 only where the map is one pixel

    @property
    def count(self) -> int:
        return self.grid[0] * self.grid[1]

    def first_window(self, tile: Index) -> tuple[Index, Index]:
        row = tile // self.grid[1] if self.grid[0] > 1 else 0
        column = tile % self.grid[1] if self.grid[1] > 1 else 0
        return row * self.windows[0], column * self.windows[1]

    def first_pixel(self, tile: Index) -> tuple[Index, Index]:
        row, column = self.first_window(tile)
        return row * self.pool.stride[0], column * self.pool.stride[1]


def choose_tiling(
    stage: Stage,
    images: int,
    most_pixels: int,
    multiplied: Callable[[Pair], int],
    row_cost: float = _ROW_COST,
    stops_at_edge: bool = False,
) -> Tiling:
    """The cheapest tiling. `multiplied` gives the pixels that a tile costs, with its filling.

    A product that `stops_at_edge` leaves out a tile's rows below the map.
    """
    pool, (height, width) = stage.pool or Window((1, 1)), stage.pooled_extent
    window = stage.conv.window if stage.conv else Window((1, 1))

    def tiling(rows: int, columns: int) -> Tiling:
        extent = (
            min(rows * pool.stride[0], stage.domain.extent[0]),
            min(columns * pool.stride[1], stage.domain.extent[1]),
        )
        grid = (divide_up(height, rows), divide_up(width, columns))
        return Tiling(pool, (rows, columns), extent, grid, images)

    def cost(tiling: Tiling) -> tuple[float, int]:
        rows, columns = covered_extent(window, tiling.extent)
        each = multiplied(tiling.extent) + _GATHER_COST * rows * columns + _TILE_COST
        each += row_cost * rows
        total = tiling.count * each
        if stops_at_edge:
            left = stage.domain.extent[0] - (tiling.grid[0] - 1) * tiling.extent[0]
            last = multiplied((min(left, tiling.extent[0]), tiling.extent[1]))
            total -= tiling.grid[1] * (multiplied(tiling.extent) - last)
        return total, rows

    most = max(most_pixels // (pool.stride[0] * pool.stride[1]), 1)
    shapes = itertools.product(_lengths(height, most), _lengths(width, most))
    return min((tiling(*shape) for shape in shapes if shape[0] * shape[1] <= most), key=cost)


def _lengths(total: int, most: int) -> list[int]:
    """The lengths of a tile that are the shortest for their number of tiles, or one more."""
    shortest = {even_share(total, length) for length in range(1, min(total, most) + 1)}
    return sorted(shortest | {min(length + 1, total) for length in shortest})


def covered_extent(window: Window, extent: Pair) -> Pair:
    """The rows and columns of input under so many positions of a window."""
    rows, columns = (
        (extent[axis] - 1) * window.stride[axis] + window.span[axis] for axis in (0, 1)
    )
    return rows, columns
