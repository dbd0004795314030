"""What the lookup product derives from a patch, once for all blocks of channels.

Pixels are multiplied in pairs. A tile's upper half goes with its lower half, and the two ends of a
last, odd row go with each other:

    a b c d        offsets   for each nibble under `a` and its twin under `A`,
    e f g h                  where their table starts: 16 bits
    A B C D
    E F G H        odds      for each window, how many of its nibbles have odd parity
    i j I J
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from popcnn.backends.cpu.ir import I8, I16, I64, Index, Type, Value, integer
from popcnn.backends.cpu.memory import ALIGNMENT
from popcnn.backends.cpu.products.patch import Patch
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.rounding import divide_up, round_up
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair

TABLE = I8 * 16
EXPANSION = 2 * I16.size  # a byte of the patch becomes two offsets
_OVERREAD = 4  # bytes of the patch that a run's last group may reach past it


@dataclass(frozen=True)
class Pairing:
    """The pairs of a tile. Each row of them is filled up to a multiple of `together`."""

    tile: Pair
    together: int

    @property
    def columns(self) -> int:
        """Pairs in each row of the upper half."""
        return round_up(self.tile[1], self.together)

    @property
    def in_odd_row(self) -> int:
        return self.tile[0] % 2 * round_up(divide_up(self.tile[1], 2), self.together)

    @property
    def count(self) -> int:
        return self.tile[0] // 2 * self.columns + self.in_odd_row

    @property
    def extent(self) -> Pair:
        """The tile with its filling."""
        return self.tile[0], max(self.columns, 2 * self.in_odd_row)

    def pixels(self) -> Array:
        """Indexed [pair, side], as positions in `extent`, row by row."""
        positions, half = np.arange(np.prod(self.extent)).reshape(self.extent), self.tile[0] // 2
        halves = positions[: 2 * half, : self.columns].reshape(2, -1)
        ends = positions[-1, : 2 * self.in_odd_row].reshape(2, -1)
        return np.concatenate([halves, ends], axis=1).T


class PairedPatch:
    def __init__(self, scope: Scope, patch: Patch, pairing: Pairing, count: Type) -> None:
        self._code, self._patch, self._count = scope.code, patch, count
        self._vector = I8 * scope.target.isa.vector_bytes
        window_size = int(patch.run_offsets()[-1]) + patch.run_size + _OVERREAD

        # Pairs that lie equally far apart share a stretch of offsets: (start, size, apart).
        self._stretches: list[tuple[int, int, int]] = []
        origins, used = [], 0
        for pairs in np.split(
            patch.origins()[pairing.pixels()], [pairing.count - pairing.in_odd_row]
        ):
            if len(pairs):
                (start, partner), last = pairs[0].tolist(), int(pairs[-1, 0])
                size = round_up(last - start + window_size, ALIGNMENT)
                self._stretches.append((start, size, partner - start))
                origins.append(pairs[:, 0] - start + used)
                used += size
        self.origins: Array = np.concatenate(origins) * EXPANSION  # of each pair, in `offsets`
        self.offsets = scope.scratch(used * EXPANSION)
        counts_size = (patch.rows * patch.columns + ALIGNMENT) * count.size
        self._pixel_odds, self._window_odds = scope.scratch(counts_size), scope.scratch(counts_size)

    def prepare(self) -> None:
        offsets = self.offsets
        for start, size, apart in self._stretches:
            self._choose_tables(self._patch.start + start, size, apart, offsets)
            offsets += size * EXPANSION
        self._count_in_pixels()
        self._count_in_windows()

    def odds(self, row: Index, column: Index) -> Value:
        """For a pixel of the tile."""
        down, across = self._patch.window.stride
        position = row * (down * self._patch.columns) + column * across
        return self._window_odds.item(position, self._count)

    def _choose_tables(self, bits: Value, size: int, apart: int, offsets: Value) -> None:
        lanes = self._vector.lanes
        with self._code.loop(0, size, lanes) as byte:
            first, second = ((bits + byte + side).load(self._vector) for side in (0, apart))
            low, high = (first & 0x0F) | (second << 4), (first >> 4) | (second & 0xF0)
            tables = low.shuffle((i // 2 + i % 2 * lanes for i in range(2 * lanes)), high)
            (offsets + byte * EXPANSION).store(tables.to(I16, signed=False) * TABLE.size)

    def _count_in_pixels(self) -> None:
        code, patch = self._code, self._patch
        whole, rest = divmod(patch.pixel_size, 8)
        with code.loop(0, patch.rows * patch.columns) as pixel:
            bits, total = patch.start + pixel * patch.pixel_size, code.variable(0)
            if whole:
                with code.loop(0, whole) as word:
                    total.set(total.get() + _odd_nibbles(bits.item(word)))
            if rest:
                last = (bits + 8 * whole).load(integer(8 * rest)).to(I64, signed=False)
                total.set(total.get() + _odd_nibbles(last))
            (self._pixel_odds + pixel * self._count.size).store(total.get().to(self._count))

    def _count_in_windows(self) -> None:
        """At every position, wanted or not: that takes whole vectors."""
        code, patch, size = self._code, self._patch, self._count.size
        (height, width), counts = patch.window.span, self._count * (self._vector.size // size)
        down, across = patch.window.dilation
        positions = (patch.rows - height + 1) * patch.columns - width + 1
        with code.loop(0, positions, counts.lanes) as position:
            total = code.variable(0, counts)
            with code.loop(0, height, down) as row, code.loop(0, width, across) as column:
                tap = position + row * patch.columns + column
                total.set(total.get() + (self._pixel_odds + tap * size).load(counts))
            (self._window_odds + position * size).store(total.get())


def _odd_nibbles(word: Value) -> Value:
    word ^= word >> 2
    return ((word ^ (word >> 1)) & 0x1111_1111_1111_1111).popcount()
