"""The one epilogue generator: from a tile's sums, or from memory, to everything a stage stores."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from popcnn.backends.cpu.access import Access, Pixel
from popcnn.backends.cpu.elementwise import Step, Word, compute, words_of
from popcnn.backends.cpu.ir import Index, Value, maximum, minimum
from popcnn.backends.cpu.pooling import Maximum, Running, pools_sums, start_pool
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.tiling import Tiling
from popcnn.graph.operations import Quantize
from popcnn.plan.stage import Stage

# The values that a product or a routine has for a word of a pixel, by name.
Source = Callable[[Pixel, Word], Mapping[str, Value]]


class Epilogue:
    def __init__(self, scope: Scope, stage: Stage, access: Access) -> None:
        self._scope, self._stage, self._access = scope, stage, access

    def finish(self, pixel: Pixel, word: Word, known: Mapping[str, Value]) -> dict[str, Value]:
        """Computes and stores a word's element-wise values, given those that are `known`."""
        values = self._evaluate(pixel, word, known)
        self._access.store(values, pixel, word)
        return values

    def prefetch(self, pixel: Pixel, channel: Index) -> None:
        self._access.prefetch(pixel, channel)

    def write(
        self, tiling: Tiling, source: Source, images: Index, first_channel: Index, channels: int
    ) -> None:
        """The code for one block of channels of the tile."""
        words = words_of(self._scope, first_channel, channels)
        write_window = self._write_window_of_sums if pools_sums(self._stage) else self._write_window
        with (
            self._scope.code.loop(0, images) as image,
            self._windows(tiling, 0) as row,
            self._windows(tiling, 1) as column,
        ):
            write_window(tiling, source, Pixel(image, row, column), words)

    def _evaluate(self, pixel: Pixel, word: Word, known: Mapping[str, Value]) -> dict[str, Value]:
        types, loads = self._access.types, () if self._stage.standalone else self._stage.loads
        values = {name: self._access.load(name, pixel, word) for name in loads} | dict(known)
        for node in self._stage.epilogue:
            if node.name not in values:
                operands = [values[name] for name in node.operands]
                step = Step(word, operands, types[node.operands[0]], types[node.name])
                values[node.name] = compute(node.operation, step)
        return values

    def _write_window(
        self, tiling: Tiling, source: Source, window: Pixel, words: list[Word]
    ) -> None:
        pools, types = self._stage.pools, self._access.types
        running = [[start_pool(p.operation, w, types[p.name]) for p in pools] for w in words]
        with self._pixels(tiling, window, [r for results in running for r in results]) as (
            pixel,
            cells,
        ):
            for word, results in zip(words, running, strict=True):
                values = self.finish(pixel, word, source(pixel, word))
                for pool, result in zip(pools, results, strict=True):
                    result.meet(values[pool.operands[0]])
        for word, results in zip(words, running, strict=True):
            pooled = {p.name: r.result(cells) for p, r in zip(pools, results, strict=True)}
            self._access.store(pooled, window, word)

    def _write_window_of_sums(
        self, tiling: Tiling, source: Source, window: Pixel, words: list[Word]
    ) -> None:
        stage, (pool,), sums = self._stage, self._stage.pools, self._stage.values[0]
        # Quantised, NaN is the least byte.
        skips_nan = any(isinstance(node.operation, Quantize) for node in stage.epilogue)
        maxima = [Maximum(word, stage.domain, skips_nan) for word in words]
        with self._pixels(tiling, window, maxima) as (pixel, cells):
            for word, most in zip(words, maxima, strict=True):
                most.meet(source(pixel, word)[sums])
        for word, most in zip(words, maxima, strict=True):
            values = self._evaluate(window, word, {sums: most.result(cells)})
            self._access.store({pool.name: values[pool.operands[0]]}, window, word)

    @contextmanager
    def _pixels(
        self, tiling: Tiling, window: Pixel, running: Sequence[Running]
    ) -> Iterator[tuple[Pixel, Index]]:
        """Loops over the pixels of a pool's window that lie on the map, and gives their number."""
        top, rows = self._taps(tiling, 0, window.y)
        left, columns = self._taps(tiling, 1, window.x)
        cells = rows * columns
        with self._scope.code.loop(0, rows) as row:
            with self._scope.code.loop(0, columns) as column:
                yield Pixel(window.image, top + row, left + column), cells
            for result in running:
                result.end_row()

    @contextmanager
    def _windows(self, tiling: Tiling, axis: int) -> Iterator[Index]:
        """Loops over the tile's pool windows along an axis."""
        with self._scope.code.at_entry():
            first = tiling.first_window(self._scope.tile)[axis]
        end = minimum(first + tiling.windows[axis], self._stage.pooled_extent[axis])
        with self._scope.code.loop(first, end) as window:
            yield window

    def _taps(self, tiling: Tiling, axis: int, window: Index) -> tuple[Index, Index]:
        """Along an axis, the first of a pool window's pixels on the map, and their number."""
        pool, length = tiling.pool, self._stage.domain.extent[axis]
        size, stride, pad = pool.size[axis], pool.stride[axis], pool.pad_before[axis]
        start = window * stride + -pad
        if not pad and (self._stage.pooled_extent[axis] - 1) * stride + size <= length:
            return start, size
        first = maximum(start, 0)
        return first, minimum(start + size, length) - first
