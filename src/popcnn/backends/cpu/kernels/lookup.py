"""Binary convolution by lookup: a byte shuffle multiplies a few bits of two pixels by many filters.

A pixel's bits are cut into *digits*: of four bits, or of six where a shuffle can index 64 bytes. A
digit `a` of input and a digit `w` of weights differ in `popcount(a ^ w)` bits. That count has the
parity of `odd(a) + odd(w)`, where `odd` is a digit's own parity, so

    popcount(a ^ w) = 2 half(a, w) - odd(a) + odd(w)        with half(a, w) from 0 to 2, or to 3.

Only `half` depends on both, so only it is looked up. The sum of `odd(w)` is a constant for each
filter, and that of `odd(a)` is counted once for each pixel.

The digits of two pixels give a table, and the filters' digits, one in each byte of a vector, are
the indices:

    table[w] = half(a_first, w) + 16 half(a_second, w)

Seven results add up before a nibble can overflow, or five. They are then flushed into `_Counters`.
"""

from __future__ import annotations

import functools
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from popcnn.backends.cpu.ir import I8, I16, I32, I64, Function, Index, Type, Value
from popcnn.backends.cpu.kernels.binary import BinaryConv
from popcnn.backends.cpu.kernels.blocking import pack_panels
from popcnn.backends.cpu.kernels.convolution import Chunk, Patch, Reduction, WindowSums
from popcnn.backends.cpu.kernels.microkernels import NibbleLookup, run_taps
from popcnn.backends.cpu.kernels.scope import Access
from popcnn.backends.cpu.memory import ALIGNMENT, WORD, aligned_copy
from popcnn.backends.cpu.target import NO_ENTRY
from popcnn.backends.rounding import divide_up, even_share, pad_last, round_up
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair
from popcnn.plan.raw_sums import positive_counts

_FEW_TILES = 32  # with fewer register tiles to a chunk, the wait for its weights is worth hiding
_OVERREAD = 4  # bytes of the patch that a run's last group may reach past it
_SCALE = 8  # an entry counts so many bytes: the most by which x86 scales an index


