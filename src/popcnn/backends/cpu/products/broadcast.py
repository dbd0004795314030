"""The broadcast product: output channels lie across the lanes, and input is broadcast to them.

             vectors of filters
           +----+----+----+----+
pixel 0    | += | += | += | += |     a register tile: each step loads one vector of weights
pixel 1    | += | += | += | += |     for each column, and four bytes of input for each row
           +----+----+----+----+
"""

from __future__ import annotations

import numpy as np

from popcnn.backends.cpu.ir import I32, Index, Value
from popcnn.backends.cpu.layouts import WORD
from popcnn.backends.cpu.memory import round_up
from popcnn.backends.cpu.products.arithmetic import Arithmetic
from popcnn.backends.cpu.products.base import SUMS_BYTES, Chunk, Multiplier, Reduction, index_table
from popcnn.backends.cpu.products.patch import Patch
from popcnn.backends.cpu.products.weights import as_words, pack_panels, pad_last
from popcnn.backends.cpu.schedule import Place
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.tiling import choose_tiling
from popcnn.plan.stage import Stage

_STEP_SIZE = 4
_MOST_VECTORS = 4
_MOST_PIXELS = 8  # each takes an address register


class BroadcastMultiplier(Multiplier):
    block = 64

    def __init__(
        self, scope: Scope, stage: Stage, source: Place, images: int, arithmetic: Arithmetic
    ) -> None:
        product, isa = stage.product, scope.target.isa
        assert product is not None
        self._scope, self._arithmetic = scope, arithmetic
        self.name = arithmetic.name
        self.raw_type, self.raw_offsets = arithmetic.total, arithmetic.raw_offsets(product)

        self._lanes = isa.vector_bytes // _STEP_SIZE
        self._vectors = min(-(-stage.domain.channels // self._lanes), _MOST_VECTORS)
        self._panel = self._vectors * self._lanes
        accumulators = isa.registers - arithmetic.spare_registers
        self._pixels = min(accumulators // self._vectors, _MOST_PIXELS)
        self._pitch = min(round_up(stage.domain.channels, WORD), self.block) * 4
        self.tiling = choose_tiling(
            stage,
            images,
            SUMS_BYTES // self._pitch,
            lambda extent: round_up(extent[0] * extent[1], self._pixels),
        )
        rows, columns = self.tiling.extent
        self._pixels = min(self._pixels, images * rows * columns)

        self._patch = Patch(scope, product, source, self.tiling, rows, arithmetic.element)
        self._origins = pad_last(self._patch.origins(rows), self._pixels)
        self._sums = scope.scratch(len(self._origins) * self._pitch)
        runs, steps = self._patch.run_offsets(), -(-self._patch.run_size // _STEP_SIZE)
        group = max(n for n in range(1, arithmetic.longest_group + 1) if steps % n == 0)
        self._reduction = Reduction(scope, runs, steps, _STEP_SIZE, group, arithmetic.most_steps)
        planar = source.layout.planes > 1
        self._weights = scope.constant(
            "weights", lambda: pack_panels(arithmetic.entries(product, planar), self._panel)
        )
        self._masks = None
        if arithmetic.needs_mask and self._patch.run_size % _STEP_SIZE:
            wanted = np.full((1, len(runs), self._patch.run_size), 0xFF, np.uint8)
            self._masks = scope.constant("masks", lambda: as_words(wanted))

    def gather(self, images: Index) -> None:
        self._patch.gather(images)

    def multiply(self, images: Index, block: Index, channels: int) -> None:
        code, reduction = self._scope.code, self._reduction
        with code.loop(0, channels, self._panel) as channel, reduction.chunks() as chunk:
            weights = self._weights + (block * self.block + channel) * reduction.steps * _STEP_SIZE
            sums = self._sums + channel * 4
            whole = (
                len(self._origins) if isinstance(images, int) else images - images % self._pixels
            )
            with code.loop(0, whole, self._pixels) as pixel:
                self._register_tile(chunk, weights, sums, pixel, self._pixels)
            if isinstance(images, Value):
                with code.loop(whole, images) as pixel:
                    self._register_tile(chunk, weights, sums, pixel, 1)

    def raw(self, row: Index, column: Index, channel: int, lanes: int) -> Value:
        sums = self._sums + (row * self.tiling.extent[1] + column) * self._pitch + channel * 4
        return self._arithmetic.raw(sums.load(self.raw_type * lanes))

    def _register_tile(
        self, chunk: Chunk, weights: Value, sums: Value, first: Index, pixels: int
    ) -> None:
        scope, arithmetic, reduction = self._scope, self._arithmetic, self._reduction
        code, vector = scope.code, I32 * self._lanes
        kind = arithmetic.accumulator * (vector.size // arithmetic.accumulator.size)
        origins = [
            self._patch.start + index_table(scope, "origins", self._origins, first + pixel)
            for pixel in range(pixels)
        ]
        tile = [[code.variable(0, kind) for _ in range(self._vectors)] for _ in origins]

        with code.loop(chunk.first, chunk.end) as group:
            offset = reduction.offset(group)
            inputs = [origin + offset for origin in origins]
            panel = weights + group * (reduction.group * self._vectors * vector.size)
            for step in range(reduction.group):
                xs = [x.item(step, I32).broadcast(self._lanes) for x in inputs]
                if self._masks is not None:
                    mask = self._masks.item(group * reduction.group + step, I32)
                    xs = [x & mask.broadcast(self._lanes) for x in xs]
                for column in range(self._vectors):
                    w = panel.item(step * self._vectors + column, vector)
                    for x, row in zip(xs, tile, strict=True):
                        row[column].set(arithmetic.step(row[column].get(), x, w))

        parts = {
            pixel * self._pitch + column * vector.size: arithmetic.widen(accumulator.get())
            for pixel, row in enumerate(tile)
            for column, accumulator in enumerate(row)
        }
        reduction.add_to_sums(chunk, sums + first * self._pitch, parts)
