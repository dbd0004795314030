"""The order in which register tiles go through the pixels of a tile."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from popcnn.backends.cpu.access import Pixel
from popcnn.backends.cpu.ir import I64, Index, Value, minimum
from popcnn.backends.cpu.products.register_tile import RegisterTile
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.tiling import Tiling
from popcnn.graph.window import Pair


@dataclass(frozen=True)
class Lap:
    pixels: list[Pixel]
    before: Index  # pixels in the laps before it


class Laps:
    """A lap that would pass the tile's edge repeats some pixels, and so stores them twice."""

    def __init__(self, scope: Scope, tiling: Tiling, extent: Pair, shape: RegisterTile) -> None:
        self._scope, self._tiling, self._extent = scope, tiling, extent
        narrowest = min(extent[1] - (tiling.grid[1] - 1) * tiling.extent[1], tiling.extent[1])
        self._shape = replace(shape, pixels=min(shape.pixels, narrowest)) if shape.in_row else shape
        self.pixels = self._shape.pixels  # in one lap
        covered = (tiling.images, 1) if tiling.images > 1 else tiling.extent
        self.count = self._shape.multiplied(covered) // self.pixels
        self._has_places = not shape.in_row and tiling.images == 1
        self._places = scope.scratch(self._has_places * self.count * self.pixels * 2 * I64.size)

    def prepare(self) -> None:
        """Lists each pixel's row and column, so that a lap across rows need not divide."""
        if not self._has_places:
            return
        code, (top, left), columns = self._scope.code, self._corner(), self._tiling.extent[1]
        last = self._pixel_count() - 1
        with code.loop(0, self.count * self.pixels) as index:
            number = minimum(index, last)
            place = top + number // columns, minimum(left + number % columns, self._extent[1] - 1)
            for axis, position in enumerate(place):
                (self._places + (2 * index + axis) * I64.size).store(code.value(position, I64))

    def __call__(self, images: Index) -> Iterator[Lap]:
        """Yields inside each loop that it writes."""
        if isinstance(images, Value):
            return self._over_images(images)
        return self._along_rows() if self._shape.in_row else self._across_rows()

    def _over_images(self, images: Value) -> Iterator[Lap]:
        code, whole = self._scope.code, images - images % self.pixels
        with code.loop(0, whole, self.pixels) as first:
            yield Lap([Pixel(first + i, 0, 0) for i in range(self.pixels)], first)
        with code.loop(whole, images) as image:
            yield Lap([Pixel(image, 0, 0)], image)

    def _along_rows(self) -> Iterator[Lap]:
        code, (top, left), (rows, columns) = self._scope.code, self._corner(), self._size()
        in_a_row = self._shape.multiplied((1, self._tiling.extent[1]))
        with code.loop(0, rows) as row, code.loop(0, columns, self.pixels) as column:
            y, x = top + row, left + minimum(column, columns - self.pixels)
            yield Lap([Pixel(0, y, x, i) for i in range(self.pixels)], row * in_a_row + column)

    def _across_rows(self) -> Iterator[Lap]:
        with self._scope.code.loop(0, self._pixel_count(), self.pixels) as first:
            start = self._places + first * (2 * I64.size)
            places = [(start.item(2 * i), start.item(2 * i + 1)) for i in range(self.pixels)]
            yield Lap([Pixel(0, y, x) for y, x in places], first)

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
