"""3x3 convolution by Winograd's minimal filtering, for float32 and, exactly, for int8.

A *square* of m x m results needs (m + 2)**2 products a channel, where direct convolution needs
9 m**2. With `d` the square's input and `g` a filter (Lavin and Gray, 2016):

    results = A [ sum over channels of (G g G') * (B d B') ] A'

So each of the (m + 2)**2 *positions* is a matrix product of its own:

    patch   --B--> inputs[position][square][channel]  --.
                                                        +--> products --A--> sums
    filters --G--> weights[position][channel][filter] --'

Transformed weights are up to four times as large. Light ones are constants. Heavy ones would come
from main memory, so the kernel transforms them itself, a chunk of channels at a time.

Integers use whole multiples of G, so their results are a multiple of the true sums. Transformed
inputs and weights fit in 16 bits. Products may wrap in 32 bits, as long as that multiple does not.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from popcnn.backends.cpu.ir import I8, Index, Type, Value
from popcnn.backends.cpu.kernels.blocking import Panel, Panels, Tiling, choose_tiling, pack_panels
from popcnn.backends.cpu.kernels.convolution import Chunk, ConvertingPatch, ConvWriter, Reduction
from popcnn.backends.cpu.kernels.microkernels import DirectMicrokernel, RegisterTile
from popcnn.backends.cpu.kernels.scope import Access, Pixel, Scope, Word
from popcnn.backends.cpu.memory import ALIGNMENT, WORD
from popcnn.backends.rounding import divide_up, round_up
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair
from popcnn.plan.convolutions import Convolution

_TAPS = 3
_UNROLLED = 4  # steps
_VECTORS, _MOST_IN_STRIP = 2, 14  # of a register tile
_LEAST_SQUARES, _MOST_SQUARES = 12, 64  # in a tile

# What stays in the second-level cache: a tile's inputs and products, and transformed weights.
_TILE_BYTES, _LIGHT_BYTES, _CHUNK_BYTES = 512 * 1024, 1024 * 1024, 256 * 1024
_EARLY_TAPS = 3  # of the next chunk, which are fetched while this one is transformed

# For a vector at one position, in units of one multiply-add.
_INPUT_COST, _OUTPUT_COST, _LIGHT_COST, _HEAVY_COST = 10, 8, 2, 5


@dataclass(frozen=True)
class Transform:
    """It evaluates polynomials at 0, at each of `points` and its negative, and at infinity."""

    points: tuple[float, ...]
    is_integer: bool

    @property
    def size(self) -> int:
        """The side of a square."""
        return 2 * len(self.points)

    @property
    def span(self) -> int:
        """The side of its input."""
        return self.size + _TAPS - 1

    @functools.cached_property
    def nodes(self) -> Array:
        return np.array([0, *(sign * point for point in self.points for sign in (1, -1))])

    @functools.cached_property
    def denominators(self) -> Array:
        gaps = self.nodes[:, None] - self.nodes + np.eye(len(self.nodes))
        return np.asarray(gaps.prod(axis=1))

    @property
    def multiple(self) -> int:
        """Of the true results, along one axis."""
        return math.lcm(*map(int, self.denominators)) if self.is_integer else 1

    @functools.cached_property
    def g(self) -> Array:
        rows = self.nodes[:, None] ** np.arange(_TAPS) * self.multiple / self.denominators[:, None]
        return np.vstack([rows, np.eye(_TAPS)[-1]])

    def of_filters(self, g: Sequence[Value]) -> list[Value]:
        """Along one axis. A point and its negative share their even and their odd terms."""
        results = [_dot(self.g[0], g)]
        for row in self.g[1:-1:2]:
            even = _dot(row[::2], g[::2])
            results += [_dot([1, sign * row[1]], [even, g[1]]) for sign in (1, -1)]
        return [*results, g[-1]]

    def of_inputs(self, d: Sequence[Value]) -> list[Value]:
        results = [_dot(polyfromroots(self.nodes[1:]), d)]
        for point in self.points:
            row = polyfromroots(self.nodes[self.nodes != point])
            even, odd = _dot(row[::2], d[::2]), _dot(row[1::2] / point, d[1::2])
            results += [_dot([1, sign * point], [even, odd]) for sign in (1, -1)]
        return [*results, _dot(polyfromroots(self.nodes), d)]

    def of_products(self, m: Sequence[Value]) -> list[Value]:
        pairs = list(zip(m[1:-1:2], m[2:-1:2], strict=True))
        folded = [a + b for a, b in pairs], [a - b for a, b in pairs]
        results = []
        for power in range(self.size):
            ends = [power == 0, self.multiple * (power == self.size - 1)]
            factors = [*ends, *(point**power for point in self.points)]
            results.append(_dot(factors, [m[0], m[-1], *folded[power % 2]]))
        return results

    def holds(self, bound: int) -> bool:
        """Whether sums up to `bound` survive. An odd factor divides out even after wrapping."""
        return bound * _power_of_two_in(self.multiple**2) < 2**31

    def divided(self, results: Value, sign: int) -> Value:
        if not self.is_integer:
            return results
        even = _power_of_two_in(self.multiple**2)
        inverse = pow(sign * self.multiple**2 // even, -1, 2**32)
        return (results * inverse).signed_shift(even.bit_length() - 1)


# Points that lie evenly around 1 round less than 1 and 2 do.
_FOR_FLOATS = Transform((1,), False), Transform((0.625, 1.5), False)
_FOR_INTEGERS = Transform((1,), True), Transform((1, 2), True)


def best_transform(
    conv: Convolution, micro: DirectMicrokernel, direct_macs: int
) -> Transform | None:
    """The cheapest, unless a direct microkernel with so many MACs a lane is cheaper."""
    costs = steps_by_method(conv, micro, direct_macs)
    return min(costs, key=costs.__getitem__)


def steps_by_method(
    conv: Convolution, micro: DirectMicrokernel, direct_macs: int
) -> dict[Transform | None, float]:
    """The time of the direct sums, and of each transform that is possible, in steps."""
    window, (filters, height, width, channels) = conv.window, conv.weights.shape
    steps = height * divide_up(width * channels, direct_macs)
    pixels = math.prod(window.output_extent(conv.source_type.extent))
    costs: dict[Transform | None, float] = {
        None: steps * divide_up(filters, micro.vector.lanes) * pixels
    }
    if (window.size, window.stride) != ((_TAPS, _TAPS), (1, 1)) or not conv.is_plain:
        return costs
    if micro.accumulator.is_float:
        usable = list(_FOR_FLOATS)
    else:
        usable = [transform for transform in _FOR_INTEGERS if transform.holds(conv.largest_sum)]
    return costs | {transform: _cost(conv, micro, transform) for transform in usable}


def _cost(conv: Convolution, micro: DirectMicrokernel, transform: Transform) -> float:
    (filters, *_, channels), lanes = conv.weights.shape, micro.vector.lanes
    squares = _squares(conv.window.output_extent(conv.source_type.extent), transform)
    steps, vectors = divide_up(channels, micro.macs), divide_up(filters, lanes)
    each = steps * vectors + _INPUT_COST * divide_up(steps, lanes) + _OUTPUT_COST * vectors
    once = steps * vectors * (_HEAVY_COST if _is_heavy(conv, micro, transform) else _LIGHT_COST)
    return transform.span**2 * (squares * each + once)


class WinogradConv(ConvWriter):
    """Tiles are whole squares, so that no result depends on how threads cut the map."""

    micro: DirectMicrokernel
    pools_first = True

    def __init__(self, access: Access) -> None:
        super().__init__(access)
        scope, conv, micro, filters = self.scope, self.conv, self.micro, self.stage.domain.channels
        transform = best_transform(conv, micro, micro.macs)
        assert transform is not None
        self._transform, self._positions = transform, transform.span**2
        self._is_heavy = _is_heavy(conv, micro, transform)
        self.name += f" winograd {transform.size}x{transform.size}"

        # Heavy int8 weights stay bytes. -128 cannot be negated in one, so the results are.
        has_bytes = self._is_heavy and transform.is_integer
        self._stored = I8 if has_bytes else micro.element
        self._sign = -1 if has_bytes and micro.subtracts else 1
        self._growth = micro.element.size // self._stored.size

        vectors = min(_VECTORS, divide_up(filters, micro.vector.lanes))
        self._panels = Panels(vectors * micro.vector.lanes, 1, filters)
        if self._is_heavy and filters < self.block * scope.threads:
            self.block = WORD
        registers = scope.target.isa.registers - 1 - micro.temporaries
        self._most_in_strip = min(registers // vectors - 1, _MOST_IN_STRIP)
        self._vector = micro.element * (micro.vector.size // micro.element.size)
        self._depth = round_up(conv.source_type.channels * micro.element.size, micro.vector.size)

        steps, pitch = divide_up(conv.source_type.channels, micro.macs), vectors * micro.vector.size
        group = max(n for n in range(1, micro.unrolled(_UNROLLED) + 1) if steps % n == 0)
        offsets = np.arange(steps).reshape(-1, group) * micro.lane.size
        in_chunk = _CHUNK_BYTES // (self._positions * pitch) if self._is_heavy else steps
        self._reduction = Reduction(scope, offsets[:, 0], offsets[0].tolist(), pitch, in_chunk)
        self._weights = scope.constant("weights", self._pack_weights)

        self.tiling = self._choose_tiling()
        rows, columns = (round_up(length, transform.size) for length in self.tiling.extent)
        self._squares, self._columns = _squares((rows, columns), transform), columns
        self._patch = ConvertingPatch(self, (rows, columns), interleaves=True)
        self._chunk_weights = _ByPosition(scope, transform, self._is_heavy * in_chunk, pitch)
        self._inputs = _ByPosition(scope, transform, self._squares, self._depth | ALIGNMENT)
        self._products = _ByPosition(scope, transform, self._squares, pitch)
        self._pitch = self.block * micro.accumulator.size  # of the sums
        self._sums = scope.scratch(rows * columns * self._pitch)

    def prepare(self) -> None:
        code, patch, vector = self.code, self._patch, self._vector
        patch.gather()
        with code.loop(0, self._squares) as square, code.loop(0, self._depth, vector.size) as at:
            y, x = self._corner(square)
            start = patch.start + (y * patch.row_size + x * patch.pixel_size + at)
            source = _Grid(start, self._transform.span, patch.row_size, patch.pixel_size)
            source.transform(vector, self._transform.of_inputs, self._inputs.grid(square, at).store)

    def write_block(self, index: Index, channels: int) -> None:
        first = index * self.block
        for panel in self._panels.covering(self.code, first, channels):
            with self._reduction.chunks() as chunk:
                if self._is_heavy:
                    self._transform_filters(panel, chunk)
                with self.code.loop(0, self._positions) as position:
                    for strip in self._strips():
                        self._register_tile(panel, chunk, position, strip)
            self._transform_products(panel, first)
        super().write_block(index, channels)

    def source(self, pixel: Pixel, word: Word) -> dict[str, Value]:
        (top, left), type = self.tiling.first_pixel(self.scope.tile), self.micro.accumulator
        start = self._sums + ((pixel.y - top) * self._columns + pixel.x - left) * self._pitch
        sums = (start + word.offset * type.size).load(type * word.lanes)
        if self.conv.bias is not None:
            sums += word.floats(self.conv.bias)
        return {self.conv.name: sums}

    def _choose_tiling(self) -> Tiling:
        """Each tile transforms heavy weights again, so threads then get only one task each."""
        domain, transform, most = self.stage.domain, self._transform, _MOST_SQUARES
        work = _squares(domain.extent, transform) * divide_up(domain.channels, self.block)
        tasks = self.scope.threads if self._is_heavy else self.scope.tasks
        if not self._is_heavy:
            most = min(
                most, _TILE_BYTES // (self._positions * (self._depth + self._reduction.pitch))
            )
        most = max(min(most, divide_up(work, tasks)), _LEAST_SQUARES)

        def multiplied(extent: Pair) -> int:
            return max(_squares(extent, transform), _LEAST_SQUARES) * transform.size**2

        pixels = most * transform.size**2
        return choose_tiling(self.stage, 1, pixels, multiplied, multiple=transform.size)

    def _pack_weights(self) -> Array:
        """Heavy ones as (panels, steps, taps, width), and light ones as (panels, positions, ..)."""
        filters, g = self.conv.filters, self._transform.g.astype(np.float32)
        taps = filters.reshape(len(filters), _TAPS**2, -1)
        if not self._is_heavy:
            return pack_panels(self.micro.pack(np.kron(g, g) @ taps), self._panels.width)
        by_tap = self.micro.pack(taps).reshape(len(filters), _TAPS**2, -1)
        panels = pack_panels(by_tap.swapaxes(1, 2).reshape(len(filters), -1), self._panels.width)
        values: Array = np.ascontiguousarray(panels).view(self.micro.element.dtype) * self._sign
        return values.astype(self._stored.dtype)

    def _taps_of(self, panel: Panel, group: Index) -> Value:
        """Where a group's heavy weights start."""
        number = panel.number * self._reduction.groups + group
        return self._weights + number * (_TAPS**2 * self._reduction.group_size // self._growth)

    def _transform_filters(self, panel: Panel, chunk: Chunk) -> None:
        code, pitch = self.code, self._reduction.pitch // self._growth
        vector, size = self._stored * self._vector.lanes, self.micro.lane.size // self._growth
        taps, coming = self._taps_of(panel, chunk.first), self._taps_of(panel, chunk.end)
        with (
            code.loop(0, (chunk.end - chunk.first) * len(self._reduction.offsets)) as step,
            code.loop(0, panel.count * size, vector.size) as at,
        ):
            for tap in range(_EARLY_TAPS):
                (coming + (step * pitch + at) * _EARLY_TAPS + tap * vector.size).prefetch()
            source = _Grid(taps + (step * (_TAPS**2 * pitch) + at), _TAPS, _TAPS * pitch, pitch)
            target = self._chunk_weights.grid(step, at * self._growth)
            source.transform(vector, self._of_filters, target.store)

    def _of_filters(self, taps: Sequence[Value]) -> list[Value]:
        return self._transform.of_filters([tap.to(self.micro.element) for tap in taps])

    def _strips(self) -> Iterator[_Strip]:
        """Of nearly equal lengths. It yields inside the loops that it writes."""
        strips = divide_up(self._squares, self._most_in_strip)
        length, longer = divmod(self._squares, strips)
        if longer:
            with self.code.loop(0, longer) as number:
                yield _Strip(number * (length + 1), length + 1, number, strips)
        with self.code.loop(longer, strips) as number:
            yield _Strip(number * length + longer, length, number, strips)

    def _register_tile(self, panel: Panel, chunk: Chunk, position: Index, strip: _Strip) -> None:
        micro, reduction, size = self.micro, self._reduction, self._reduction.group_size
        # Its steps fetch a share of the next chunk's taps, or of the next position's weights.
        if self._is_heavy:
            weights = self._chunk_weights.row(position, 0) + chunk.first * -size
            tap = size // self._growth
            early = (chunk.end - chunk.first) * (_EARLY_TAPS * tap)
            coming = self._taps_of(panel, chunk.end) + early, (_TAPS**2 - _EARLY_TAPS) * tap
            share = position * strip.total + strip.number, self._positions * strip.total
        else:
            number = panel.number * self._positions + position
            weights = self._weights + number * (reduction.groups * size)
            coming, share = (weights + reduction.groups * size, size), (strip.number, strip.total)

        zeros = [self.code.value(0, micro.sum_type)] * divide_up(panel.count, micro.vector.lanes)
        tile, start = (
            RegisterTile(micro, strip.length, zeros),
            self._inputs.row(position, strip.first),
        )
        origins = [(start, square * self._inputs.pitch) for square in range(strip.length)]
        with reduction.groups_of(chunk, origins, weights) as (group, inputs, group_weights):
            reduction.prefetch(*coming, chunk, group, *share)
            tile.multiply(inputs, reduction.offsets, group_weights, reduction.pitch)
        parts = {
            square * reduction.pitch + column * micro.vector.size: total.get()
            for square, row in enumerate(tile.rows)
            for column, total in enumerate(row)
        }
        reduction.flush(chunk, self._products.row(position, strip.first), parts)

    def _transform_products(self, panel: Panel, block: Index) -> None:
        code, type, transform = self.code, self.micro.sum_type, self._transform
        sums = self._sums + (panel.first - block) * self.micro.accumulator.size
        size = panel.count * self.micro.accumulator.size
        with code.loop(0, self._squares) as square, code.loop(0, size, type.size) as at:
            y, x = self._corner(square)
            start = sums + ((y * self._columns + x) * self._pitch + at)
            target = _Grid(start, transform.size, self._columns * self._pitch, self._pitch)
            self._products.grid(square, at).transform(
                type,
                transform.of_products,
                lambda y, x, value: target.store(y, x, transform.divided(value, self._sign)),
            )

    def _corner(self, square: Index) -> tuple[Index, Index]:
        """A square's first row and column in the tile."""
        size = self._transform.size
        return square // (self._columns // size) * size, square % (self._columns // size) * size


@dataclass(frozen=True)
class _Grid:
    """`side` by `side` vectors in memory, so many bytes apart."""

    start: Value
    side: int
    down: int
    across: int

    def store(self, y: int, x: int, value: Value) -> None:
        (self.start + (y * self.down + x * self.across)).store(value)

    def transform(
        self,
        type: Type,
        along_an_axis: Callable[[Sequence[Value]], list[Value]],
        store: Callable[[int, int, Value], None],
    ) -> None:
        def column(x: int) -> list[Value]:
            offsets = (y * self.down + x * self.across for y in range(self.side))
            return along_an_axis([(self.start + offset).load(type) for offset in offsets])

        for y, row in enumerate(zip(*map(column, range(self.side)), strict=True)):
            for x, value in enumerate(along_an_axis(row)):
                store(y, x, value)


class _ByPosition:
    """Scratch with a matrix for each position. A spare line keeps them apart in the cache."""

    def __init__(self, scope: Scope, transform: Transform, rows: int, pitch: int) -> None:
        self.pitch, self._span = pitch, transform.span
        self._size = round_up(rows * pitch, ALIGNMENT) | ALIGNMENT
        self._start = scope.scratch(self._span**2 * self._size)

    def row(self, position: Index, row: Index) -> Value:
        return self._start + (position * self._size + row * self.pitch)

    def grid(self, row: Index, at: Index) -> _Grid:
        """One vector of a row, at all positions."""
        return _Grid(self.row(0, row) + at, self._span, self._span * self._size, self._size)


class _Strip(NamedTuple):
    """The squares of a register tile."""

    first: Index
    length: int
    number: Index
    total: int  # of strips


def _is_heavy(conv: Convolution, micro: DirectMicrokernel, transform: Transform) -> bool:
    size = conv.weights.size // _TAPS**2 * transform.span**2 * micro.element.size
    return size > _LIGHT_BYTES


def _squares(extent: Pair, transform: Transform) -> int:
    return divide_up(extent[0], transform.size) * divide_up(extent[1], transform.size)


def _dot(factors: Sequence[float] | Array, values: Sequence[Value]) -> Value:
    """It starts with a factor of 1 if there is one, and leaves out those of 0."""
    terms = [(float(factor), x) for factor, x in zip(factors, values, strict=False) if factor]
    (first, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if first == 1 else total * first
    for factor, x in rest:
        if x.type.is_float and abs(factor) != 1:
            total = x.multiply_add(factor, total)
        else:
            term = x if abs(factor) == 1 else x * abs(factor)
            total = total + term if factor > 0 else total - term
    return total


def _power_of_two_in(number: int) -> int:
    return number & -number
