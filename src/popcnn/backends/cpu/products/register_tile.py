"""The shape of the sums that a float32 or int8 product keeps in registers, by a model of cycles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from popcnn.backends.cpu.layouts import LEAST_LANES
from popcnn.backends.cpu.products.number_loops import NumberLoop
from popcnn.backends.rounding import divide_up
from popcnn.graph.window import Pair
from popcnn.plan.convolutions import Convolution

_MOST_SCATTERED = 6  # pixels that each take an address register
_MOST_IN_ROW = 12

# A core starts two multiplies and two loads a cycle, and a sum is ready for more after four.
_PORTS, _LATENCY = 2, 4
_LAP_CYCLES = 8
_ADDRESS_CYCLES = 3  # for a pixel that is not its neighbour's plus a constant
_WEIGHT_CYCLES = 0.1  # for a vector of weights, which may come from further away than input


@dataclass(frozen=True)
class RegisterTile:
    pixels: int
    vectors: int
    in_row: bool  # or else its pixels run on from one row to the next, or are images

    def multiplied(self, extent: Pair) -> int:
        """The pixels that it goes through to cover so many rows and columns."""
        rows, columns = extent
        if self.in_row:
            return rows * divide_up(columns, self.pixels) * self.pixels
        return divide_up(rows * columns, self.pixels) * self.pixels


def choose_register_tile(
    conv: Convolution, extent: Pair, images: int, loop: NumberLoop
) -> RegisterTile:
    lanes, window, depthwise = loop.vector.lanes, conv.window, loop.is_depthwise
    filters = len(conv.filters) // (1 if depthwise else conv.groups)
    steps = divide_up(conv.fan_in, loop.macs)
    covered = (images, 1) if images > 1 else extent

    def lap_cycles(tile: RegisterTile, vectors: int) -> float:
        sums, inputs = tile.pixels * vectors, float(tile.pixels)
        if depthwise:  # neighbours in a row share what their windows share
            shared = (tile.pixels - 1) * window.stride[1] / window.size[1] + 1
            inputs = vectors * (min(shared, inputs) if tile.in_row else inputs)
        step = max(sums / _PORTS, (inputs + vectors) / _PORTS, _LATENCY) + _WEIGHT_CYCLES * vectors
        return (
            steps * step
            + sums
            + _LAP_CYCLES
            + (0 if tile.in_row else _ADDRESS_CYCLES * tile.pixels)
        )

    def cycles(tile: RegisterTile) -> float:
        whole, rest = divmod(divide_up(filters, lanes), tile.vectors)
        panels = whole * lap_cycles(tile, tile.vectors) + (lap_cycles(tile, rest) if rest else 0)
        return panels * tile.multiplied(covered) / tile.pixels

    return min(_candidates(loop, covered, images, window.size[1] if depthwise else 1), key=cycles)


def _candidates(loop: NumberLoop, extent: Pair, images: int, held: int) -> Iterator[RegisterTile]:
    """`held` steps' weights are in registers at once."""
    lanes, registers = loop.vector.lanes, loop.target.isa.registers - 1 - loop.temporaries
    for vectors in (1, 2, 3, 4, 6, 8):
        if vectors * lanes % LEAST_LANES:
            continue
        most = max(registers // vectors - held, 1)
        for pixels in range(1, min(most, _MOST_IN_ROW, extent[1]) + 1) if images == 1 else ():
            yield RegisterTile(pixels, vectors, in_row=True)
        for pixels in range(1, min(most, _MOST_SCATTERED) + 1):
            yield RegisterTile(pixels, vectors, in_row=False)
