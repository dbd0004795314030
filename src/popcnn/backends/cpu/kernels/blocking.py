"""How much a kernel takes at a time, so that it stays in cache and in registers.

A map is cut into *tiles* of pixels, and the channels into *blocks*. Weights lie in *panels*, as
wide as a register tile, in the order in which a microkernel reads them:

    panel 0   step 0   | filter 0 | filter 1 | .. | filter width-1 |    one or more vectors
              step 1   | filter 0 | filter 1 | .. | filter width-1 |
              ..
    panel 1   step 0   | filter width | ..

An entry is what one step multiplies: 32 bits, a nibble, four bytes or a float.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from popcnn.backends.cpu.ir import Function, Index
from popcnn.backends.cpu.kernels.microkernels import DirectMicrokernel
from popcnn.backends.cpu.kernels.scope import Pixel
from popcnn.backends.cpu.memory import LEAST_LANES
from popcnn.backends.rounding import divide_up, even_share, pad_last, round_up
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair, Window
from popcnn.plan.convolutions import Convolution
from popcnn.plan.stage import Stage

# The costs of a tile, in units of the time that it takes to multiply one pixel.
_GATHER_COST = 0.05  # to gather one pixel of input
_ROW_COST = 0.25  # to start a row of it, which the hardware has not fetched ahead
_TILE_COST = 3.0  # to start a tile and bring the weights in again

_MOST_SCATTERED = 6  # pixels of a register tile that each take an address register
_MOST_IN_ROW = 12

# A core starts two multiplies and two loads a cycle, and a sum is ready for more after four.
_PORTS, _LATENCY = 2, 4
_STRIP_CYCLES = 8  # to start and end a register tile
_ADDRESS_CYCLES = 3  # for a pixel that is not its neighbour's plus a constant
_WEIGHT_CYCLES = 0.1  # for a vector of weights, which may come from further away than input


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

    def pixel_number(self, first: tuple[Index, Index], pixel: Pixel) -> Index:
        """Within the tile that has this first pixel. With several images, a row is an image."""
        return (pixel.image + pixel.y - first[0]) * self.extent[1] + pixel.x - first[1]


def choose_tiling(
    stage: Stage,
    images: int,
    most_pixels: int,
    multiplied: Callable[[Pair], int],
    row_cost: float = _ROW_COST,
    stops_at_edge: bool = False,
    multiple: int = 1,
) -> Tiling:
    """The cheapest tiling. `multiplied` gives the pixels that a tile costs, rounded up.

    A kernel that `stops_at_edge` leaves out a tile's rows below the map. Tiles start at a
    `multiple` of pixels.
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
    down, across = (multiple // math.gcd(multiple, stride) for stride in pool.stride)
    most = max(most, down * across)
    shapes = itertools.product(_lengths(height, most, down), _lengths(width, most, across))
    return min((tiling(*shape) for shape in shapes if shape[0] * shape[1] <= most), key=cost)


def _lengths(total: int, most: int, unit: int) -> list[int]:
    """The lengths of a tile that are the shortest for their number of tiles, or one unit more."""
    units = divide_up(total, unit)
    shortest = {even_share(units, length) for length in range(1, min(units, most // unit) + 1)}
    return sorted({min((length + more) * unit, total) for length in shortest for more in (0, 1)})


def covered_extent(window: Window, extent: Pair) -> Pair:
    """The rows and columns of input under so many positions of a window."""
    rows, columns = ((extent[i] - 1) * window.stride[i] + window.span[i] for i in (0, 1))
    return rows, columns


def pack_panels(entries: Array, width: int, groups: int = 1) -> Array:
    """From (filters, steps) to (groups, panels, steps, width). Spare filters are 0."""
    steps = entries.shape[1]
    by_step = entries.reshape(groups, -1, steps).swapaxes(1, 2)
    return pad_last(by_step, width).reshape(groups, steps, -1, width).swapaxes(1, 2)


@dataclass(frozen=True)
class Panel:
    number: Index
    first: Index  # filter
    count: int
    group: Index


@dataclass(frozen=True)
class Panels:
    """The panels of a convolution. Each group of filters starts a new one."""

    width: int
    groups: int
    filters: int  # in a group

    def covering(self, code: Function, first: Index, count: int) -> Iterator[Panel]:
        """Those with any of `count` filters from `first`. It yields inside the loops it writes."""
        width, filters = self.width, self.filters
        if self.groups == 1:
            for offset, length in code.pieces(count, width):
                yield Panel((first + offset) // width, first + offset, length, 0)
            return
        each = divide_up(filters, width)
        start, last = (
            n // filters * each + n % filters // width for n in (first, first + count - 1)
        )
        with code.loop(start, last + 1) as number:
            group = number // each
            yield Panel(number, group * filters + number % each * width, min(width, filters), group)


@dataclass(frozen=True)
class TileShape:
    """Of a register tile. A *strip* is the pixels that it covers at one time."""

    pixels: int
    vectors: int
    in_row: bool  # or else its pixels run on from one row to the next, or are images

    def multiplied(self, extent: Pair) -> int:
        """The pixels that it goes through to cover so many rows and columns."""
        rows, columns = extent
        if self.in_row:
            return rows * round_up(columns, self.pixels)
        return round_up(rows * columns, self.pixels)


def choose_tile_shape(
    conv: Convolution, extent: Pair, images: int, micro: DirectMicrokernel
) -> TileShape:
    """The fastest by a model of cycles."""
    lanes, window, depthwise = micro.vector.lanes, conv.window, micro.is_depthwise
    filters = len(conv.filters) // (1 if depthwise else conv.groups)
    steps = divide_up(conv.fan_in, micro.macs)
    covered = (images, 1) if images > 1 else extent

    def strip_cycles(tile: TileShape, vectors: int) -> float:
        sums, inputs = tile.pixels * vectors, float(tile.pixels)
        if depthwise:  # neighbours in a row share what their windows share
            shared = (tile.pixels - 1) * window.stride[1] / window.size[1] + 1
            inputs = vectors * (min(shared, inputs) if tile.in_row else inputs)
        step = max(sums / _PORTS, (inputs + vectors) / _PORTS, _LATENCY) + _WEIGHT_CYCLES * vectors
        addresses = 0 if tile.in_row else _ADDRESS_CYCLES * tile.pixels
        return steps * step + sums + _STRIP_CYCLES + addresses

    def cycles(tile: TileShape) -> float:
        whole, rest = divmod(divide_up(filters, lanes), tile.vectors)
        last = strip_cycles(tile, rest) if rest else 0
        panels = whole * strip_cycles(tile, tile.vectors) + last
        return panels * tile.multiplied(covered) / tile.pixels

    return min(_candidates(micro, covered, images, window.size[1] if depthwise else 1), key=cycles)


def _candidates(
    micro: DirectMicrokernel, extent: Pair, images: int, held: int
) -> Iterator[TileShape]:
    """`held` steps' weights are in registers at once."""
    lanes, registers = micro.vector.lanes, micro.target.isa.registers - 1 - micro.temporaries
    for vectors in (1, 2, 3, 4, 6, 8) if micro.target.isa.unrolls else (2, 4):
        if vectors * lanes % LEAST_LANES:
            continue
        most = max(registers // vectors - held, 1)
        for pixels in range(1, min(most, _MOST_IN_ROW, extent[1]) + 1) if images == 1 else ():
            yield TileShape(pixels, vectors, in_row=True)
        for pixels in range(1, min(most, _MOST_SCATTERED) + 1):
            yield TileShape(pixels, vectors, in_row=False)
