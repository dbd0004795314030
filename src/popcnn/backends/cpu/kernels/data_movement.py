"""Stages that read their operand in an order of their own. Their epilogue only stores."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Generic, TypeVar, cast

import numpy as np

from popcnn.backends.cpu.ir import F32, I8, I32, I64, Index, Type, Value, Variable, maximum, minimum
from popcnn.backends.cpu.kernels.elementwise import PRIMITIVES, exp
from popcnn.backends.cpu.kernels.scope import Access, Pixel, Scope, Word
from popcnn.backends.cpu.kernels.stage import StageWriter
from popcnn.backends.cpu.memory import ALIGNMENT, LEAST_LANES, WORD, Place, Position, number_type
from popcnn.backends.rounding import divide_up
from popcnn.graph import operations as ops
from popcnn.graph.operations.heads import BOX_FIELDS
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.tensor import Array
from popcnn.plan.stage import Stage

# Entries of one table of offsets, and of all. Making one takes ten times its own memory.
_LARGEST_TABLE, _ALL_TABLES = 2**22, 2**26
_COPIED_VALUES = 16 * 1024  # in a tile, at least
_MOST_UNROLLED_TAPS = 4
_SCATTERED = OUTSIDE - 1
_LOW_HALF, _BELOW_ALL_KEYS = 2**32 - 1, -(2**63)
_BOX_LANES = 8  # x, y, width, height, objectness, and three spare

_Operation = TypeVar("_Operation", bound=ops.Operation)


class Standalone(StageWriter, Generic[_Operation]):
    def __init__(self, access: Access) -> None:
        super().__init__(access)
        node = self.stage.standalone
        assert node is not None
        self.operation = cast(_Operation, node.operation)
        self.operands = node.operands
        self.operand, self.tensor = node.operands[0], access.types[node.operands[0]]

    def source(self, pixel: Pixel, word: Word) -> dict[str, Value]:
        return {self.stage.values[0]: self.value(pixel, word)}

    def value(self, pixel: Pixel, word: Word) -> Value:
        """A word of the result."""
        raise NotImplementedError

    def lane_by_lane(self, word: Word, element: Type, value: Callable[[Index], Value]) -> Value:
        """Writes each channel's value to scratch in a loop, and gives where they start."""
        lanes = self.scope.scratch(WORD * element.size)
        with self.code.loop(0, word.count) as lane:
            lanes.set_item(lane, value(lane))
        return lanes

    @contextmanager
    def first_pass(self, size: int) -> Iterator[Pixel]:
        """Loops over the tile's pixels that lie on the map. Each gets `size` bytes of `notes`."""
        code, (rows, columns), (height, width) = self.code, self.tiling.extent, self.tensor.extent
        top, left = self._corner = self.tiling.first_pixel(self.scope.tile)
        self._notes = self.scope.scratch(self.tiling.images * rows * columns * size), size
        with (
            code.loop(0, self.scope.images) as image,
            code.loop(top, minimum(top + rows, height)) as y,
            code.loop(left, minimum(left + columns, width)) as x,
        ):
            yield Pixel(image, y, x)

    def notes(self, pixel: Pixel) -> Value:
        start, size = self._notes
        return start + self.tiling.pixel_number(self._corner, pixel) * size


