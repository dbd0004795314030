"""Binary convolution by lookup: a byte shuffle multiplies four bits of two pixels by many filters.

A nibble `a` of input and a nibble `w` of weights differ in `popcount(a ^ w)` bits. That count has
the parity of `odd(a) + odd(w)`, where `odd` is a nibble's own parity, so

    popcount(a ^ w) = 2 half(a, w) - odd(a) + odd(w)        with half(a, w) = 0, 1 or 2.

Only `half` depends on both, so only it is looked up. The sum of `odd(w)` is a constant for each
filter, and that of `odd(a)` is counted once for each pixel.

The nibbles of two pixels choose one of 256 tables, and the filters' nibbles, one in each byte of a
vector, are the indices:

    table[a_first + 16 a_second][w] = half(a_first, w) + 16 half(a_second, w)

Seven results add up before a nibble can overflow. They are then flushed into `_Counters`.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from popcnn.backends.cpu.ir import I8, I16, I32, I64, Function, Index, Type, Value, integer
from popcnn.backends.cpu.kernels.binary import BinaryConv
from popcnn.backends.cpu.kernels.blocking import pack_panels
from popcnn.backends.cpu.kernels.convolution import Chunk, Patch, Reduction
from popcnn.backends.cpu.kernels.microkernels import NIBBLE_TABLE, BinaryLookup, run_bytes, run_taps
from popcnn.backends.cpu.kernels.scope import Access, Scope
from popcnn.backends.cpu.memory import ALIGNMENT
from popcnn.backends.cpu.target import NO_ENTRY
from popcnn.backends.rounding import divide_up, even_share, pad_last, round_up
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair
from popcnn.plan.convolutions import Convolution
from popcnn.plan.raw_sums import positive_counts

_NEGATED = 256 * NIBBLE_TABLE.size  # where the negated tables start
_LONGEST_GROUP = 15 // 2  # steps that a nibble holds
_FLUSH_INTERVAL = 255 // 2  # steps that a byte holds
_TILE_VECTORS = 4  # each takes three registers; with one pair, weights are memory operands
_FEW_TILES = 32  # with fewer register tiles to a chunk, the wait for its weights is worth hiding
_EXPANSION = 2 * I16.size  # a byte of the patch becomes two offsets
_OVERREAD = 4  # bytes of the patch that a run's last group may reach past it


class LookupConv(BinaryConv):
    """A register tile is one pair of pixels by four vectors.

    With fewer filters it has several neighbouring pairs. Their windows overlap, so a group of steps
    then runs across the window's columns, and the pairs share most of their tables.
    """

    micro: BinaryLookup

    def __init__(self, access: Access) -> None:
        super().__init__(access)
        scope, conv, domain = self.scope, self.conv, self.stage.domain
        lanes = self.micro.vector.lanes
        self.block = even_share(divide_up(domain.channels, lanes), _TILE_VECTORS) * lanes
        if conv.groups > 1:
            self.block = self.block_in_a_group(_TILE_VECTORS * lanes)
        vectors = divide_up(self.block, lanes)
        self._panel = vectors * lanes
        self._pairs = min(_TILE_VECTORS // vectors, domain.extent[1])
        self._total = I16 if conv.fan_in < 2**14 else I32
        self._pitch = self._panel * self._total.size  # of the sums
        self.raw_offsets = positive_counts(conv) - _odd_nibbles_of_filters(conv)
        self.tiling = self.choose_tiling(self._pitch, lambda x: 2 * Pairing(x, self._pairs).count)

        pairing = self._pairing = Pairing(self.tiling.extent, self._pairs)
        patch = self.patch = Patch(self, pairing.extent, conv.groups)
        self._paired = _PairedPatch(scope, patch, pairing, self._total)
        self._sums = scope.scratch(2 * pairing.count * self._pitch)
        self._origins = self._paired.origins[:: self._pairs]
        self._pair_size = patch.window.stride[1] * patch.pixel_size * _EXPANSION

        order = _order_of_nibbles(conv, across=self._pairs > 1)
        starts = (patch.run_offsets()[:, None] * _EXPANSION + order[:, 0] * I16.size).reshape(-1)
        offsets = (order[0] * I16.size).tolist()
        self._reduction = Reduction(scope, starts, offsets, self._panel, _FLUSH_INTERVAL)
        self._weights = scope.constant("weights", lambda: self._pack_weights(order))

    def gather(self, group: Index) -> None:
        super().gather(group)
        self._paired.prepare()

    def multiply(self, block: Index, channels: int) -> None:
        panel = self._weights + block * (self._reduction.steps * self._panel)
        with self._reduction.chunks() as chunk, self.code.loop(0, len(self._origins)) as number:
            self._register_tile(chunk, panel, number, divide_up(channels, self.micro.vector.lanes))

    def raw(self, row: Index, column: Index, channel: int, lanes: int) -> Value:
        pixels, (rows, columns) = self._pairing.pixels().reshape(-1), self._pairing.extent
        places = np.zeros(rows * columns, np.int64)
        places[pixels] = np.arange(len(pixels)) * self._pitch
        sums = self._sums + self.scope.constant_item("places", places, row * columns + column)
        half = (sums + channel * self._total.size).load(self._total * lanes)
        return self._paired.odds(row, column).broadcast(lanes) - (half + half)

    def _pack_weights(self, order: Array) -> Array:
        taps = run_bytes(self.conv)
        runs = np.stack([taps & 15, taps >> 4], axis=-1).reshape(*taps.shape[:2], -1)
        entries = pad_last(runs, order.size, NO_ENTRY).take(order, axis=2)
        # Even bytes get a vector's first filters and odd bytes its last, as `_Counters` parts them.
        lanes = np.arange(0, len(taps), self.block)[:, None] + np.arange(self._panel)
        lanes = lanes.reshape(-1, 2, self.micro.vector.lanes // 2)
        filters = np.minimum(lanes.transpose(0, 2, 1).reshape(-1), len(taps) - 1)
        return pack_panels(entries.reshape(len(taps), -1)[filters], self._panel)

    def _register_tile(self, chunk: Chunk, panel: Value, number: Index, vectors: int) -> None:
        scope, micro, reduction = self.scope, self.micro, self._reduction
        tables = scope.constant("tables", make_tables)
        origin = self._paired.offsets + scope.constant_item("origins", self._origins, number)
        places = [(pair, column) for column in range(vectors) for pair in range(self._pairs)]
        counters = {place: _Counters(self.code, micro.vector) for place in places}

        if len(self._origins) < _FEW_TILES:
            reduction.prefetch_next(chunk, panel, number, len(self._origins))
        with reduction.groups_of(chunk, [(origin, 0)], panel) as (_, [(offsets, _)], weights):

            @functools.cache
            def table(at: int, negated: bool) -> Value:
                chosen = tables + (offsets + at).load(I16).to(I64, signed=False)
                return micro.load_input(chosen + negated * _NEGATED)

            nibbles: dict[Pair, Value] = {}
            for step, at in enumerate(reduction.offsets):
                ws = [(weights + step * self._panel).item(i, micro.vector) for i in range(vectors)]
                for pair, column in places:
                    x, w = table(at + pair * self._pair_size, step > 0), ws[column]
                    if step:
                        nibbles[pair, column] = micro.step(nibbles[pair, column], x, w)
                    else:
                        nibbles[pair, column] = scope.target.look_up(x, w)
            for place in places:
                counters[place].add(nibbles[place])

        parts = {}
        for (pair, column), counter in counters.items():
            for side, totals in enumerate(counter.totals()):
                for part, total in enumerate(totals):
                    wide = total.to(self._total, signed=False)
                    at = (2 * pair + side) * self._pitch + (2 * column + part) * wide.type.size
                    parts[at] = wide
        reduction.flush(chunk, self._sums + number * (2 * self._pairs * self._pitch), parts)


def make_tables() -> Array:
    """Indexed [negated, a_second, a_first, w]."""
    a, w = np.indices((16, 16))
    half = (np.bitwise_count(a ^ w) + np.bitwise_count(a) % 2 - np.bitwise_count(w) % 2) // 2
    tables = (half[None, :] + 16 * half[:, None]).astype(np.uint8)
    return np.stack([tables, -tables])


class _Counters:
    """Sums the four nibbles `a, b, c, d` of each 16-bit lane in two vectors of bytes, unmasked.

                     low byte    high byte
        plain        a + 16 b    c + 16 d       sums x
        shifted      b + 16 c    d              sums x >> 4

    Bytes wrap, but while each sum is below 256 the four can be solved for.
    """

    def __init__(self, code: Function, vector: Type) -> None:
        self._plain, self._shifted = code.variable(0, vector), code.variable(0, vector)

    def add(self, nibbles: Value) -> None:
        self._plain.set(self._plain.get() + nibbles)
        self._shifted.set(self._shifted.get() + (nibbles.as_lanes(I16) >> 4).as_lanes(I8))

    def totals(self) -> list[list[Value]]:
        """[[a, c], [b, d]] in 16-bit lanes: for each pixel, its even bytes and its odd ones."""
        plain, shifted = self._plain.get(), self._shifted.get()
        a_c = (plain - (shifted << 4)).as_lanes(I16)
        b_d = (shifted - ((a_c >> 4) & 0x00F0).as_lanes(I8)).as_lanes(I16)
        return [[both & 0xFF, both >> 8] for both in (a_c, b_d)]


def _order_of_nibbles(conv: Convolution, across: bool) -> Array:
    """One run of the window as (groups, steps). The last group may pass the run's end."""
    columns, depth = run_taps(conv.window), 2 * divide_up(conv.weights.shape[3], 8)
    if across and 3 <= columns <= _LONGEST_GROUP:
        by_depth = np.arange(columns * depth).reshape(columns, depth).T
        return by_depth.reshape(-1, _LONGEST_GROUP // columns * columns)
    # A group costs about as much as one step more.
    steps = columns * depth
    group = min(range(1, _LONGEST_GROUP + 1), key=lambda n: divide_up(steps, n) * (n + 1))
    return np.arange(round_up(steps, group)).reshape(-1, group)


def _odd_nibbles_of_filters(conv: Convolution) -> Array:
    taps = conv.weights.tap_bytes()
    taps = taps ^ (taps >> 2)
    odd: Array = np.bitwise_count((taps ^ (taps >> 1)) & 0x11).sum(axis=(1, 2, 3), dtype=np.int64)
    return odd


@dataclass(frozen=True)
class Pairing:
    """The pairs of pixels in a tile. Each row of them is rounded up to a multiple of `together`.

    a b c d
    e f g h        The upper half goes with the lower half,
    A B C D
    E F G H
    i j I J        and the two ends of a last, odd row go with each other.
    """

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
        """Of the tile, rounded up."""
        return self.tile[0], max(self.columns, 2 * self.in_odd_row)

    def pixels(self) -> Array:
        """Indexed [pair, side], as positions in `extent`, row by row."""
        positions, half = np.arange(np.prod(self.extent)).reshape(self.extent), self.tile[0] // 2
        halves = positions[: 2 * half, : self.columns].reshape(2, -1)
        ends = positions[-1, : 2 * self.in_odd_row].reshape(2, -1)
        return np.concatenate([halves, ends], axis=1).T


class _PairedPatch:
    """What is derived from a patch, once for all blocks of channels.

    `offsets` has 16 bits for each pair of nibbles: where their table starts. `odds` gives how many
    nibbles of a window have odd parity.
    """

    def __init__(self, scope: Scope, patch: Patch, pairing: Pairing, count: Type) -> None:
        self._code, self._patch, self._count = scope.code, patch, count
        self._vector = I8 * scope.target.isa.vector_bytes
        window_size = int(patch.run_offsets()[-1]) + patch.run_size + _OVERREAD

        # Pairs that lie equally far apart share a stretch of offsets: (start, size, apart).
        self._stretches: list[tuple[int, int, int]] = []
        origins, used = [], 0
        in_even_rows = pairing.count - pairing.in_odd_row
        for pairs in np.split(patch.origins()[pairing.pixels()], [in_even_rows]):
            if len(pairs):
                (start, partner), last = pairs[0].tolist(), int(pairs[-1, 0])
                size = round_up(last - start + window_size, ALIGNMENT)
                self._stretches.append((start, size, partner - start))
                origins.append(pairs[:, 0] - start + used)
                used += size
        self.origins: Array = np.concatenate(origins) * _EXPANSION  # of each pair, in `offsets`
        self.offsets = scope.scratch(used * _EXPANSION)
        counts_size = (patch.rows * patch.columns + ALIGNMENT) * count.size
        self._pixel_odds, self._window_odds = scope.scratch(counts_size), scope.scratch(counts_size)

    def prepare(self) -> None:
        offsets = self.offsets
        for start, size, apart in self._stretches:
            self._choose_tables(self._patch.start + start, size, apart, offsets)
            offsets += size * _EXPANSION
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
            (offsets + byte * _EXPANSION).store(tables.to(I16, signed=False) * NIBBLE_TABLE.size)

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
        """At every position, even those that a stride skips, so that it can use whole vectors."""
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
    return ((word ^ (word >> 1)) & 0x1111_1111_1111_1111).apply("ctpop")
