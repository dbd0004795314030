"""The loops that every stage has, and the one epilogue generator.

    prepare the tile                    gather its input, or make a first pass over it
    for each block of channels:
        compute the block's values      a convolution's sums, say
        for each pool window:
            for each of its pixels:     source -> element-wise operations -> stores
            store the pools' results

A subclass supplies the first steps. `StageWriter` itself is a stage that only reads memory.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from popcnn.backends.cpu.ir import F32, I32, I64, Index, Value, integer, maximum, minimum
from popcnn.backends.cpu.kernels.blocking import Tiling, choose_tiling
from popcnn.backends.cpu.kernels.elementwise import Step, compute
from popcnn.backends.cpu.kernels.scope import Access, Pixel, Word
from popcnn.backends.cpu.memory import WORD, number_type
from popcnn.graph import operations as ops
from popcnn.graph.monotone import never_falls
from popcnn.graph.tensor import BINARY, FLOAT32, LARGEST_INTEGER, TensorType
from popcnn.plan.stage import Stage

_BLOCK = 64  # channels
_TILE_PIXELS = 256  # for a stage with no convolution


class StageWriter:
    """Writes a stage's function, which computes some blocks of channels of one tile."""

    name = "elementwise"  # in the summary
    shares_blocks = True  # whether several threads may take the blocks of one tile
    pools_first = False  # whether a maximum may be taken of what `source` gives

    def __init__(self, access: Access) -> None:
        self.access, self.stage = access, access.stage
        self.scope, self.code = access.scope, access.scope.code
        self.block = _BLOCK if self.scope.word == WORD else self.scope.word  # channels
        self.slow_notes: list[str] = []  # why it is slower than it could be, for the summary

    @functools.cached_property
    def tiling(self) -> Tiling:
        return choose_tiling(self.stage, self.scope.most_images, _TILE_PIXELS, math.prod)

    def prepare(self) -> None:
        """Writes what runs once for a tile, before its blocks."""

    def source(self, pixel: Pixel, word: Word) -> dict[str, Value]:
        """The values that the epilogue starts with, by name. Sums may be of any exact type."""
        return {}

    def write(self) -> tuple[int, int]:
        """Gives the number of tiles, and of blocks in each that threads may share."""
        scope, code = self.scope, self.code
        self.prepare()
        with code.when(scope.first_block.equals(0)):
            self.access.clear_halos(self.tiling.count)
        whole, rest = divmod(self.stage.domain.channels, self.block)
        end = scope.end_block if self.shares_blocks else code.value(whole + 1, I64)
        if whole:
            with code.loop(scope.first_block, minimum(end, whole)) as index:
                self.write_block(index if whole > 1 else 0, self.block)
        if rest:
            with code.when(end > whole):
                self.write_block(whole, rest)
        if self.access.touches_planes:
            self.slow_notes.append("it reads or writes an NCHW array value by value")
        return self.tiling.count, whole + bool(rest) if self.shares_blocks else 1

    def write_block(self, index: Index, channels: int) -> None:
        """The epilogue of a block's first `channels` channels, for every pixel of the tile."""
        first, starts = index * self.block, range(0, channels, WORD)
        words = [Word(self.scope, first, at, min(channels - at, WORD)) for at in starts]
        pools_first = self.pools_first and _commutes_with_maximum(self.stage)
        write_window = self._pool_then_evaluate if pools_first else self._evaluate_then_pool
        with (
            self.code.loop(0, self.scope.images) as image,
            self._pool_windows(0) as row,
            self._pool_windows(1) as column,
        ):
            write_window(Pixel(image, row, column), words)

    def finish(self, pixel: Pixel, word: Word, known: Mapping[str, Value]) -> dict[str, Value]:
        """Computes and stores a word's element-wise values, given those that are `known`."""
        values = self._evaluate(pixel, word, known)
        self.access.store(values, pixel, word)
        return values

    def _evaluate(self, pixel: Pixel, word: Word, known: Mapping[str, Value]) -> dict[str, Value]:
        types, loads = self.access.types, () if self.stage.standalone else self.stage.loads
        values = {name: self.access.load(name, pixel, word) for name in loads} | dict(known)
        for node in self.stage.epilogue:
            if node.name not in values:
                operands = [values[name] for name in node.operands]
                step = Step(word, operands, types[node.operands[0]], types[node.name])
                values[node.name] = compute(node.operation, step)
        return values

    def _evaluate_then_pool(self, window: Pixel, words: list[Word]) -> None:
        pools, types = self.stage.pools, self.access.types
        running = [[_start_pool(p.operation, w, types[p.name]) for p in pools] for w in words]
        means = [pool for results in running for pool in results if isinstance(pool, _Mean)]
        with self._under_window(window, means) as (pixel, cells):
            for word, results in zip(words, running, strict=True):
                values = self.finish(pixel, word, self.source(pixel, word))
                for pool, result in zip(pools, results, strict=True):
                    result.add(values[pool.operands[0]])
        for word, results in zip(words, running, strict=True):
            pooled = {p.name: r.result(cells) for p, r in zip(pools, results, strict=True)}
            self.access.store(pooled, window, word)

    def _pool_then_evaluate(self, window: Pixel, words: list[Word]) -> None:
        stage, sums = self.stage, self.stage.values[0]
        # A quantizer turns NaN into its lowest level, which never wins.
        skips_nan = any(isinstance(node.operation, ops.Quantize) for node in stage.epilogue)
        maxima = [_Maximum(word, stage.domain, skips_nan) for word in words]
        with self._under_window(window, []) as (pixel, cells):
            for word, most in zip(words, maxima, strict=True):
                most.add(self.source(pixel, word)[sums])
        for word, most in zip(words, maxima, strict=True):
            values = self._evaluate(window, word, {sums: most.result(cells)})
            self.access.store({p.name: values[p.operands[0]] for p in stage.pools}, window, word)

    @contextmanager
    def _pool_windows(self, axis: int) -> Iterator[Index]:
        """Loops over the tile's pool windows along an axis."""
        with self.code.at_entry():
            first = self.tiling.first_window(self.scope.tile)[axis]
        end = minimum(first + self.tiling.windows[axis], self.stage.pooled_extent[axis])
        with self.code.loop(first, end) as window:
            yield window

    @contextmanager
    def _under_window(self, window: Pixel, means: Sequence[_Mean]) -> Iterator[tuple[Pixel, Index]]:
        """Loops over the pixels of a pool's window that lie on the map, and gives their number."""
        (top, rows), (left, columns) = self._taps(0, window.y), self._taps(1, window.x)
        cells = rows * columns
        with self.code.loop(0, rows) as row:
            with self.code.loop(0, columns) as column:
                yield Pixel(window.image, top + row, left + column), cells
            for mean in means:
                mean.end_row()

    def _taps(self, axis: int, window: Index) -> tuple[Index, Index]:
        """Along an axis, the first of a pool window's pixels on the map, and their number."""
        pool, length = self.tiling.pool, self.stage.domain.extent[axis]
        size, stride, pad = pool.size[axis], pool.stride[axis], pool.pad_before[axis]
        start = window * stride + -pad
        if not pad and (self.stage.pooled_extent[axis] - 1) * stride + size <= length:
            return start, size
        first = maximum(start, 0)
        return first, minimum(start + size, length) - first


