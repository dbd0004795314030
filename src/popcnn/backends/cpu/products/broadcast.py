"""The broadcast product: output channels lie across the lanes, and input is broadcast to them.

             vectors of filters
           +----+----+----+----+
pixel 0    | += | += | += | += |     a register tile: each step loads one vector of weights
pixel 1    | += | += | += | += |     for each column, and one piece of input for each row
           +----+----+----+----+
"""

from __future__ import annotations

import numpy as np

from popcnn.backends.cpu.ir import Index, Value
from popcnn.backends.cpu.layouts import WORD
from popcnn.backends.cpu.memory import ALIGNMENT
from popcnn.backends.cpu.products.arithmetic import Arithmetic
from popcnn.backends.cpu.products.base import (
    Chunk,
    Reduction,
    SignMultiplier,
    index_table,
    tile_pixels,
)
from popcnn.backends.cpu.products.groups import block_in_a_group
from popcnn.backends.cpu.products.patch import Patch
from popcnn.backends.cpu.products.weights import as_words, pack_panels
from popcnn.backends.cpu.schedule import Place
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.tiling import choose_tiling
from popcnn.backends.rounding import divide_up, pad_last, round_up
from popcnn.graph.tensor import BINARY
from popcnn.plan.stage import Stage

_BLOCK = 64
_MOST_VECTORS = 4
_MOST_PIXELS = 8  # each takes an address register

# For one image, a large dense layer waits on memory, and hardware does not fetch across pages.
_CACHED_WEIGHTS = 256 * 1024
_PREFETCH_DISTANCE = 4096


class BroadcastMultiplier(SignMultiplier):
    def __init__(
        self, scope: Scope, stage: Stage, source: Place, images: int, arithmetic: Arithmetic
    ) -> None:
        conv, channels, lanes = stage.conv, stage.domain.channels, arithmetic.vector.lanes
        assert conv is not None and conv.kernel.weights == BINARY
        self._scope = scope
        self.block = block_in_a_group(conv, _BLOCK) if conv.groups > 1 else _BLOCK
        self.inner_loop = self._arithmetic = arithmetic
        self.raw_type, self.raw_offsets = arithmetic.total, arithmetic.raw_offsets(conv)

        self._vectors = min(divide_up(channels, lanes), _MOST_VECTORS, self.block // lanes)
        self._panel = self._vectors * lanes
        self._pixels = min(arithmetic.accumulators // self._vectors, _MOST_PIXELS)
        self._pitch = min(round_up(channels, WORD), self.block) * self.raw_type.size
        self.tiling = choose_tiling(
            stage,
            images,
            tile_pixels(scope, stage, self.block, self._pitch),
            lambda extent: round_up(extent[0] * extent[1], self._pixels),
        )
        rows, columns = self.tiling.extent
        self._pixels = min(self._pixels, images * rows * columns)

        patch = self._patch = Patch(
            scope, conv, source, self.tiling, (rows, columns), arithmetic.element
        )
        windows = self._windows = arithmetic.windows(scope, patch)
        self._origins = pad_last(windows.origins, self._pixels)
        self._sums = scope.scratch(len(self._origins) * self._pitch)
        group = max(n for n in range(1, arithmetic.longest_group + 1) if windows.run_steps % n == 0)
        in_run = np.arange(0, windows.run_steps, group) * windows.step_size
        offsets = (windows.runs[:, None] + in_run).reshape(-1)
        self._reduction = Reduction(scope, offsets, group, arithmetic.most_steps)
        entries = arithmetic.entries(conv, planar=patch.planes > 1)
        self._weights = scope.constant("weights", lambda: pack_panels(entries, self._panel))
        self._streams_weights = rows * columns == 1 and entries.nbytes > _CACHED_WEIGHTS
        self._masks = None
        if arithmetic.needs_mask and patch.run_size % windows.step_size:
            wanted = np.full((1, len(windows.runs), patch.run_size), 0xFF, np.uint8)
            self._masks = scope.constant("masks", lambda: as_words(wanted))

    def gather(self, images: Index, group: Index = 0) -> None:
        self._patch.gather(images, group)
        self._windows.prepare()

    def multiply(self, images: Index, block: Index, channels: int) -> None:
        code, reduction = self._scope.code, self._reduction
        filter_size = reduction.steps * self._arithmetic.lane.size
        whole = len(self._origins) if isinstance(images, int) else images - images % self._pixels
        with code.loop(0, channels, self._panel) as channel, reduction.chunks() as chunk:
            weights = self._weights + (block * self.block + channel) * filter_size
            sums = self._sums + channel * self.raw_type.size
            with code.loop(0, whole, self._pixels) as pixel:
                self._patch.prefetch_next(pixel // self._pixels, len(self._origins) // self._pixels)
                self._register_tile(chunk, weights, sums, pixel, self._pixels)
            if isinstance(images, Value):
                with code.loop(whole, images) as pixel:
                    self._register_tile(chunk, weights, sums, pixel, 1)

    def raw(self, row: Index, column: Index, channel: int, lanes: int) -> Value:
        sums = self._sums + (row * self.tiling.extent[1] + column) * self._pitch
        total = (sums + channel * self.raw_type.size).load(self.raw_type * lanes)
        return self._arithmetic.raw(total)

    def _register_tile(
        self, chunk: Chunk, weights: Value, sums: Value, first: Index, pixels: int
    ) -> None:
        scope, arithmetic, reduction = self._scope, self._arithmetic, self._reduction
        code, vector, step_size = scope.code, arithmetic.vector, self._windows.step_size
        origins = [
            self._windows.start + index_table(scope, "origins", self._origins, first + pixel)
            for pixel in range(pixels)
        ]
        tile = [
            [code.variable(0, arithmetic.sum_type) for _ in range(self._vectors)] for _ in origins
        ]

        with code.loop(chunk.first, chunk.end) as group:
            offset = reduction.offset(group)
            inputs = [origin + offset for origin in origins]
            panel = weights + group * (reduction.group * self._vectors * vector.size)
            if pixels == 1 and self._streams_weights:
                for line in range(0, reduction.group * self._vectors * vector.size, ALIGNMENT):
                    (panel + (_PREFETCH_DISTANCE + line)).prefetch()
            for step in range(reduction.group):
                xs = [arithmetic.input(x + step * step_size) for x in inputs]
                if self._masks is not None:
                    mask = self._masks + (group * reduction.group + step) * step_size
                    xs = [x & arithmetic.input(mask) for x in xs]
                for column in range(self._vectors):
                    w = panel.item(step * self._vectors + column, vector)
                    for x, row in zip(xs, tile, strict=True):
                        row[column].set(arithmetic.step(row[column].get(), x, w))

        width = vector.lanes * self.raw_type.size
        parts = {
            pixel * self._pitch + column * width: arithmetic.widen(accumulator.get())
            for pixel, row in enumerate(tile)
            for column, accumulator in enumerate(row)
        }
        reduction.add_to_sums(chunk, sums + first * self._pitch, parts)
