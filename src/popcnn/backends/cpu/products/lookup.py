"""The lookup product: one byte shuffle multiplies four bits of two pixels by a vector of filters.

A nibble `a` of input and a nibble `w` of weights differ in `popcount(a ^ w)` bits. That count has
the parity of `odd(a) + odd(w)`, where `odd` is a nibble's own parity, so

    popcount(a ^ w) = 2 half(a, w) - odd(a) + odd(w)        with half(a, w) = 0, 1 or 2.

Only `half` depends on both, so only it is looked up. The sum of `odd(w)` is a constant for each
filter, and that of `odd(a)` is counted once for each pixel.

The nibbles of two pixels choose one of 256 tables, and the filters' nibbles, one in each byte of a
vector, are the indices:

    table[a_first + 16 a_second][w] = half(a_first, w) + 16 half(a_second, w)

Seven results add up before a nibble can overflow. `_Counters` takes it from there.
"""

from __future__ import annotations

import functools

import numpy as np

from popcnn.backends.cpu import idioms
from popcnn.backends.cpu.ir import I8, I16, I32, I64, Function, Index, Type, Value
from popcnn.backends.cpu.products.arithmetic import InnerLoop
from popcnn.backends.cpu.products.base import (
    Chunk,
    Reduction,
    SignMultiplier,
    index_table,
    tile_pixels,
)
from popcnn.backends.cpu.products.groups import block_in_a_group
from popcnn.backends.cpu.products.pairs import EXPANSION, TABLE, PairedPatch, Pairing
from popcnn.backends.cpu.products.patch import Patch, run_bytes, run_taps
from popcnn.backends.cpu.products.weights import pack_panels
from popcnn.backends.cpu.schedule import Place
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.tiling import choose_tiling
from popcnn.backends.rounding import divide_up, even_share, pad_last, round_up
from popcnn.graph.tensor import BINARY, Array
from popcnn.graph.window import Pair
from popcnn.plan.convolutions import Convolution
from popcnn.plan.raw_sums import positive_counts
from popcnn.plan.stage import Stage

_NEGATED = 256 * TABLE.size  # where the negated tables start
_LONGEST_GROUP = 15 // 2
_FEW_LAPS = 32  # over a chunk of weights: with fewer, the wait for its first reading counts
_MOST_STEPS = 255 // 2
_TILE_VECTORS = 4  # each takes three registers; with one pair, weights are memory operands


def make_tables() -> Array:
    """Indexed [negated, a_second, a_first, w]."""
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
        return address.load(TABLE)

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        """It subtracts, from a negated table: LLVM would reorder adds until registers ran out."""
        return accumulator - idioms.look_up(self.target, x, w)


