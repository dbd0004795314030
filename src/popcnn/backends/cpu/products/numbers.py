"""Products with float32 or int8 weights. Filters lie across the lanes, a panel of them at a time.

Where the epilogue is short and has no pool, it runs on the sums while they are still in registers.
Otherwise they wait for it in scratch.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from popcnn.backends.cpu.access import Pixel
from popcnn.backends.cpu.elementwise import Word
from popcnn.backends.cpu.epilogue import Epilogue
from popcnn.backends.cpu.ir import Index, Value, Variable, concatenate
from popcnn.backends.cpu.layouts import LEAST_LANES, number_type
from popcnn.backends.cpu.memory import ALIGNMENT
from popcnn.backends.cpu.products.base import Chunk, Multiplier, Reduction
from popcnn.backends.cpu.products.blocking import CHUNK_BYTES, choose_blocking
from popcnn.backends.cpu.products.laps import Lap, Laps
from popcnn.backends.cpu.products.number_input import NumberInput, Origin
from popcnn.backends.cpu.products.number_loops import NumberLoop
from popcnn.backends.cpu.products.panels import Panel
from popcnn.backends.cpu.schedule import Place
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.tiling import Tiling
from popcnn.backends.rounding import divide_up, round_up
from popcnn.graph.tensor import BINARY, Array
from popcnn.plan.stage import Stage

_WHOLE_WINDOW, _LONGEST_GROUP = 27, 8  # steps that are unrolled


class NumberMultiplier(Multiplier):
    """Each piece of input is broadcast to all lanes. An `epilogue` takes sums from registers."""

    def __init__(
        self,
        scope: Scope,
        stage: Stage,
        source: Place,
        images: int,
        loop: NumberLoop,
        epilogue: Epilogue | None,
        tiling: Tiling | None = None,
    ) -> None:
        conv = stage.conv
        assert conv is not None and conv.kernel.weights != BINARY
        self._scope, self._product, self._domain = scope, conv, stage.domain
        self.inner_loop = self._loop = loop
        # A group's panels may start anywhere in a word, so their sums are put in line in scratch.
        self._epilogue = epilogue if conv.groups == 1 or loop.is_depthwise else None
        self.finishes = self._epilogue is not None
        blocking = choose_blocking(stage, loop, source, images, scope.tasks, self.finishes)
        self._blocking, panels = blocking, blocking.panels
        self.tiling, self.block = tiling or blocking.tiling, blocking.block
        if panels.groups > 1 and panels.filters < (lanes := loop.vector.lanes):
            self.handicaps = (f"a group's filters fill {panels.filters} of {lanes} lanes",)
        self._laps = Laps(scope, self.tiling, stage.domain.extent, blocking.register_tile)
        self._input = NumberInput(scope, conv, source, self.tiling, loop)

        offsets, entries = self._input.steps()
        group = _steps_in_a_group(offsets)
        self._step_offsets: list[int] = offsets[:group].tolist()
        self._step_size = panels.width * loop.lane.size
        chunk = len(offsets) if blocking.is_light else max(CHUNK_BYTES // self._step_size, group)
        self._reduction = Reduction(scope, offsets[::group], group, chunk)
        self._weights = scope.constant((self, "weights"), lambda: panels.pack(entries))
        initial = self._input.initial_sums()[:, None]
        self._initial = scope.constant((self, "initial"), lambda: panels.pack(initial))
        chunked = self._laps.count * self._laps.pixels if self._reduction.chunk_count > 1 else 0
        self._partial = scope.scratch(chunked * self._step_size)
        self._sums = scope.scratch(images * math.prod(self.tiling.extent) * blocking.pitch)
        self._stream: tuple[Variable, int] | None = None

    def fetch_meanwhile(self, start: Value, size: int) -> None:
        """Has each register tile prefetch its share of these bytes, for the next tile."""
        panels = divide_up(self._domain.channels, self._blocking.panels.width)
        tiles = self._laps.count * panels * self._reduction.chunk_count
        share = round_up(divide_up(size, tiles), ALIGNMENT)
        self._stream = self._scope.code.variable(start), share

    def gather(self, images: Index, group: Index = 0) -> None:
        self._input.gather(images)
        self._laps.prepare()

    def multiply(self, images: Index, block: Index, channels: int) -> None:
        first, reduction, laps = block * self.block, self._reduction, self._laps
        code, panels = self._scope.code, self._blocking.panels
        if self._blocking.is_light:
            for lap in laps(images):
                self._input.prefetch_next_tile(lap.before // laps.pixels, laps.count)
                for panel in panels.covering(code, first, channels):
                    self._register_tile(lap, panel, Chunk(0, reduction.groups, None), first)
            return
        for panel in panels.covering(code, first, channels):
            with reduction.chunks() as chunk:
                for lap in laps(images):
                    weights, number = self._start(panel), lap.before // laps.pixels
                    reduction.prefetch_next(chunk, weights, self._step_size, number, laps.count)
                    self._register_tile(lap, panel, chunk, first)

    def sums(self, pixel: Pixel, word: Word) -> dict[str, Value]:
        """An epilogue's source, where the sums wait in scratch."""
        address = self._in_scratch(pixel) + word.offset * self._loop.lane.size
        return self._named(address.load(self._loop.accumulator * word.lanes))

    def first_channel(self, panel: Panel) -> Index:
        """Of the input that a panel reads."""
        return panel.group * (self._product.source_type.channels // self._product.groups)

    def prefetch(self, lap: Lap, panel: Panel) -> None:
        """A heavy panel writes a line or two of each pixel, which hardware does not foresee."""
        if self._epilogue is not None and not self._blocking.is_light:
            for pixel in lap.pixels:
                for offset in range(0, panel.count, ALIGNMENT // self._loop.lane.size):
                    self._epilogue.prefetch(pixel, panel.first + offset)

    def accumulate(
        self, tile: list[list[Variable]], inputs: list[Origin], weights: Value, filters: int
    ) -> None:
        """Writes a group of steps."""
        loop, vectors = self._loop, len(tile[0])
        if not self._blocking.is_light:
            self._input.prefetch_next_lap(inputs)
        for step, offset in enumerate(self._step_offsets):
            ws = [(weights + step * self._step_size).item(i, loop.vector) for i in range(vectors)]
            for (start, right), row in zip(inputs, tile, strict=True):
                x = loop.input(start + (right + offset))
                for total, w in zip(row, ws, strict=True):
                    total.set(loop.step(total.get(), x, w))

    def _start(self, panel: Panel) -> Value:
        return self._weights + panel.number * (self._reduction.steps * self._step_size)

    def _register_tile(self, lap: Lap, panel: Panel, chunk: Chunk, block: Index) -> None:
        code, loop, reduction = self._scope.code, self._loop, self._reduction
        vectors = divide_up(panel.count, loop.vector.lanes)
        initial = self._initial + panel.number * self._step_size
        firsts = [initial.item(i, loop.sum_type) for i in range(vectors)]
        if chunk.is_first is not None:
            firsts = [chunk.is_first.choose(first, 0) for first in firsts]
        tile = [[code.variable(first) for first in firsts] for _ in lap.pixels]
        channel = self.first_channel(panel) * self._input.channel_size
        origins = [(start + channel, right) for start, right in map(self._input.origin, lap.pixels)]
        weights, group_size = self._start(panel), reduction.group * self._step_size
        self.prefetch(lap, panel)
        if self._stream is not None:
            cursor, size = self._stream
            with code.loop(0, size, ALIGNMENT) as line:
                (cursor.get() + line).prefetch()
            cursor.set(cursor.get() + size)
        with code.loop(chunk.first, chunk.end) as group:
            offset = reduction.offset(group)
            inputs = [(start + offset, right) for start, right in origins]
            self.accumulate(tile, inputs, weights + group * group_size, panel.count)

        totals = [total.get() for row in tile for total in row]
        if chunk.is_first is None:
            self._hand_over(lap, panel, totals, block)
            return
        parts = {index * loop.vector.size: total for index, total in enumerate(totals)}
        parts = reduction.add_to_sums(chunk, self._partial + lap.before * self._step_size, parts)
        with code.when(chunk.end >= reduction.groups):
            self._hand_over(lap, panel, list(parts.values()), block)

    def _hand_over(self, lap: Lap, panel: Panel, totals: list[Value], block: Index) -> None:
        """Gives a register tile's finished sums, pixel after pixel, to the epilogue or scratch."""
        vectors, lanes = len(totals) // len(lap.pixels), self._loop.vector.lanes
        together = max(LEAST_LANES // lanes, 1)
        for number, pixel in enumerate(lap.pixels):
            row = totals[number * vectors : (number + 1) * vectors]
            if self._epilogue is None:
                start = self._in_scratch(replace(pixel, right=0))
                start += (panel.first - block) * self._loop.lane.size
                for column, sums in enumerate(row):
                    (start + (pixel.right * self._blocking.pitch + column * sums.type.size)).store(
                        sums
                    )
                continue
            for column in range(0, vectors, together):
                count = min(panel.count - column * lanes, together * lanes)
                word = Word(self._scope, panel.first, column * lanes, count)
                sums = concatenate(row[column : column + together]).resize(word.lanes)
                self._epilogue.finish(pixel, word, self._named(sums))

    def _in_scratch(self, pixel: Pixel) -> Value:
        (top, left), blocking = self.tiling.first_pixel(self._scope.tile), self._blocking
        number = (pixel.image + pixel.y - top) * self.tiling.extent[1] + pixel.x - left
        return self._sums + (number * blocking.pitch + blocking.margin * self._loop.lane.size)

    def _named(self, sums: Value) -> dict[str, Value]:
        return {self._product.name: sums.to(number_type(self._domain))}


def _steps_in_a_group(offsets: Array) -> int:
    """The most steps to unroll, such that every group has the same pattern of offsets."""
    if len(offsets) <= _WHOLE_WINDOW:
        return len(offsets)
    lengths = (n for n in range(_LONGEST_GROUP, 0, -1) if len(offsets) % n == 0)
    patterns = (np.diff(offsets.reshape(-1, length)) for length in lengths)
    return next(int(p.shape[1]) + 1 for p in patterns if (p == p[0]).all())
