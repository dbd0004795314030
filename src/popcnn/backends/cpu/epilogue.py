"""The one epilogue generator: from a tile's sums, or from memory, to everything a stage stores."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from popcnn.backends.cpu.elementwise import ELEMENTWISE, Step, Word, larger, least
from popcnn.backends.cpu.ir import F32, I1, I64, Index, Value, maximum, minimum
from popcnn.backends.cpu.layouts import WORD, Packed, number_type
from popcnn.backends.cpu.products.base import Multiplier, index_table
from popcnn.backends.cpu.schedule import Schedule
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.tiling import Tiling
from popcnn.backends.rounding import round_up
from popcnn.graph.operations import Threshold
from popcnn.graph.tensor import Kind
from popcnn.plan.borders import border_classes
from popcnn.plan.raw_sums import pixel_centres, raw_levels, weight_totals
from popcnn.plan.stage import Plan, Stage


@dataclass(frozen=True)
class _Pixel:
    image: Index  # in the tile
    y: Index  # in the map
    x: Index
    border: Index  # where its border class starts in a table, in elements


class Epilogue:
    def __init__(
        self,
        scope: Scope,
        plan: Plan,
        schedule: Schedule,
        stage: Stage,
        tiling: Tiling,
        multiplier: Multiplier | None,
    ) -> None:
        self._scope, self._types, self._schedule = scope, plan.types, schedule
        self._stage, self._tiling, self._multiplier = stage, tiling, multiplier
        self._classes = border_classes(stage.product) if stage.product else None
        with scope.code.at_entry():
            self._first_window = tiling.first_window(scope.tile)
            self._first_pixel = tiling.first_pixel(scope.tile)

    def write(self, images: Index, first_channel: Index, channels: int) -> None:
        """The code for one block of channels of the tile."""
        code, stage = self._scope.code, self._stage
        words = {
            offset: Word(self._scope, first_channel + offset, min(channels - offset, WORD))
            for offset in range(0, channels, WORD)
        }
        with code.loop(0, images) as image, self._windows(0) as row, self._windows(1) as column:
            maxima = {
                (offset, pool.name): code.variable(least(word, self._types[pool.name]))
                for offset, word in words.items()
                for pool in stage.pools
            }
            with self._taps(0, row) as y, self._taps(1, column) as x:
                pixel = _Pixel(image, y, x, self._border(0, y) + self._border(1, x))
                for offset, word in words.items():
                    values = self._evaluate(pixel, word, offset)
                    self._store(values, image, y * stage.domain.extent[1] + x, word)
                    for pool in stage.pools:
                        most, met = maxima[offset, pool.name], values[pool.operands[0]]
                        most.set(larger(self._types[pool.name], most.get(), met))
            for offset, word in words.items():
                pooled = {pool.name: maxima[offset, pool.name].get() for pool in stage.pools}
                self._store(pooled, image, row * stage.pooled_extent[1] + column, word)

    @contextmanager
    def _windows(self, axis: int) -> Iterator[Index]:
        """Loops over the tile's pool windows along an axis."""
        first = self._first_window[axis]
        end = minimum(first + self._tiling.windows[axis], self._stage.pooled_extent[axis])
        with self._scope.code.loop(first, end) as window:
            yield window

    @contextmanager
    def _taps(self, axis: int, window: Index) -> Iterator[Index]:
        """Loops over a pool window's pixels along an axis, as far as they lie on the map."""
        pool, length = self._tiling.pool, self._stage.domain.extent[axis]
        size, stride, pad = pool.size[axis], pool.stride[axis], pool.pad_before[axis]
        start = window * stride + -pad
        if not pad and (self._stage.pooled_extent[axis] - 1) * stride + size <= length:
            with self._scope.code.loop(0, size) as tap:
                yield start + tap
        else:
            with self._scope.code.loop(maximum(start, 0), minimum(start + size, length)) as pixel:
                yield pixel

    def _border(self, axis: int, position: Index) -> Index:
        if self._classes is None or (classes := self._classes[axis]).count == 1:
            return 0
        step = round_up(self._stage.domain.channels, WORD) * (1 if axis else self._classes[1].count)
        starts = np.array(list(map(classes.class_of, range(self._stage.domain.extent[axis]))))
        return index_table(self._scope, f"borders {axis}", starts * step, position)

    def _evaluate(self, pixel: _Pixel, word: Word, offset: int) -> dict[str, Value]:
        values = {name: self._load(name, pixel, word) for name in self._stage.loads}
        if self._multiplier is not None:
            values |= self._from_sums(self._multiplier, pixel, word, offset)
        for node in self._stage.epilogue:
            if node.name not in values:
                operands = [values[name] for name in node.operands]
                step = Step(word, operands, self._types[node.operands[0]], self._types[node.name])
                values[node.name] = ELEMENTWISE[type(node.operation)](node.operation, step)
        return values

    def _from_sums(
        self, multiplier: Multiplier, pixel: _Pixel, word: Word, offset: int
    ) -> dict[str, Value]:
        """The product's result, or straight away the threshold that alone uses it."""
        product, offsets = self._stage.product, multiplier.raw_offsets
        assert product is not None
        row, column = pixel.image + pixel.y - self._first_pixel[0], pixel.x - self._first_pixel[1]
        raw = multiplier.raw(row, column, offset, word.lanes)
        if product.precision is Kind.FLOAT:
            return {product.name: raw}

        border = pixel.border
        direct = self._stage.direct_threshold
        if direct is not None and isinstance(threshold := direct.operation, Threshold):
            # Less 1, since x86 compares integers only by `>`.
            levels = word.table(
                "levels", lambda: raw_levels(product, threshold) - offsets - 1, raw.type * 0, border
            )
            return {direct.name: word.bits(raw > levels)}
        if product.normalize is not None:
            if offsets.any():
                raw += word.table("offsets", lambda: offsets, raw.type * 0)
            centres = word.table("centres", lambda: pixel_centres(product), F32, border)
            return {product.name: (raw.to(F32) - centres) * float(product.normalize.scale[0])}
        type = number_type(self._types[product.name])
        totals = word.table("totals", lambda: weight_totals(product) - 2 * offsets, type, border)
        return {product.name: raw.to(type) + raw.to(type) - totals}

    def _load(self, name: str, pixel: _Pixel, word: Word) -> Value:
        code, tensor, place = self._scope.code, self._types[name], self._schedule.tensors[name]
        image = self._scope.tensor(place, self._scope.image + pixel.image)
        index = pixel.y * tensor.extent[1] + pixel.x

        def load(count: int) -> Value:
            value = place.layout.load(image, index, word.channel, count)
            if tensor.kind is Kind.BITS:
                return value
            return value.resize(word.lanes).to(number_type(tensor), tensor.kind is not Kind.PIXELS)

        if tensor.channels >= self._stage.domain.channels:
            return load(word.count)
        # A shortcut with fewer channels counts as 0 past its end.
        value = code.variable(0, number_type(tensor) * word.lanes)
        left = code.value(tensor.channels - word.channel, I64)
        for count in sorted({word.count, min(tensor.channels % WORD, word.count)} - {0}):
            with code.when(left >= count if count == word.count else left.equals(count)):
                value.set(load(count))
        return value.get()

    def _store(self, values: dict[str, Value], image: Index, pixel: Index, word: Word) -> None:
        for store in self._stage.stores:
            if store.name not in values:
                continue
            value, place = values[store.name], self._schedule.place_of(store)
            if self._types[store.name].kind is not Kind.BITS:
                value = value.to(place.layout.element)
            elif not isinstance(place.layout, Packed):
                plus_one = self._scope.code.value(1.0, F32 * word.lanes)
                value = value.view(I1 * word.lanes).choose(plus_one, -1.0)
            start = self._scope.tensor(place, self._scope.image + image)
            place.layout.store(start, pixel, word.channel, word.count, value)