class LookupMultiplier(SignMultiplier):
    """A register tile is one pair of pixels by four vectors, or with fewer filters, several
    neighbouring pairs. Their windows overlap, so a group then runs across the window's columns and
    the pairs share most of their tables.
    """

    def __init__(self, scope: Scope, stage: Stage, source: Place) -> None:
        conv = stage.conv
        assert conv is not None and conv.kernel.weights == BINARY
        self._scope, self.inner_loop = scope, NibbleLookup(scope.target)
        self._vector = self.inner_loop.vector
        lanes = self._vector.lanes
        self.block = even_share(divide_up(stage.domain.channels, lanes), _TILE_VECTORS) * lanes
        if conv.groups > 1:
            self.block = block_in_a_group(conv, _TILE_VECTORS * lanes)
        vectors = divide_up(self.block, lanes)
        self._panel = vectors * lanes
        self._pairs = min(_TILE_VECTORS // vectors, stage.domain.extent[1])
        self.raw_type = I16 if conv.fan_in < 2**14 else I32
        self.raw_offsets = positive_counts(conv) - _odd_nibbles_of_filters(conv)
        self._pitch = self._panel * self.raw_type.size

        self.tiling = choose_tiling(
            stage,
            1,
            tile_pixels(scope, stage, self.block, self._pitch),
            lambda tile: 2 * Pairing(tile, self._pairs).count,
        )
        pairing = self._pairing = Pairing(self.tiling.extent, self._pairs)
        patch = self._patch = Patch(scope, conv, source, self.tiling, pairing.extent, I8)
        self._paired = PairedPatch(scope, patch, pairing, self.raw_type)
        self._sums = scope.scratch(2 * pairing.count * self._pitch)
        self._origins = self._paired.origins[:: self._pairs]
        self._pair_size = patch.window.stride[1] * patch.pixel_size * EXPANSION

        order = _order_of_nibbles(conv, across=self._pairs > 1)
        self._step_offsets: list[int] = (order[0] * I16.size).tolist()
        groups = patch.run_offsets()[:, None] * EXPANSION + order[:, 0] * I16.size
        self._reduction = Reduction(scope, groups.reshape(-1), order.shape[1], _MOST_STEPS)
        self._weights = scope.constant("weights", lambda: self._pack_weights(conv, order))

    def gather(self, images: Index, group: Index = 0) -> None:
        self._patch.gather(images, group)
        self._paired.prepare()

    def multiply(self, images: Index, block: Index, channels: int) -> None:
        code = self._scope.code
        weights = self._weights + block * (self._reduction.steps * self._panel)
        with self._reduction.chunks() as chunk, code.loop(0, len(self._origins)) as number:
            self._register_tile(chunk, weights, number, divide_up(channels, self._vector.lanes))

    def raw(self, row: Index, column: Index, channel: int, lanes: int) -> Value:
        pixels, (rows, columns) = self._pairing.pixels().reshape(-1), self._pairing.extent
        places = np.zeros(rows * columns, np.int64)
        places[pixels] = np.arange(len(pixels)) * self._pitch
        sums = self._sums + index_table(self._scope, "places", places, row * columns + column)
        halves = (sums + channel * self.raw_type.size).load(self.raw_type * lanes)
        return self._paired.odds(row, column).broadcast(lanes) - (halves + halves)

    def _pack_weights(self, conv: Convolution, order: Array) -> Array:
        taps = run_bytes(conv)
        runs = np.stack([taps & 15, taps >> 4], axis=-1).reshape(*taps.shape[:2], -1)
        entries = pad_last(runs, order.size, idioms.NO_ENTRY).take(order, axis=2)
        # Even bytes get a vector's first filters and odd bytes its last, as `_Counters` parts them.
        lanes = np.arange(0, len(taps), self.block)[:, None] + np.arange(self._panel)
        lanes = lanes.reshape(-1, 2, self._vector.lanes // 2)
        filters = np.minimum(lanes.transpose(0, 2, 1).reshape(-1), len(taps) - 1)
        return pack_panels(entries.reshape(len(taps), -1)[filters], self._panel)

    def _register_tile(self, chunk: Chunk, weights: Value, number: Index, vectors: int) -> None:
        scope, code, reduction = self._scope, self._scope.code, self._reduction
        inner, tables = self.inner_loop, scope.constant("tables", make_tables)
        origin = self._paired.offsets + index_table(scope, "origins", self._origins, number)
        places = [(pair, column) for column in range(vectors) for pair in range(self._pairs)]
        counters = {place: _Counters(code, self._vector) for place in places}

        if len(self._origins) < _FEW_LAPS:
            reduction.prefetch_next(chunk, weights, self._panel, number, len(self._origins))
        with code.loop(chunk.first, chunk.end) as group:
            offsets = origin + reduction.offset(group)
            panel = weights + group * (reduction.group * self._panel)

            @functools.cache
            def table(at: int, negated: bool) -> Value:
                chosen = tables + (offsets + at).load(I16).to(I64, signed=False)
                return inner.input(chosen + negated * _NEGATED)

            nibbles: dict[Pair, Value] = {}
            for step, at in enumerate(self._step_offsets):
                ws = [(panel + step * self._panel).item(i, self._vector) for i in range(vectors)]
                for pair, column in places:
                    x, w = table(at + pair * self._pair_size, step > 0), ws[column]
                    nibbles[pair, column] = (
                        inner.step(nibbles[pair, column], x, w)
                        if step
                        else idioms.look_up(scope.target, x, w)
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
        reduction.add_to_sums(chunk, self._sums + number * (2 * self._pairs * self._pitch), parts)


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
