"""Stages that go by run-time positions. Each checks a position before any access."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from popcnn.backends.cpu.ir import F32, I64, Index, Value
from popcnn.backends.cpu.kernels.data_movement import (
    Standalone,
    channel_of,
    rank_key,
    replace_least,
)
from popcnn.backends.cpu.kernels.elementwise import PRIMITIVES
from popcnn.backends.cpu.kernels.scope import Access, Pixel, Word
from popcnn.backends.cpu.kernels.stage import StageWriter
from popcnn.backends.rounding import divide_up
from popcnn.graph import operations as ops
from popcnn.graph.operations.indexing import CORNERS
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.tensor import TensorType

_SCATTERED_CHANNELS = 8  # in a tile
LEAST_KEY, GREATEST_KEY = -(2**63), 2**63 - 1


class _Gather(Standalone[ops.Gather]):
    name = "gather"

    def value(self, pixel: Pixel, word: Word) -> Value:
        access, positions = self.access, self.operands[1]

        def fetch(channel: Index, wanted: Word) -> Value:
            result = self.code.variable(0, F32 * wanted.lanes)
            with _when_inside(access.read_one(positions, pixel, channel), self.tensor) as number:
                result.set(
                    access.read(self.operand, _pixel(self.tensor, pixel.image, number), wanted)
                )
            return result.get()

        def fetch_one(lane: Index) -> Value:
            return fetch(word.channel + lane, Word(self.scope, word.channel + lane, 0, 1)).lane(0)

        if access.types[positions].channels == 1:
            return fetch(0, word)
        return self.lane_by_lane(word, F32, fetch_one).load(F32 * word.count).resize(word.lanes)


class _Scatter(Standalone[ops.Scatter]):
    """A tile is a few channels of every pixel, which take their updates in scratch."""

    name = "scatter"

    def write(self) -> tuple[int, int]:
        code, tile, channels = self.code, self.scope.tile, self.tensor.channels
        count, tiles = min(channels, _SCATTERED_CHANNELS), divide_up(channels, _SCATTERED_CHANNELS)
        self._values = self.scope.scratch(math.prod(self.tensor.extent) * count * F32.size)
        self.access.clear_halos(tiles)
        with code.loop(0, self.scope.images) as image:
            with code.when(tile < channels // count):
                self._write_word(image, Word(self.scope, tile * count, 0, count))
            if rest := channels % count:
                with code.when(tile.equals(tiles - 1)):
                    self._write_word(image, Word(self.scope, channels - rest, 0, rest))
        return tiles, 1

    def _write_word(self, image: Index, word: Word) -> None:
        access, (_, positions, updates) = self.access, self.operands
        stored, is_shared = F32 * word.count, access.types[positions].channels == 1
        with _each_pixel(access, self.tensor, image) as (pixel, number):
            start = access.read(self.operand, pixel, word).resize(word.count)
            (self._values + number * stored.size).store(start)
        with (
            _each_pixel(access, access.types[updates], image) as (pixel, _),
            self.code.loop(0, word.count) as lane,
        ):
            position = access.read_one(positions, pixel, 0 if is_shared else word.channel + lane)
            with _when_inside(position, self.tensor) as number:
                target = self._values + (number * word.count + lane) * F32.size
                update = access.read_one(updates, pixel, word.channel + lane)
                if self.operation.reduction != "second":
                    update = PRIMITIVES[self.operation.reduction](target.load(F32 * 1), update)
                target.store(update)
        with _each_pixel(access, self.tensor, image) as (pixel, number):
            result = self._values.item(number, stored).resize(word.lanes)
            access.store({self.stage.values[0]: result}, pixel, word)


class _Suppress(Standalone[ops.Suppress]):
    """A tile is one channel of the scores. Its boxes wait in a heap, whose root is the best."""

    name = "suppress"

    def write(self) -> tuple[int, int]:
        scope, code, count = self.scope, self.code, self.operation.count
        heap = scope.scratch(math.prod(self.tensor.extent) * I64.size)
        kept_boxes = scope.scratch(count * CORNERS * F32.size)
        self.access.clear_halos(self.stage.domain.channels)
        with code.loop(0, scope.images) as image:
            size, taken, kept = self._fill(heap, image), code.variable(0), code.variable(0)
            with code.when(size > 0), code.repeat() as again:
                number = channel_of(heap.item(0) ^ -1)
                replace_least(heap, size, code.value(GREATEST_KEY, I64))
                pixel = _pixel(self.tensor, image, number)
                box = self.access.read(self.operand, pixel, Word(scope, 0, 0, CORNERS))
                with code.when(self._is_clear(box, kept_boxes, kept.get())):
                    (kept_boxes + kept.get() * (CORNERS * F32.size)).store(box.resize(CORNERS))
                    self._store(image, kept.get(), number.to(F32))
                    kept.set(kept.get() + 1)
                taken.set(taken.get() + 1)
                again.set((taken.get() < size) & (kept.get() < count))
            with code.loop(kept.get(), count) as rank:
                self._store(image, rank, code.value(OUTSIDE, F32))
        return self.stage.domain.channels, 1

    def _fill(self, heap: Value, image: Index) -> Value:
        """With the complemented key of each score that is not NaN. It gives their number."""
        code, size = self.code, self.code.variable(0)
        read = partial(self.access.read_one, self.operands[1], channel=self.scope.tile)
        with _each_pixel(self.access, self.tensor, image) as (pixel, _):
            score = read(pixel).lane(0)
            with code.when(score.equals(score)):
                heap.set_item(size.get(), LEAST_KEY)
                size.set(size.get() + 1)
        with _each_pixel(self.access, self.tensor, image) as (pixel, number):
            score = read(pixel).lane(0)
            with code.when(score.equals(score)):
                replace_least(heap, size.get(), rank_key(score, code.value(number, I64)) ^ -1)
        return size.get()

    def _is_clear(self, box: Value, kept_boxes: Value, kept: Value) -> Value:
        code, checked = self.code, self.code.variable(0)
        with code.when(kept > 0), code.repeat() as again:
            other = kept_boxes.item(checked.get(), F32 * CORNERS)
            is_clear = (intersection_over_union(other, box) > self.operation.overlap) ^ 1
            checked.set(is_clear.choose(checked.get() + 1, checked.get()))
            again.set(is_clear & (checked.get() < kept))
        return checked.get().equals(kept)

    def _store(self, image: Index, rank: Index, position: Value) -> None:
        word = Word(self.scope, self.scope.tile, 0, 1)
        values = {self.stage.values[0]: position.broadcast(word.lanes)}
        self.access.store(values, Pixel(image, 0, rank), word)


def intersection_over_union(first: Value, second: Value) -> Value:
    def area(low: Value, high: Value) -> Value:
        sides = PRIMITIVES["at_least"](high - low, 0.0)
        product: Value = sides.lane(0) * sides.lane(1)
        return product

    lows, highs = ([box.shuffle(lanes) for box in (first, second)] for lanes in ((0, 1), (2, 3)))
    shared = area(PRIMITIVES["maximum"](*lows), PRIMITIVES["minimum"](*highs))
    return shared / (area(lows[0], highs[0]) + area(lows[1], highs[1]) - shared)


@contextmanager
def _when_inside(position: Value, tensor: TensorType) -> Iterator[Value]:
    """Runs its body with the number of the pixel, if the position names one."""
    position = position.lane(0)
    with position.code.when((position >= 0.0) & (position < math.prod(tensor.extent))):
        yield position.to(I64)


@contextmanager
def _each_pixel(access: Access, tensor: TensorType, image: Index) -> Iterator[tuple[Pixel, Index]]:
    code, (height, width) = access.scope.code, tensor.extent
    with code.loop(0, height) as y, code.loop(0, width) as x:
        yield Pixel(image, y, x), y * width + x


def _pixel(tensor: TensorType, image: Index, number: Value) -> Pixel:
    return Pixel(image, number // tensor.extent[1], number % tensor.extent[1])


INDEXING_WRITERS: dict[type[ops.Operation], type[StageWriter]] = {
    ops.Gather: _Gather,
    ops.Scatter: _Scatter,
    ops.Suppress: _Suppress,
}
