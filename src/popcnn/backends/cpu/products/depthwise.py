"""The depthwise product: a lane is one channel, of input and of output alike.

    input     a b c d e f        Each vector of input is loaded once, and goes into the sums of
    pixel 0   0 1 2              all pixels of the register tile whose windows cover it.
    pixel 1     0 1 2
    pixel 2       0 1 2

Bytes are multiplied as floats, which is exact while their sums stay below 2**24.
"""

from __future__ import annotations

import functools

from popcnn.backends.cpu.ir import F32, Value, Variable
from popcnn.backends.cpu.products.number_loops import FloatProducts
from popcnn.backends.cpu.products.numbers import NumberMultiplier

LARGEST_EXACT_SUM = 2**24


class ChannelProducts(FloatProducts):
    name = "depthwise"

    def input(self, address: Value) -> Value:
        return address.load(self.vector)


class DepthwiseMultiplier(NumberMultiplier):
    is_depthwise = True

    def accumulate(
        self,
        tile: list[list[Variable]],
        inputs: list[tuple[Value, int]],
        weights: Value,
        count: int,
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
            channels = F32 * min(count - column * lanes, lanes)
            for (offset, name), users in sorted(uses.items()):
                x = (
                    (starts[name] + (offset + column * loop.vector.size))
                    .load(channels)
                    .resize(lanes)
                )
                for pixel, step in users:
                    total = tile[pixel][column]
                    total.set(loop.step(total.get(), x, weight(step, column)))