class LookupConv(BinaryConv):
    """A register tile is some neighbouring pairs of pixels by some vectors of filters.

    The pairs' windows overlap, so they share most of their tables. Scratch has an *entry* for each
    digit of each pair of the patch's pixels, which says where its table starts.
    """

    micro: NibbleLookup

    def __init__(self, access: Access) -> None:
        super().__init__(access)
        scope, conv, domain, micro = self.scope, self.conv, self.stage.domain, self.micro
        lanes = micro.vector.lanes
        most, cells = self.register_tile()
        self.block = even_share(divide_up(domain.channels, lanes), most) * lanes
        if self.block < domain.channels:  # the next block must start a word
            self.block = round_up(self.block, WORD)
        if conv.groups > 1:
            self.block = self.block_in_a_group(most * lanes)
        vectors = divide_up(self.block, lanes)
        self._panel, self.pairs = vectors * lanes, even_share(domain.extent[1], cells // vectors)
        self._total = I16 if conv.fan_in < 2**14 else I32
        self._pitch = self._panel * self._total.size  # of the sums
        digits = _as_digits(conv.weights.tap_bytes(), micro.digit_bits)
        self.largest_half = micro.digit_bits // 2
        self.depth: int = digits.shape[-1]  # digits in a pixel
        odds = (np.bitwise_count(digits) & 1).sum(axis=(1, 2, 3), dtype=np.int64)
        self.raw_offsets = positive_counts(conv) - odds
        self.tiling = self.choose_tiling(self._pitch, lambda x: 2 * Pairing(x, self.pairs).count)

        pairing = self._pairing = Pairing(self.tiling.extent, self.pairs)
        patch = self.patch = Patch(self, pairing.extent, conv.groups)
        self._odds = WindowSums(scope, patch, self._total)
        self._sums = scope.scratch(2 * pairing.count * self._pitch)
        self._lay_out_entries()
        places, weights = self.order(digits)
        starts, offsets = places[:, 0] * I16.size, (places[0] * I16.size).tolist()
        self._reduction = Reduction(scope, starts, offsets, self._panel, 255 // self.largest_half)
        self._weights = scope.constant("weights", lambda: self._pack_weights(weights))

    @abstractmethod
    def register_tile(self) -> Pair:
        """The most vectors, and the most *cells*: pairs times vectors."""

    @abstractmethod
    def interleaved(self, steps: range, cells: list[Pair]) -> list[tuple[int, Pair]]:
        """The order in which cells take their steps."""

    @abstractmethod
    def order(self, digits: Array) -> tuple[Array, Array]:
        """Each step's entry from a window's first, as (groups, steps); and (filters, steps)."""

    @abstractmethod
    def write_entries(self, first: Value, second: Value, pixels: int, entries: Value) -> None:
        """For so many pixels of the patch from `first` on, paired with those from `second` on."""

    def _table(self, entry: Value) -> Value:
        start = self.scope.shared(tables(self.micro.digit_bits))
        return self.micro.load_input(start + entry.load(I16).to(I64, signed=False) * _SCALE)

    def gather(self, group: Index) -> None:
        super().gather(group)
        for start, partner, pixels, entries in self._stretches:
            first, second = (self.patch.start + n * self.patch.pixel_size for n in (start, partner))
            self.write_entries(first, second, pixels, self._entries + entries)
        self._odds.count(self._odd_digits)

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
        return self._odds.in_window(row, column).broadcast(lanes) - (half + half)

    def _odd_digits(self, pixel: Value) -> Value:
        """How many of its digits have odd parity."""
        size, bits = self.patch.pixel_size, self.micro.digit_bits
        # The bytes that hold whole digits.
        in_a_word = I64.size if I64.bits % bits == 0 or size <= I64.size else bits
        lowest = sum(1 << bit for bit in range(0, 8 * in_a_word, bits))
        total = self.code.variable(0)
        for byte, count in self.code.pieces(size, in_a_word):
            word = (pixel + byte).load(I64) & (1 << 8 * count) - 1
            word ^= word >> bits // 2
            parities = functools.reduce(Value.__xor__, (word >> n for n in range(bits // 2)))
            total.set(total.get() + (parities & lowest).apply("ctpop"))
        return total.get()

    def _lay_out_entries(self) -> None:
        """Pairs that lie equally far apart share a stretch of entries."""
        patch, pairing, size = self.patch, self._pairing, self.depth * I16.size
        (height, width), corners = patch.window.span, patch.origins() // patch.pixel_size
        self._stretches: list[tuple[int, int, int, int]] = []  # start, partner, pixels, entries
        origins, used = [], 0
        for pairs in np.split(corners[pairing.pixels()], [pairing.count - pairing.in_odd_row]):
            if len(pairs):
                start, partner = pairs[0].tolist()
                pixels = int(pairs[-1, 0]) - start + (height - 1) * patch.columns + width
                self._stretches.append((start, partner, pixels, used))
                origins.append((pairs[:: self.pairs, 0] - start) * size + used)
                used += self.room_for(pixels)
        self._origins = np.concatenate(origins)  # of each register tile
        self._entries = self.scope.scratch(used)

    def room_for(self, pixels: int) -> int:
        """The bytes that `write_entries` fills."""
        return pixels * self.depth * I16.size + ALIGNMENT

    def _pack_weights(self, weights: Array) -> Array:
        # Even bytes get a vector's first filters and odd bytes its last, as `_Counters` parts them.
        lanes = np.arange(0, len(weights), self.block)[:, None] + np.arange(self._panel)
        lanes = lanes.reshape(-1, 2, self.micro.vector.lanes // 2)
        filters = np.minimum(lanes.transpose(0, 2, 1).reshape(-1), len(weights) - 1)
        return pack_panels(weights[filters], self._panel)

    def _register_tile(self, chunk: Chunk, panel: Value, number: Index, vectors: int) -> None:
        scope, micro, reduction = self.scope, self.micro, self._reduction
        origin = self._entries + scope.constant_item("origins", self._origins, number)
        apart = self.patch.window.stride[1] * self.depth * I16.size  # pairs
        cells = [(pair, column) for column in range(vectors) for pair in range(self.pairs)]
        counters = {cell: _Counters(self.code, micro.vector) for cell in cells}
        in_a_nibble = even_share(len(reduction.offsets), 15 // self.largest_half)

        with reduction.groups_of(chunk, [(origin, 0)], panel) as (group, [(entries, _)], weights):
            if len(self._origins) < _FEW_TILES:
                reduction.prefetch_next(chunk, group, panel, number, len(self._origins))
            table = functools.cache(lambda at: self._table(entries + at))
            weight = functools.cache(lambda at: (weights + at).load(micro.vector))
            for first in range(0, len(reduction.offsets), in_a_nibble):
                steps = range(len(reduction.offsets))[first : first + in_a_nibble]
                nibbles = dict.fromkeys(cells, self.code.value(0, micro.vector))
                for step, cell in self.interleaved(steps, cells):
                    x = table(reduction.offsets[step] + cell[0] * apart)
                    w = weight(step * self._panel + cell[1] * micro.vector.size)
                    # Nothing carries. LLVM would reorder adds of one width until registers ran out.
                    lane, found = I16 if step % 2 else I32, scope.target.look_up(x, w)
                    nibbles[cell] = nibbles[cell].as_lanes(lane) + found.as_lanes(lane)
                    if step == steps[-1]:
                        counters[cell].add(nibbles[cell].as_lanes(I8))

        parts = {}
        for (pair, column), counter in counters.items():
            for side, totals in enumerate(counter.totals()):
                for part, total in enumerate(totals):
                    wide = total.to(self._total, signed=False)
                    at = (2 * pair + side) * self._pitch + (2 * column + part) * wide.type.size
                    parts[at] = wide
        reduction.flush(chunk, self._sums + number * (2 * self.pairs * self._pitch), parts)


class NibbleConv(LookupConv):
    """Digits of four bits."""

    def register_tile(self) -> Pair:
        return 4, 4  # with one pair, weights are memory operands

    def interleaved(self, steps: range, cells: list[Pair]) -> list[tuple[int, Pair]]:
        return [(step, cell) for step in steps for cell in cells]

    def order(self, digits: Array) -> tuple[Array, Array]:
        """Groups lie within a run of the window, and the last may pass its end."""
        columns, longest = run_taps(self.conv.window), 15 // self.largest_half
        steps = columns * self.depth
        if self.pairs > 1 and 3 <= columns <= longest:  # across the columns, which pairs share
            by_depth = np.arange(steps).reshape(columns, self.depth).T
            order = by_depth.reshape(-1, longest // columns * columns)
        else:  # a group costs about as much as one step more
            group = min(range(1, longest + 1), key=lambda n: divide_up(steps, n) * (n + 1))
            order = np.arange(round_up(steps, group)).reshape(-1, group)
        runs = self.patch.run_offsets() // self.patch.pixel_size * self.depth
        weights = pad_last(digits.reshape(len(digits), -1, steps), order.size, NO_ENTRY)
        places = (runs[:, None, None] + order).reshape(-1, order.shape[1])
        return places, weights.take(order, axis=2).reshape(len(digits), -1)

    def room_for(self, pixels: int) -> int:
        return round_up(pixels * self.patch.pixel_size + _OVERREAD, ALIGNMENT) * 2 * I16.size

    def write_entries(self, first: Value, second: Value, pixels: int, entries: Value) -> None:
        vector, expansion = self.micro.vector, 2 * I16.size
        with self.code.loop(0, self.room_for(pixels) // expansion, vector.size) as byte:
            a, b = ((bits + byte).load(vector) for bits in (first, second))
            low, high = (a & 0x0F) | (b << 4), (a >> 4) | (b & 0xF0)
            both = low.shuffle(
                (i // 2 + i % 2 * vector.lanes for i in range(2 * vector.lanes)), high
            )
            (entries + byte * expansion).store(
                both.to(I16, signed=False) * (self.micro.table.size // _SCALE)
            )


class SextetConv(LookupConv):
    """Digits of six bits. Their 4,096 tables come from the second-level cache."""

    def register_tile(self) -> Pair:
        """The first that leaves the fewest spare pairs at the end of a row."""
        width, shapes = self.stage.domain.extent[1], [(2, 8), (1, 7), (1, 8)]
        if self.stage.domain.channels <= self.micro.vector.lanes:
            del shapes[0]
        return min(shapes, key=lambda x: round_up(width, even_share(width, x[1] // x[0])))

    def interleaved(self, steps: range, cells: list[Pair]) -> list[tuple[int, Pair]]:
        """Cell by cell, or eight would not fit in the registers."""
        return [(step, cell) for cell in cells for step in steps]

    def order(self, digits: Array) -> tuple[Array, Array]:
        """A group is one digit of each tap."""
        (rows, columns), (down, across) = np.indices(digits.shape[1:3]), self.conv.window.dilation
        taps = (rows * down * self.patch.columns + columns * across).reshape(-1)
        places = np.arange(self.depth)[:, None] + taps * self.depth
        return places, digits.transpose(0, 3, 1, 2).reshape(len(digits), -1)

    def write_entries(self, first: Value, second: Value, pixels: int, entries: Value) -> None:
        bits, size, lanes = (
            self.micro.digit_bits,
            self.patch.pixel_size,
            self.micro.vector.lanes // 2,
        )
        with self.code.loop(0, pixels) as pixel:
            for byte, count in self.code.pieces(size, lanes * bits // 8):
                a, b = (
                    self._digits(start + (pixel * size + byte), count) for start in (first, second)
                )
                target = entries + (pixel * self.depth + byte * 8 // bits) * I16.size
                target.store((a + (b << bits)) * (self.micro.table.size // _SCALE))

    def _digits(self, start: Value, count: int) -> Value:
        """Those of `count` bytes, in 16-bit lanes. Other lanes are 0."""
        bits, vector = self.micro.digit_bits, self.micro.vector
        firsts = range(0, vector.size // 2 * bits, bits)
        shorts = start.load(vector).shuffle(bit // 8 + side for bit in firsts for side in (0, 1))
        shifts = self.code.vector(I16, (bit % 8 for bit in firsts))
        masks = self.code.vector(
            I16, (2 ** min(max(8 * count - bit, 0), bits) - 1 for bit in firsts)
        )
        return shorts.as_lanes(I16) >> shifts & masks


@functools.cache
def tables(bits: int) -> Array:
    """Indexed [a_second, a_first, w]. All stages share them, and so keep them in cache."""
    return aligned_copy(halves(bits) + 16 * halves(bits)[:, None])


def halves(bits: int) -> Array:
    """`half(a, w)` for digits of so many bits."""
    a, w = np.indices((2**bits, 2**bits))
    odd_a, odd_w = np.bitwise_count(a) % 2, np.bitwise_count(w) % 2
    table: Array = (np.bitwise_count(a ^ w) + odd_a - odd_w) // 2
    return table


def _as_digits(packed: Array, bits: int) -> Array:
    """Cuts the last axis of packed bits into digits."""
    starts = np.arange(0, 8 * packed.shape[-1], bits)
    ahead = np.concatenate([packed, np.zeros_like(packed[..., :1])], axis=-1)
    low, high = ahead.take(starts // 8, axis=-1), ahead.take(starts // 8 + 1, axis=-1)
    shifts = (starts % 8).astype(np.uint8)
    digits: Array = (low >> shifts | high << 8 - shifts) & 2**bits - 1
    return digits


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
