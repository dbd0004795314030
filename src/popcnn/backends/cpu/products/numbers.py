"""Products with float32 or int8 weights. Filters lie across the lanes, a panel of them at a time.

Where the epilogue is short and has no pool, it runs on the sums while they are still in registers.
Otherwise they wait for it in scratch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from popcnn.backends.cpu.access import Pixel
from popcnn.backends.cpu.elementwise import Word
from popcnn.backends.cpu.ir import Index, Value, Variable, concatenate
from popcnn.backends.cpu.layouts import WORD, number_type
from popcnn.backends.cpu.products.base import Chunk, Multiplier, Reduction
from popcnn.backends.cpu.products.laps import Lap, Laps
from popcnn.backends.cpu.products.number_input import NumberInput, reads_in_place
from popcnn.backends.cpu.products.number_loops import NumberLoop
from popcnn.backends.cpu.products.register_tile import choose_register_tile
from popcnn.backends.cpu.products.weights import pack_panels
from popcnn.backends.cpu.schedule import Place
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.tiling import choose_tiling
from popcnn.backends.rounding import divide_up, pad_last, round_up
from popcnn.graph.tensor import Array
from popcnn.plan.products import NumberProduct
from popcnn.plan.stage import Stage

Finish = Callable[[Pixel, Word, dict[str, Value]], object]

_CHUNK_BYTES = 16 * 1024  # of a panel's weights: half of a first-level cache
_LIGHT_BYTES = 24 * 1024  # so few weights stay there, so pixels need go by only once
_INPUT_BYTES = 192 * 1024  # of a tile, which all panels read from the second-level cache
_STREAMED_BYTES = 32 * 1024  # of a tile's patch or sums, if they are read once
_LEAST_PIXELS = 48  # in a tile, to repay bringing in heavy weights
_ROW_COST = 4.0  # in pixels, to start a row that is read once
_WHOLE_WINDOW, _LONGEST_GROUP = 27, 8  # steps that are unrolled


@dataclass(frozen=True)
class Panel:
    number: Index
    first: Index  # filter
    count: int
    channel: Index  # the first of the input that it reads


class NumberMultiplier(Multiplier):
    """Each piece of input is broadcast to all lanes. `finish` takes the sums from registers."""

    is_depthwise = False

    def __init__(
        self,
        scope: Scope,
        stage: Stage,
        source: Place,
        images: int,
        loop: NumberLoop,
        finish: Finish | None,
    ) -> None:
        product = stage.product
        assert isinstance(product, NumberProduct)
        self._scope, self._product, self._domain = scope, product, stage.domain
        self.inner_loop = self._loop = loop
        self._groups = 1 if self.is_depthwise else product.groups
        self._filters = stage.domain.channels // self._groups  # in a group
        # A group's panels may start anywhere in a word, so their sums are put in line in scratch.
        self._finish = finish if self._groups == 1 else None
        self.finishes = self._finish is not None

        if self._groups > 1 and self._filters < loop.vector.lanes:
            self.handicaps = (
                f"a group's filters fill {self._filters} of {loop.vector.lanes} lanes",
            )

        extent = stage.domain.extent
        shape = choose_register_tile(product, extent, images, loop, self.is_depthwise)
        self._width = shape.vectors * loop.vector.lanes
        self._is_light = (
            self.is_depthwise or product.weights.size * loop.element.size <= _LIGHT_BYTES
        )
        self.block = math.lcm(self._width, 2 * WORD if self._width % 3 else WORD)
        if self._is_light and self.finishes:
            self.block = round_up(stage.domain.channels, self._width)
        self._margin = self._width if self._groups > 1 else 0
        filled = round_up(stage.domain.channels, math.lcm(self._width, WORD))
        self._pitch = (min(self.block, filled) + 2 * self._margin) * loop.lane.size

        most = self._most_pixels(reads_in_place(product, source))
        row_cost = {"row_cost": _ROW_COST} if self._is_light else {}
        self.tiling = choose_tiling(stage, images, most, shape.multiplied, **row_cost)
        self._laps = Laps(scope, self.tiling, extent, shape)
        self._input = NumberInput(scope, product, source, self.tiling, loop)

        offsets, entries = self._input.steps()
        group = _steps_in_a_group(offsets)
        self._step_offsets: list[int] = (offsets[:group] - offsets[0]).tolist()
        self._step_size = self._width * loop.lane.size
        most_steps = len(offsets) if self._is_light else max(_CHUNK_BYTES // self._step_size, group)
        self._reduction = Reduction(scope, offsets[::group], group, most_steps)
        self._weights = scope.constant("weights", lambda: self._in_panels(entries))
        initial = self._input.initial_sums()[:, None]
        self._initial = scope.constant("initial", lambda: self._in_panels(initial))
        self._partial = scope.scratch(self._laps.count * self._laps.pixels * self._step_size)
        pixels = 0 if self.finishes else images * math.prod(self.tiling.extent)
        self._sums = scope.scratch(pixels * self._pitch)

    def gather(self, images: Index) -> None:
        self._input.gather(images)

    def multiply(self, images: Index, block: Index, channels: int) -> None:
        first, reduction = block * self.block, self._reduction
        if self._is_light:
            for lap in self._laps(images):
                self._input.prefetch_next(lap.before // self._laps.pixels, self._laps.count)
                for panel in self._panels(first, channels):
                    self._register_tile(lap, panel, Chunk(0, reduction.groups, None), first)
            return
        for panel in self._panels(first, channels):
            with reduction.chunks() as chunk:
                for lap in self._laps(images):
                    number, laps = lap.before // self._laps.pixels, self._laps.count
                    reduction.prefetch_next(
                        chunk, self._start(panel), self._step_size, number, laps
                    )
                    self._register_tile(lap, panel, chunk, first)

    def sums(self, pixel: Pixel, word: Word) -> dict[str, Value]:
        """An epilogue's source, where the sums wait in scratch."""
        address = self._in_scratch(pixel) + word.offset * self._loop.lane.size
        return self._named(address.load(self._loop.accumulator * word.lanes))

    def accumulate(
        self,
        tile: list[list[Variable]],
        inputs: list[tuple[Value, int]],
        weights: Value,
        count: int,
    ) -> None:
        """Writes a group of steps for `count` filters."""
        loop = self._loop
        for step, offset in enumerate(self._step_offsets):
            ws = [
                (weights + step * self._step_size).item(i, loop.vector) for i in range(len(tile[0]))
            ]
            for (start, right), row in zip(inputs, tile, strict=True):
                x = loop.input(start + (right + offset))
                for total, w in zip(row, ws, strict=True):
                    total.set(loop.step(total.get(), x, w))

    def _most_pixels(self, in_place: bool) -> int:
        product, pixels = self._product, math.prod(self._domain.extent)
        depth = product.source_type.channels * self._loop.element.size
        input_size = depth * math.prod(product.window.stride)
        blocks = divide_up(self._domain.channels, self.block)
        most = divide_up(pixels * blocks, self._scope.tasks)
        if not self._is_light:
            return max(min(most, _INPUT_BYTES // input_size, 4 * _LEAST_PIXELS), _LEAST_PIXELS)
        size = (0 if in_place else input_size) + (0 if self.finishes else self._pitch)
        return max(min(most, max(_STREAMED_BYTES // size, _LEAST_PIXELS) if size else most), 12)

    def _in_panels(self, entries: Array) -> Array:
        """Each group starts a new panel."""
        by_group = entries.reshape(self._groups, self._filters, -1).swapaxes(1, 2)
        filled = pad_last(by_group, self._width).swapaxes(1, 2)
        return pack_panels(filled.reshape(-1, entries.shape[1]), self._width)

    def _panels(self, first: Index, channels: int) -> Iterator[Panel]:
        """Those with any of a block's filters. It yields inside each loop that it writes."""
        code, width, filters = self._scope.code, self._width, self._filters
        if self._groups == 1:
            for offset, count in code.pieces(channels, width):
                filter = first + offset
                yield Panel(filter // width, filter, count, filter if self.is_depthwise else 0)
            return
        each = divide_up(filters, width)
        start, last = (
            f // filters * each + f % filters // width for f in (first, first + channels - 1)
        )
        with code.loop(start, last + 1) as number:
            group, depth = number // each, self._product.weights.shape[3]
            filter = group * filters + number % each * width
            yield Panel(number, filter, min(width, filters), group * depth)

    def _start(self, panel: Panel) -> Value:
        return self._weights + panel.number * (self._reduction.steps * self._step_size)

    def _register_tile(self, lap: Lap, panel: Panel, chunk: Chunk, block: Index) -> None:
        code, loop, reduction = self._scope.code, self._loop, self._reduction
        initial = self._initial + panel.number * self._step_size
        firsts = [
            initial.item(i, loop.sum_type) for i in range(divide_up(panel.count, loop.vector.lanes))
        ]
        if chunk.is_first is not None:
            firsts = [chunk.is_first.choose(first, 0) for first in firsts]
        tile = [[code.variable(first) for first in firsts] for _ in lap.pixels]
        channel = panel.channel * self._input.channel_size
        origins = [(start + channel, right) for start, right in map(self._input.origin, lap.pixels)]
        weights = self._start(panel)
        with code.loop(chunk.first, chunk.end) as group:
            offset = reduction.offset(group)
            inputs = [(start + offset, right) for start, right in origins]
            self.accumulate(
                tile, inputs, weights + group * (reduction.group * self._step_size), panel.count
            )

        totals = [[total.get() for total in row] for row in tile]
        if chunk.is_first is None:
            self._hand_over(lap, panel, totals, block)
            return
        places = [
            [p * self._step_size + v * loop.vector.size for v in range(len(firsts))]
            for p in range(len(tile))
        ]
        parts = {
            at: total
            for row in zip(places, totals, strict=True)
            for at, total in zip(*row, strict=True)
        }
        parts = reduction.add_to_sums(chunk, self._partial + lap.before * self._step_size, parts)
        with code.when(chunk.end >= reduction.groups):
            self._hand_over(lap, panel, [[parts[at] for at in row] for row in places], block)

    def _hand_over(self, lap: Lap, panel: Panel, totals: list[list[Value]], block: Index) -> None:
        lanes, size = self._loop.vector.lanes, self._loop.lane.size
        together = max(8 // lanes, 1)
        for pixel, row in zip(lap.pixels, totals, strict=True):
            for column in range(0, len(row), 1 if self._finish is None else together):
                offset = column * lanes
                if self._finish is None:
                    start = self._in_scratch(Pixel(pixel.image, pixel.y, pixel.x))
                    start += (panel.first - block) * size
                    (start + (pixel.right * self._pitch + offset * size)).store(row[column])
                    continue
                word = Word(
                    self._scope, panel.first, offset, min(panel.count - offset, together * lanes)
                )
                sums = concatenate(row[column : column + together]).resize(word.lanes)
                self._finish(pixel, word, self._named(sums))

    def _in_scratch(self, pixel: Pixel) -> Value:
        top, left = self.tiling.first_pixel(self._scope.tile)
        number = (pixel.image + pixel.y - top) * self.tiling.extent[1] + pixel.x - left
        return self._sums + (number * self._pitch + self._margin * self._loop.lane.size)

    def _named(self, sums: Value) -> dict[str, Value]:
        return {self._product.name: sums.to(number_type(self._domain))}


def _steps_in_a_group(offsets: Array) -> int:
    """The most steps to unroll, such that every group has the same pattern of offsets."""
    if len(offsets) <= _WHOLE_WINDOW:
        return len(offsets)
    lengths = (n for n in range(_LONGEST_GROUP, 0, -1) if len(offsets) % n == 0)
    patterns = (np.diff(offsets.reshape(-1, length)) for length in lengths)
    return next(int(p.shape[1]) + 1 for p in patterns if (p == p[0]).all())
