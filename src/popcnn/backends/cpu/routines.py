"""Rearrangements and the softmax, as sources for the epilogue, which only stores their values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from popcnn.backends.cpu import primitives
from popcnn.backends.cpu.access import Access, Pixel
from popcnn.backends.cpu.elementwise import Word
from popcnn.backends.cpu.epilogue import Source
from popcnn.backends.cpu.ir import F32, I32, Index, Value, minimum
from popcnn.backends.cpu.layouts import LEAST_LANES, WORD, Position, number_type
from popcnn.backends.cpu.products.base import index_table
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.tiling import Tiling
from popcnn.graph.graph import Node
from popcnn.graph.operations import Rearrange
from popcnn.graph.window import Pair

# Entries of one table of offsets, and of all. Making one takes ten times its own memory.
_LARGEST_TABLE, _ALL_TABLES = 2**22, 2**26


class PixelNotes:
    """`size` bytes of scratch for each pixel of the tile, which a first pass fills."""

    def __init__(self, scope: Scope, tiling: Tiling, size: int) -> None:
        self._code, self._size, (self._rows, self._columns) = scope.code, size, tiling.extent
        self._top, self._left = tiling.first_pixel(scope.tile)
        self._start = scope.scratch(tiling.images * self._rows * self._columns * size)

    @contextmanager
    def pixels(self, images: Index, extent: Pair) -> Iterator[Pixel]:
        """Loops over the tile's pixels that lie on a map of this extent."""
        with (
            self._code.loop(0, images) as image,
            self._code.loop(self._top, minimum(self._top + self._rows, extent[0])) as y,
            self._code.loop(self._left, minimum(self._left + self._columns, extent[1])) as x,
        ):
            yield Pixel(image, y, x)

    def of(self, pixel: Pixel) -> Value:
        row = pixel.image + pixel.y - self._top
        return self._start + (row * self._columns + pixel.x - self._left) * self._size


def rearranged(scope: Scope, access: Access, node: Node, operation: Rearrange) -> Source:
    """Each value is fetched from the offset that a table gives, if there is room for one."""
    tensor, result = access.types[node.operands[0]], access.types[node.name]
    place = access.place(node.operands[0])
    layout, (height, width) = place.layout, tensor.extent

    def offset_of(number: Position) -> Position:
        index = layout.index(number // width % height, number % width, width)
        offset: Position = (
            index * layout.pixel_size + number // (height * width) * layout.channel_size
        )
        return offset

    routines = (stage.domain.size for stage in access.plan.stages if stage.standalone)
    has_table = result.size <= _LARGEST_TABLE and sum(routines) <= _ALL_TABLES
    table = offset_of(operation.sources()).reshape(result.channels, -1).T if has_table else None

    def find(pixel: Index, channel: Index) -> Index:
        if table is not None:
            return index_table(scope, "sources", table, pixel * result.channels + channel)
        rest: Index = channel * (result.size // result.channels) + pixel
        number: Index = operation.offset
        for length, stride in zip(operation.lengths[::-1], operation.strides[::-1], strict=True):
            number, rest = rest % length * stride + number, rest // length
        return offset_of(number)

    def source(pixel: Pixel, word: Word) -> dict[str, Value]:
        image, at = access.image(place, pixel.image), pixel.y * result.extent[1] + pixel.x
        lanes = scope.scratch(WORD * layout.element.size)
        with scope.code.loop(0, word.count) as lane:
            value = (image + find(at, word.channel + lane)).load(layout.element)
            (lanes + lane * layout.element.size).store(value)
        values = lanes.load(layout.element * word.lanes)
        return {node.name: values.to(number_type(result), signed=False)}

    return source


def softmax(scope: Scope, access: Access, node: Node, tiling: Tiling, images: Index) -> Source:
    """A first pass over the tile finds each pixel's largest value and its total."""
    code, name, pair = scope.code, node.operands[0], F32 * 2
    tensor, totals = access.types[name], PixelNotes(scope, tiling, pair.size)
    with totals.pixels(images, tensor.extent) as pixel:
        both = softmax_totals(scope, lambda word: access.read(name, pixel, word), tensor.channels)
        totals.of(pixel).store(code.value(0, pair).with_lane(0, both[0]).with_lane(1, both[1]))

    def source(pixel: Pixel, word: Word) -> dict[str, Value]:
        most, total = (totals.of(pixel).item(i, F32).broadcast(word.lanes) for i in (0, 1))
        return {node.name: primitives.exp(access.read(name, pixel, word) - most) / total}

    return source


def softmax_totals(scope: Scope, read: Callable[[Word], Value], count: int) -> tuple[Value, Value]:
    """The largest of `count` values, and the sum of `exp(value - largest)`."""
    code, lanes = scope.code, vector_lanes(scope)

    def vectors() -> Iterator[Value]:
        for word in vector_words(scope, count):
            is_value = code.vector(I32, range(lanes)) < word.count
            yield is_value.choose(read(word).resize(lanes), -np.inf)

    def larger(a: Value, b: Value) -> Value:
        return (a > b).choose(a, b)

    maxima, sums = code.variable(-np.inf, F32 * lanes), code.variable(0, F32 * lanes)
    for vector in vectors():
        maxima.set(larger(vector, maxima.get()))
    most = _across_lanes(maxima.get(), larger)
    for vector in vectors():
        sums.set(sums.get() + primitives.exp(vector - most.broadcast(lanes)))
    return most, _across_lanes(sums.get(), Value.__add__)


def vector_lanes(scope: Scope) -> int:
    return max(scope.target.isa.vector_bytes // F32.size, LEAST_LANES)


def vector_words(scope: Scope, count: int) -> Iterator[Word]:
    """Goes through `count` floats: once in a loop over whole vectors, and once for the rest."""
    for first, lanes in scope.code.pieces(count, vector_lanes(scope)):
        yield Word(scope, first, 0, lanes)


def _across_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while (half := vector.type.lanes // 2) > 0:
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector.lane(0)
