"""The lookup product: one byte shuffle multiplies four bits of two pixels by a vector of filters.

A nibble `a` of input and a nibble `w` of weights differ in `popcount(a ^ w)` bits. That count has
the parity of `odd(a) + odd(w)`, where `odd` is a nibble's own parity, so

    popcount(a ^ w) = 2 half(a, w) - odd(a) + odd(w)        with half(a, w) = 0, 1 or 2.

Only `half` depends on both, so only it is looked up. The sum of `odd(w)` is a constant for each
filter, and that of `odd(a)` is counted once for each pixel.

The tile's upper half of rows is paired with its lower half. A pair's nibbles choose one of 256
tables, and the filters' nibbles, one in each byte of a vector, are the indices:

    table[a_upper + 16 a_lower][w] = half(a_upper, w) + 16 half(a_lower, w)

Seven results add up before a nibble can overflow. `_Counters` takes it from there.
"""

from __future__ import annotations

import numpy as np

from popcnn.backends.cpu import idioms
from popcnn.backends.cpu.ir import I8, I16, I32, I64, Function, Index, Type, Value, integer
from popcnn.backends.cpu.memory import ALIGNMENT, even_share, round_up
from popcnn.backends.cpu.products.arithmetic import InnerLoop
from popcnn.backends.cpu.products.base import SUMS_BYTES, Chunk, Multiplier, Reduction, index_table
from popcnn.backends.cpu.products.patch import Patch, Windows
from popcnn.backends.cpu.products.weights import pack_panels, pad_last
from popcnn.backends.cpu.schedule import Place
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.tiling import choose_tiling
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair
from popcnn.plan.raw_sums import positive_counts
from popcnn.plan.stage import Product, Stage

_TABLE = I8 * 16
_NEGATED = 256 * _TABLE.size  # where the negated tables start
_LONGEST_GROUP = 15 // 2
_MOST_STEPS = 255 // 2
_TILE_VECTORS = 4  # each takes three registers; with one pair, weights are memory operands
_EXPANSION = 4  # a byte of the patch becomes two 16-bit offsets of tables


def make_tables() -> Array:
    """Indexed [negated, a_lower, a_upper, w]."""
    a, w = np.indices((16, 16))
    half = (np.bitwise_count(a ^ w) + np.bitwise_count(a) % 2 - np.bitwise_count(w) % 2) // 2
    tables = (half[None, :] + 16 * half[:, None]).astype(np.uint8)
    return np.stack([tables, -tables])


class NibbleLookup(InnerLoop):
    name = "lookup"
    macs = 8
    lane = accumulator = I8
    spare_registers = 12

    def input(self, address: Value) -> Value:
        return address.load(_TABLE)

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        """It subtracts, from a negated table: LLVM would reorder adds until registers ran out."""
        return accumulator - idioms.look_up(self.target, x, w)


