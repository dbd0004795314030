"""The depthwise product: a lane is one channel, of input and of output alike.

    input     a b c d e f        Each vector of input is loaded once, and goes into the sums of
    pixel 0   0 1 2              all pixels of the register tile whose windows cover it.
    pixel 1     0 1 2
    pixel 2       0 1 2

Bytes are multiplied as floats, which is exact while their sums stay below 2**24.
"""

from __future__ import annotations

import functools

from popcnn.backends.cpu.access import Pixel
from popcnn.backends.cpu.ir import F32, Index, Value, Variable
from popcnn.backends.cpu.memory import ALIGNMENT, UNCACHED_BYTES
from popcnn.backends.cpu.products.laps import Lap
from popcnn.backends.cpu.products.number_input import Origin
from popcnn.backends.cpu.products.number_loops import FloatProducts
from popcnn.backends.cpu.products.numbers import NumberMultiplier
from popcnn.backends.cpu.products.panels import Panel

LARGEST_EXACT_SUM = 2**24
_LONGEST_STRIDE = 2  # that is prefetched


class ChannelProducts(FloatProducts):
    name = "depthwise"
    is_depthwise = True

    def input(self, address: Value) -> Value:
        return address.load(self.vector)


class DepthwiseMultiplier(NumberMultiplier):
    def input_of_next_tile(self) -> tuple[Value, int]:
        """Where the rows start that only the tile below reads, and their size in bytes."""
        window, rows = self._product.window, self.tiling.extent[0]
        below = Pixel(0, self.tiling.first_pixel(self._scope.tile)[0] + rows, 0)
        shared = max(window.span[0] - window.stride[0], 0) * self._input.row_size
        return self._input.origin(below)[0] + shared, rows * window.stride[0] * self._input.row_size

    def first_channel(self, panel: Panel) -> Index:
        return panel.first

    def prefetch(self, lap: Lap, panel: Panel) -> None:
        """Fetches a share of the next lap's input, from the rows that no lap above has read."""
        window, input, size = self._product.window, self._input, self._product.source_type.size
        if size * F32.size < UNCACHED_BYTES or max(window.stride) > _LONGEST_STRIDE:
            return
        pixels = len(lap.pixels) * window.stride[1]
        share = pixels * self._step_size
        start = input.origin(lap.pixels[0])[0] + panel.number * share
        for row in range(window.span[0])[-window.stride[0] :]:
            for line in range(0, share, ALIGNMENT):
                (start + (row * input.row_size + pixels * input.pixel_size + line)).prefetch()

    def accumulate(
        self,
        tile: list[list[Variable]],
        inputs: list[Origin],
        weights: Value,
        filters: int,
    ) -> None:
        loop, lanes = self._loop, self._loop.vector.lanes
        uses: dict[tuple[int, str], list[tuple[int, int]]] = {}
        starts = {start.name: start for start, _ in inputs}
        for step, offset in enumerate(self._step_offsets):
            for pixel, (start, right) in enumerate(inputs):
                uses.setdefault((right + offset, start.name), []).append((pixel, step))

        @functools.cache
        def weight(step: int, column: int) -> Value:
            return (weights + step * self._step_size).item(column, loop.vector)

        for column in range(len(tile[0])):
            channels = F32 * min(filters - column * lanes, lanes)
            for (offset, name), users in sorted(uses.items()):
                x = (
                    (starts[name] + (offset + column * loop.vector.size))
                    .load(channels)
                    .resize(lanes)
                )
                for pixel, step in users:
                    total = tile[pixel][column]
                    total.set(loop.step(total.get(), x, weight(step, column)))