class _Rearrange(Standalone[ops.Rearrange]):
    """It copies *runs*, which are contiguous at both ends, as a table lists them.

    If there is no room for a table, it works out where each value comes from.
    """

    name = "rearrange"

    def write(self) -> tuple[int, int]:
        access, result = self.access, self.stage.domain
        self._place = access.places[self.operand]
        sizes = (_stored_size(stage) for stage in access.plan.stages if stage.standalone)
        if _stored_size(self.stage) > _LARGEST_TABLE or sum(sizes) > _ALL_TABLES:
            return super().write()
        sources = self._offset_of(self.operation.sources()).reshape(-1, *result.extent)
        tiles = min(divide_up(result.size, _COPIED_VALUES), self.scope.tasks)
        access.clear_halos(tiles)
        for store, (place, part) in zip(self.stage.stores, access.destinations, strict=True):
            own = sources[part.first : part.first + part.count]
            own = own.repeat(part.repeat[0], axis=1).repeat(part.repeat[1], axis=2)
            channel, y, x = np.ix_(*map(np.arange, own.shape))
            layout, width = place.layout, access.types[store.name].extent[1]
            targets = layout.index(y, x, width) * layout.pixel_size
            self._copy(own, place, targets + (channel + part.offset) * layout.channel_size, tiles)
        return tiles, 1

    def _copy(self, sources: Array, place: Place, targets: Array, tiles: int) -> None:
        """Writes a tile's share of the runs. Offsets are in bytes."""
        scope, code, size = self.scope, self.code, place.layout.element.size
        ends = np.column_stack([sources.flat, targets.flat])[np.argsort(targets, axis=None)]
        breaks = np.flatnonzero((np.diff(ends, axis=0) != size).any(axis=1)) + 1
        length = int(np.gcd.reduce(breaks, initial=len(ends)))
        runs = ends[::length]
        first, end = ((scope.tile + side) * len(runs) // tiles for side in (0, 1))
        with code.loop(0, scope.images) as image, code.loop(first, end) as run:
            source, target = (
                scope.tensor(where, image)
                + scope.constant_item(scope.key_of(runs), runs, 2 * run + side)
                for side, where in enumerate((self._place, place))
            )
            for at, count in code.pieces(length * size, ALIGNMENT):
                (target + at).store((source + at).load(I8 * count))

    def value(self, pixel: Pixel, word: Word) -> Value:
        element, result, operation = self._place.layout.element, self.stage.domain, self.operation
        image = self.scope.tensor(self._place, pixel.image)

        def fetch(lane: Index) -> Value:
            rest = (word.channel + lane) * (result.size // result.channels)
            rest += pixel.y * result.extent[1] + pixel.x
            number: Index = operation.offset
            for length, stride in zip(
                operation.lengths[::-1], operation.strides[::-1], strict=True
            ):
                number, rest = rest % length * stride + number, rest // length
            return (image + self._offset_of(number)).load(element)

        values = self.lane_by_lane(word, element, fetch).load(element * word.lanes)
        return values.to(number_type(result), signed=False)

    def _offset_of(self, number: Position) -> Position:
        """In bytes, of the operand's value with this number in C, H, W order."""
        layout, (height, width) = self._place.layout, self.tensor.extent
        start = layout.index(number // width % height, number % width, width) * layout.pixel_size
        offset: Position = start + number // (height * width) * layout.channel_size
        return offset


def _stored_size(stage: Stage) -> int:
    repeats = (math.prod(store.part.repeat) if store.part else 1 for store in stage.stores)
    return stage.domain.size * sum(repeats)


class _Resample(Standalone[ops.Resample]):
    """Pads, gathers and linear resizes: each result comes from the positions that its row names."""

    name = "resample"

    def value(self, pixel: Pixel, word: Word) -> Value:
        shape, axis, results = self.tensor.shape, self.operation.axis, len(self.operation.positions)

        def read(y: Index, x: Index) -> Value:
            return self.access.read(self.operand, Pixel(pixel.image, y, x), word)

        if axis == 0:
            return self._along_channels(pixel, word)
        if axis == len(shape) - 1:
            return self._mix(pixel.x, lambda at: read(pixel.y, at))
        # All the middle axes count as rows: this one lies between outer and inner ones.
        inner = math.prod(shape[axis + 1 : -1])
        line, within = pixel.y // inner, pixel.y % inner
        outer, row = (line // results, line % results) if axis > 1 else (0, line)
        first = outer * (shape[axis] * inner) + within
        return self._mix(row, lambda at: read(first + at * inner, pixel.x))

    def _along_channels(self, pixel: Pixel, word: Word) -> Value:
        """Lane by lane, unless the word is a plain copy of neighbouring channels or of `fill`."""
        code, access, result = self.code, self.access, self.code.variable(0, F32 * word.lanes)

        def mix(lane: Index) -> Value:
            return self._mix(word.channel + lane, partial(access.read_one, self.operand, pixel))

        number = word.channel // self.scope.word
        start = self.scope.constant_item("starts", self._starts_of_words(), number)
        with code.when(start.equals(_SCATTERED)):
            result.set(self.lane_by_lane(word, F32, mix).load(F32 * word.count).resize(word.lanes))
        with code.when(start.equals(OUTSIDE)):
            result.set(self.operation.fill)
        with code.when(start > OUTSIDE):
            result.set(access.read(self.operand, pixel, Word(self.scope, start, 0, word.count)))
        return result.get()

    def _mix(self, row: Index, read: Callable[[Index], Value]) -> Value:
        """One row's result, from the vectors that `read` gives for positions."""
        scope, positions, weights = self.scope, self.operation.positions, self.operation.weights
        taps, fill = positions.shape[1], self.operation.fill

        def term(tap: Index) -> Value:
            position = scope.constant_item("positions", positions, row * taps + tap)
            if positions.min() == OUTSIDE:
                value = (position > OUTSIDE).choose(read(maximum(position, 0)), fill)
            else:
                value = read(position)
            if weights is None:
                return value
            weight = scope.constant("weights", lambda: weights).item(row * taps + tap, F32)
            return value * weight.broadcast(value.type.lanes)

        join, total = PRIMITIVES["maximum" if weights is None else "add"], Variable(term(0))
        if taps > _MOST_UNROLLED_TAPS:
            with self.code.loop(1, taps) as tap:
                total.set(join(total.get(), term(tap)))
        else:
            for tap in range(1, taps):
                total.set(join(total.get(), term(tap)))
        return total.get()

    def _starts_of_words(self) -> Array:
        """For each word of results, the first position that it copies, OUTSIDE or _SCATTERED."""
        size = self.scope.word
        firsts = np.arange(0, len(self.operation.positions), size)
        if self.operation.weights is not None or self.operation.positions.shape[1] > 1:
            return np.full_like(firsts, _SCATTERED)
        positions = self.operation.positions[:, 0]
        starts, (word, lane) = positions[firsts], np.divmod(np.arange(len(positions)), size)
        in_order = positions == np.where(starts[word] == OUTSIDE, OUTSIDE, starts[word] + lane)
        return np.where(np.logical_and.reduceat(in_order, firsts), starts, _SCATTERED)


class _TopK(Standalone[ops.TopK]):
    """A first pass ranks each pixel's channels in a heap.

    A channel's key is its value, as an integer of the same order, above the complement of its
    number. So no two keys are equal, and of equal values the first channel wins.
    """

    name = "topk"
    shares_blocks = False  # or each thread would rank the tile again

    def prepare(self) -> None:
        code, count = self.code, self.operation.count
        with self.first_pass(count * I64.size) as pixel:
            heap = self.notes(pixel)
            with code.loop(0, count) as rank:
                heap.set_item(rank, _BELOW_ALL_KEYS)
            with code.loop(0, self.tensor.channels) as channel:
                value = self.access.read_one(self.operand, pixel, channel).lane(0)
                key = rank_key(value, code.value(channel, I64))
                with code.when(key > heap.item(0)):
                    replace_least(heap, count, key)
            with code.loop(1, count) as done:  # a heap sort, which leaves the largest first
                left = count - done
                least = heap.item(0)
                replace_least(heap, left, heap.item(left))
                heap.set_item(left, least)

    def value(self, pixel: Pixel, word: Word) -> Value:
        element = number_type(self.stage.domain)

        def ranked(lane: Index) -> Value:
            channel = channel_of(self.notes(pixel).item(word.channel + lane))
            if self.operation.numbers:
                return channel.to(element)
            return self.access.read_one(self.operand, pixel, channel)

        lanes = self.lane_by_lane(word, element, ranked)
        return lanes.load(element * word.count).resize(word.lanes)


def rank_key(x: Value, channel: Value) -> Value:
    bits = x.equals(x).choose(x, -np.inf).view(I32)
    size = bits & 2**31 - 1
    return ((bits < 0).choose(0 - size, size).to(I64) << 32) | (channel ^ _LOW_HALF)


def channel_of(key: Value) -> Value:
    return (key & _LOW_HALF) ^ _LOW_HALF


def replace_least(heap: Value, count: Index, key: Value) -> None:
    """In a binary heap whose root is its least key."""
    code = heap.code
    hole = code.variable(0)
    with code.repeat() as again:
        again.set(0)
        left = hole.get() * 2 + 1
        with code.when(left < count):
            right = (left + 1).minimum(count - 1)
            child = (heap.item(right) < heap.item(left)).choose(right, left)
            with code.when(heap.item(child) < key):
                (heap + hole.get() * I64.size).store(heap.item(child))
                hole.set(child)
                again.set(1)
    heap.set_item(hole.get(), key)


class _Softmax(Standalone[ops.Softmax]):
    """A first pass finds each pixel's largest value and its total."""

    name = "softmax"

    def prepare(self) -> None:
        pair = F32 * 2
        with self.first_pass(pair.size) as pixel:
            read = partial(self.access.read, self.operand, pixel)
            most, total = _softmax_totals(self.scope, read, self.tensor.channels)
            self.notes(pixel).store(self.code.value(0, pair).with_lane(0, most).with_lane(1, total))

    def value(self, pixel: Pixel, word: Word) -> Value:
        most, total = (self.notes(pixel).item(i, F32).broadcast(word.lanes) for i in (0, 1))
        return exp(self.access.read(self.operand, pixel, word) - most) / total


def _softmax_totals(scope: Scope, read: Callable[[Word], Value], count: int) -> tuple[Value, Value]:
    """The largest of `count` values, and the sum of `exp(value - largest)`."""
    code, lanes = scope.code, _vector_lanes(scope)

    def vectors() -> Iterator[Value]:
        for word in _vector_words(scope, count):
            is_value = code.vector(I32, range(lanes)) < word.count
            yield is_value.choose(read(word).resize(lanes), -np.inf)

    maxima, sums = code.variable(-np.inf, F32 * lanes), code.variable(0, F32 * lanes)
    for vector in vectors():
        maxima.set(vector.maximum(maxima.get()))
    most = _across_lanes(maxima.get(), Value.maximum)
    for vector in vectors():
        sums.set(sums.get() + exp(vector - most.broadcast(lanes)))
    return most, _across_lanes(sums.get(), Value.__add__)


def _vector_lanes(scope: Scope) -> int:
    return max(scope.target.isa.vector_bytes // F32.size, LEAST_LANES)


def _vector_words(scope: Scope, count: int) -> Iterator[Word]:
    """Goes through `count` floats: once in a loop over whole vectors, and once for the rest."""
    for first, lanes in scope.code.pieces(count, _vector_lanes(scope)):
        yield Word(scope, first, 0, lanes)


def _across_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while (half := vector.type.lanes // 2) > 0:
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector.lane(0)


class _DecodeBoxes(Standalone[ops.DecodeBoxes]):
    """Decodes a YOLO head, in loops of its own. A tile is one row of the map.

    A box's fields lie side by side before and after, so they fill the lanes.
    """

    name = "boxes"

    def write(self) -> tuple[int, int]:
        scope, code = self.scope, self.code
        self._rows, self._columns, self._anchors, self._fields = self.stage.domain.shape
        with code.loop(0, self._columns) as column, code.loop(0, self._anchors) as anchor:
            pixel, first = Pixel(0, scope.tile, column), anchor * self._fields
            box = (column * self._anchors + anchor) * self._fields
            raw = self.access.read(self.operand, pixel, Word(scope, first, 0, BOX_FIELDS))
            self._store(box, BOX_FIELDS, self._geometry(raw, pixel, anchor))
            self._write_scores(pixel, first + BOX_FIELDS, box + BOX_FIELDS)
        return self._rows, 1

    def _geometry(self, raw: Value, pixel: Pixel, anchor: Index) -> Value:
        code, head = self.code, self.operation
        is_size = (code.vector(I32, range(_BOX_LANES)) >> 1).equals(1)
        if head.squared:
            fields = is_size.choose((raw + raw) * (raw + raw), raw)
        else:
            powers = exp(is_size.choose(raw, 0.0 - raw))
            fields = is_size.choose(powers, 1.0 / (powers + 1.0))

        # Each field is `(field * scale + shift + cell) / cells`.
        terms = np.zeros((self._anchors, 3, _BOX_LANES), np.float32)
        scales, shifts, cells = terms.transpose(1, 0, 2)
        scales[:], cells[:] = 1, 1
        scales[:, :2], scales[:, 2:4] = head.scale_xy, head.anchors
        shifts[:, :2], cells[:, :2] = (1 - head.scale_xy) / 2, (self._columns, self._rows)
        table = self.scope.constant("terms", lambda: terms)
        scale, shift, count = (table.item(anchor * 3 + i, raw.type) for i in range(3))
        cell = code.value(0, raw.type)
        for lane, position in enumerate((pixel.x, pixel.y)):
            cell = cell.with_lane(lane, code.value(position, I64).to(F32))
        return (fields * scale + shift + cell) / count

    def _write_scores(self, pixel: Pixel, first: Index, target: Index) -> None:
        kind, classes = self.operation.class_scores, self._fields - BOX_FIELDS

        def read(word: Word) -> Value:
            return self.access.read(self.operand, pixel, replace(word, first=first + word.first))

        totals = _softmax_totals(self.scope, read, classes) if kind == "softmax" else None
        for word in _vector_words(self.scope, classes):
            scores = read(word)
            if totals is not None:
                most, total = (value.broadcast(word.lanes) for value in totals)
                scores = exp(scores - most) / total
            elif kind == "sigmoid":
                scores = 1.0 / (exp(0.0 - scores) + 1.0)
            self._store(target + word.first, word.count, scores)

    def _store(self, index: Index, count: int, values: Value) -> None:
        """A row is a channel of the result, whose tensors are all in C, H, W order."""
        row = self.scope.tile
        for place, part in self.access.destinations:
            with self.code.when((row >= part.first) & (row < part.first + part.count)):
                image, channel = self.scope.tensor(place, 0), row + (part.offset - part.first)
                place.layout.address(image, index, channel).store(values.resize(count))


STANDALONE_WRITERS: dict[type[ops.Operation], type[StageWriter]] = {
    ops.Rearrange: _Rearrange,
    ops.Resample: _Resample,
    ops.TopK: _TopK,
    ops.Softmax: _Softmax,
    ops.DecodeBoxes: _DecodeBoxes,
}