def _commutes_with_maximum(stage: Stage) -> bool:
    """Whether a max pool of the sums gives the same bits, so that the epilogue need run once.

    It does where only pools are stored, after steps that never fall. Of float sums there may be
    only one, since a quantizer's pool would skip the NaN that another keeps.
    """
    return (
        (len(stage.pools) == 1 or (bool(stage.pools) and stage.domain.format.is_integer))
        and all(isinstance(pool.operation, ops.MaxPool) for pool in stage.pools)
        and all(store.value in stage.pooled_values for store in stage.stores)
        and not stage.loads
        and all(never_falls(node.operation) for node in stage.epilogue)
    )


def _start_pool(pool: ops.Operation, word: Word, tensor: TensorType) -> _Pool:
    """A word's running result. `add` takes each pixel of a window, and `result` their number."""
    if isinstance(pool, ops.IntegerMean):
        return _RoundedMean(word, tensor, pool.window.taps)
    return _Mean(word, pool) if isinstance(pool, ops.MeanPool) else _Maximum(word, tensor)


class _Maximum:
    """As `np.maximum`, so NaN wins, unless it `skips_nan`."""

    def __init__(self, word: Word, tensor: TensorType, skips_nan: bool = False) -> None:
        self._keeps_nan = tensor.format == FLOAT32 and not skips_nan
        self._format, code, type = tensor.format, word.scope.code, number_type(tensor)
        if tensor.format == BINARY:
            self._most = code.variable(0, integer(word.lanes))
        else:
            least = -np.inf if type.is_float else tensor.format.low
            self._most = code.variable(least, type * word.lanes)

    def add(self, value: Value) -> None:
        most = self._most.get()
        if self._format == BINARY:
            self._most.set(most | value)
            return
        value = value.to(most.type * 0)
        larger = value.maximum(most)
        if self._keeps_nan:  # all bits set is a NaN, and no value is larger than one
            is_nan = value.differs(value).to(I32)
            larger = (larger.as_lanes(I32) | is_nan).as_lanes(F32)
        self._most.set(larger)

    def result(self, cells: Index) -> Value:
        return self._most.get()


class _Mean:
    """It sums row by row, so that a global pool's rounding error stays small."""

    def __init__(self, word: Word, pool: ops.MeanPool) -> None:
        self._pool = pool
        self._row, self._total = (word.scope.code.variable(0, F32 * word.lanes) for _ in range(2))

    def add(self, value: Value) -> None:
        self._row.set(self._row.get() + value)

    def end_row(self) -> None:
        self._total.set(self._total.get() + self._row.get())
        self._row.set(0)

    def result(self, cells: Index) -> Value:
        total = self._total.get()
        count = self._pool.window.taps if self._pool.counts_padding else cells
        return total / total.code.value(count, I64).to(F32).broadcast(total.type.lanes)


class _RoundedMean:
    """Of integers. The total is offset to stay positive, so that unsigned division floors it."""

    def __init__(self, word: Word, tensor: TensorType, taps: int) -> None:
        self._tensor, self._taps, self._lift = tensor, taps, max(tensor.bound, 255)
        self._type = I32 if (2 * self._lift + 1) * taps <= LARGEST_INTEGER else I64
        start = self._lift * taps + taps // 2
        self._total = word.scope.code.variable(start, self._type * word.lanes)

    def add(self, value: Value) -> None:
        self._total.set(self._total.get() + value.to(self._type))

    def result(self, cells: Index) -> Value:
        return (self._total.get() // self._taps - self._lift).to(number_type(self._tensor))


_Pool = _Maximum | _Mean | _RoundedMean
