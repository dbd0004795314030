"""`Resample` as a source for the epilogue: each result from the positions that its row names."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from popcnn.backends.cpu.access import Access, Pixel
from popcnn.backends.cpu.elementwise import Word
from popcnn.backends.cpu.epilogue import Source
from popcnn.backends.cpu.ir import F32, Index, Value, maximum
from popcnn.backends.cpu.layouts import WORD
from popcnn.backends.cpu.primitives import PRIMITIVES
from popcnn.backends.cpu.products.base import index_table
from popcnn.backends.cpu.scope import Scope
from popcnn.graph.graph import Node
from popcnn.graph.operations.movement import OUTSIDE, Resample
from popcnn.graph.tensor import Array

_MOST_UNROLLED_TAPS = 4
_SCATTERED = OUTSIDE - 1


def resampled(scope: Scope, access: Access, node: Node, operation: Resample) -> Source:
    code, name, (results, taps) = scope.code, node.operands[0], operation.positions.shape
    shape, axis = access.types[name].shape, operation.axis
    positions, weights = operation.positions, operation.weights

    def mix(row: Index, read: Callable[[Index], Value]) -> Value:
        """One row's result, from the vectors that `read` gives for positions."""

        def term(tap: Index) -> Value:
            position = index_table(scope, "positions", positions, row * taps + tap)
            if positions.min() == OUTSIDE:
                value = (position > OUTSIDE).choose(read(maximum(position, 0)), operation.fill)
            else:
                value = read(position)
            if weights is None:
                return value
            weight = scope.constant("weights", lambda: weights).item(row * taps + tap, F32)
            return value * weight.broadcast(value.type.lanes)

        join, first = PRIMITIVES["maximum" if weights is None else "add"], term(0)
        total = code.variable(first, first.type)
        if taps > _MOST_UNROLLED_TAPS:
            with code.loop(1, taps) as tap:
                total.set(join(total.get(), term(tap)))
        else:
            for tap in range(1, taps):
                total.set(join(total.get(), term(tap)))
        return total.get()

    def of_channels(pixel: Pixel, word: Word) -> Value:
        """Lane by lane, unless the word is a plain copy of neighbouring channels or of `fill`."""
        lanes, result = scope.scratch(WORD * F32.size), code.variable(0, F32 * word.lanes)
        start = index_table(scope, "starts", _starts_of_words(operation), word.channel // WORD)
        with code.when(start.equals(_SCATTERED)):
            with code.loop(0, word.count) as lane:
                value = mix(word.channel + lane, lambda at: access.read_one(name, pixel, at))
                (lanes + lane * F32.size).store(value)
            result.set(lanes.load(F32 * word.count).resize(word.lanes))
        with code.when(start.equals(OUTSIDE)):
            result.set(operation.fill)
        with code.when(start > OUTSIDE):
            result.set(access.read(name, pixel, Word(scope, start, 0, word.count)))
        return result.get()

    def of_columns(pixel: Pixel, word: Word) -> Value:
        return mix(pixel.x, lambda at: access.read(name, Pixel(pixel.image, pixel.y, at), word))

    def of_rows(pixel: Pixel, word: Word) -> Value:
        """All the middle axes count as rows: this one lies between outer and inner ones."""
        inner = math.prod(shape[axis + 1 : -1])
        line, within = pixel.y // inner, pixel.y % inner
        outer, row = (line // results, line % results) if axis > 1 else (0, line)
        first = outer * (shape[axis] * inner) + within
        return mix(
            row, lambda at: access.read(name, Pixel(pixel.image, first + at * inner, pixel.x), word)
        )

    compute = of_channels if axis == 0 else of_columns if axis == len(shape) - 1 else of_rows
    return lambda pixel, word: {node.name: compute(pixel, word)}


def _starts_of_words(operation: Resample) -> Array:
    """For each word of results, the first position that it copies, `OUTSIDE` or `_SCATTERED`."""
    firsts = np.arange(0, len(operation.positions), WORD)
    if operation.weights is not None or operation.positions.shape[1] > 1:
        return np.full_like(firsts, _SCATTERED)
    positions = operation.positions[:, 0]
    starts, (word, lane) = positions[firsts], np.divmod(np.arange(len(positions)), WORD)
    in_order = positions == np.where(starts[word] == OUTSIDE, OUTSIDE, starts[word] + lane)
    return np.where(np.logical_and.reduceat(in_order, firsts), starts, _SCATTERED)