class LookupMultiplier(Multiplier):
    def __init__(self, scope: Scope, stage: Stage, source: Place) -> None:
        product, isa = stage.product, scope.target.isa
        assert product is not None
        self._scope, self._product = scope, product
        self.inner_loop = NibbleLookup(scope.target)
        self._vector = self.inner_loop.vector
        vectors = even_share(-(-stage.domain.channels // isa.vector_bytes), _TILE_VECTORS)
        self.block = vectors * isa.vector_bytes
        self._pairs = _TILE_VECTORS // vectors
        self.raw_type = I16 if product.fan_in < 2**14 else I32
        self._pitch = self.block * self.raw_type.size

        def multiplied(extent: Pair) -> int:
            return 2 * round_up(-(-extent[0] // 2) * extent[1], self._pairs)

        self.tiling = choose_tiling(stage, 1, SUMS_BYTES // self._pitch, multiplied)
        self._half = -(-self.tiling.extent[0] // 2)
        patch = self._patch = Patch(scope, product, source, self.tiling, 2 * self._half, I8)
        self._origins = pad_last(patch.origins(self._half), self._pairs) * _EXPANSION
        self._sums = scope.scratch(2 * len(self._origins) * self._pitch)

        steps = 2 * patch.run_size
        group = min(range(1, _LONGEST_GROUP + 1), key=lambda n: -(-steps // n) * (n + 1))
        # A run's last group may reach a few offsets past the rows that are paired.
        paired_rows = (self._half - 1) * product.window.stride[0] + product.window.size[0]
        self._paired_size = round_up(paired_rows * patch.row_size + _LONGEST_GROUP, ALIGNMENT)
        self._offsets = scope.scratch(self._paired_size * _EXPANSION)
        runs = patch.run_offsets() * _EXPANSION
        windows = Windows(self._offsets, self._origins, runs, steps, I16.size)
        self._reduction = Reduction(scope, windows, group, _MOST_STEPS)
        self._weights = scope.constant("weights", lambda: self._pack_weights(product))
        self.raw_offsets = positive_counts(product) - _odd_nibbles_of_filters(product)
        counts_size = (patch.rows * patch.columns + ALIGNMENT) * self.raw_type.size
        self._pixel_odds, self._window_odds = scope.scratch(counts_size), scope.scratch(counts_size)

    def gather(self, images: Index) -> None:
        self._patch.gather(images)
        self._choose_tables()
        self._count_odd_nibbles()

    def multiply(self, images: Index, block: Index, channels: int) -> None:
        weights = self._weights + block * (self._reduction.steps * self.block)
        vectors = -(-channels // self._vector.lanes)
        with (
            self._reduction.chunks() as chunk,
            self._scope.code.loop(0, len(self._origins), self._pairs) as pair,
        ):
            self._register_tile(chunk, weights, pair, vectors)

    def raw(self, row: Index, column: Index, channel: int, lanes: int) -> Value:
        down, across = self._product.window.stride
        pair = row % self._half * self.tiling.extent[1] + column
        sums = self._sums + (2 * pair + row // self._half) * self._pitch
        halves = (sums + channel * self.raw_type.size).load(self.raw_type * lanes)
        position = row * (down * self._patch.columns) + column * across
        return self._window_odds.item(position, self.raw_type).broadcast(lanes) - (halves + halves)

    def _pack_weights(self, product: Product) -> Array:
        taps = product.weights.tap_bytes()
        runs = np.stack([taps & 15, taps >> 4], axis=-1).reshape(*taps.shape[:2], -1)
        entries = pad_last(runs, self._reduction.group, idioms.NO_ENTRY).reshape(len(taps), -1)
        # Even bytes get a vector's first filters and odd bytes its last, as `_Counters` parts them.
        order = np.arange(round_up(len(taps), self.block)).reshape(-1, 2, self._vector.lanes // 2)
        filters = np.minimum(order.transpose(0, 2, 1).reshape(-1), len(taps) - 1)
        return pack_panels(entries[filters], self.block)

    def _choose_tables(self) -> None:
        """Writes, for each pair of nibbles, the offset of its table."""
        patch, lanes = self._patch, self._vector.lanes
        apart = self._half * self._product.window.stride[0] * patch.row_size
        with self._scope.code.loop(0, self._paired_size, lanes) as byte:
            upper = (patch.start + byte).load(self._vector)
            lower = (patch.start + byte + apart).load(self._vector)
            low, high = (upper & 0x0F) | (lower << 4), (upper >> 4) | (lower & 0xF0)
            tables = low.shuffle((i // 2 + i % 2 * lanes for i in range(2 * lanes)), high)
            (self._offsets + byte * _EXPANSION).store(tables.to(I16, signed=False) * _TABLE.size)

    def _count_odd_nibbles(self) -> None:
        """Sums `odd(a)` over each pixel of the patch, then over each position of the window."""
        code, patch, count = self._scope.code, self._patch, self.raw_type
        whole, rest = divmod(patch.pixel_size, 8)
        with code.loop(0, patch.rows * patch.columns) as pixel:
            bits, total = patch.start + pixel * patch.pixel_size, code.variable(0)
            if whole:
                with code.loop(0, whole) as word:
                    total.set(total.get() + _odd_nibbles(bits.item(word)))
            if rest:
                last = (bits + 8 * whole).load(integer(8 * rest)).to(I64, signed=False)
                total.set(total.get() + _odd_nibbles(last))
            (self._pixel_odds + pixel * count.size).store(total.get().to(count))

        (height, width), counts = (
            self._product.window.size,
            count * (self._vector.size // count.size),
        )
        positions = (patch.rows - height + 1) * patch.columns - width + 1
        with code.loop(0, positions, counts.lanes) as position:
            total = code.variable(0, counts)
            with code.loop(0, height) as row, code.loop(0, width) as column:
                tap = position + row * patch.columns + column
                total.set(total.get() + (self._pixel_odds + tap * count.size).load(counts))
            (self._window_odds + position * count.size).store(total.get())

    def _register_tile(self, chunk: Chunk, weights: Value, first: Index, vectors: int) -> None:
        scope, code, reduction = self._scope, self._scope.code, self._reduction
        inner, tables = self.inner_loop, scope.constant("tables", make_tables)
        origins = [
            self._offsets + index_table(scope, "origins", self._origins, first + pair)
            for pair in range(self._pairs)
        ]
        places = [(pair, column) for pair in range(self._pairs) for column in range(vectors)]
        lap, laps = first // self._pairs, len(self._origins) // self._pairs
        counters = {place: _Counters(code, self._vector) for place in places}

        with code.loop(chunk.first, chunk.end) as group:
            offset = reduction.offset(group)
            inputs = [origin + offset for origin in origins]
            panel = weights + group * (reduction.group * self.block)
            reduction.prefetch_next(chunk, weights, self.block, group, lap, laps)
            nibbles: dict[Pair, Value] = {}
            for step in range(reduction.group):
                ws = [(panel + step * self.block).item(i, self._vector) for i in range(vectors)]
                for pair, offsets in enumerate(inputs):
                    chosen = tables + offsets.item(step, I16).to(I64, signed=False)
                    table = inner.input(chosen + (_NEGATED if step else 0))
                    for column, w in enumerate(ws):
                        nibbles[pair, column] = (
                            inner.step(nibbles[pair, column], table, w)
                            if step
                            else idioms.look_up(scope.target, table, w)
                        )
            for place in places:
                counters[place].add(nibbles[place])

        parts = {}
        for (pair, column), counter in counters.items():
            for side, halves in enumerate(counter.totals()):
                for part, half in enumerate(halves):
                    wide = half.to(self.raw_type, signed=False)
                    at = (2 * pair + side) * self._pitch + (2 * column + part) * wide.type.size
                    parts[at] = wide
        reduction.add_to_sums(chunk, self._sums + first * (2 * self._pitch), parts)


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


def _odd_nibbles(word: Value) -> Value:
    word ^= word >> 2
    return ((word ^ (word >> 1)) & 0x1111_1111_1111_1111).popcount()


def _odd_nibbles_of_filters(product: Product) -> Array:
    taps = product.weights.tap_bytes()
    taps = taps ^ (taps >> 2)
    odd: Array = np.bitwise_count((taps ^ (taps >> 1)) & 0x11).sum(axis=(1, 2, 3), dtype=np.int64)
    return odd
