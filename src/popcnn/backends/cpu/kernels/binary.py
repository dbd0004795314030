"""Convolutions with binary weights, on bits, pixels or floats.

A block's raw sums, as `plan/raw_sums.py` defines them, go to scratch. The epilogue corrects them
at the borders, or compares them straight away with a threshold that includes the correction.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import numpy as np

from popcnn.backends.cpu.ir import F32, I32, I64, Index, Value, maximum, minimum
from popcnn.backends.cpu.kernels import microkernels
from popcnn.backends.cpu.kernels.blocking import Tiling, choose_tiling, pack_panels
from popcnn.backends.cpu.kernels.convolution import Chunk, ConvWriter, Patch, Reduction
from popcnn.backends.cpu.kernels.microkernels import RawSumMicrokernel, RegisterTile
from popcnn.backends.cpu.kernels.scope import Access, Pixel, Word
from popcnn.backends.cpu.memory import ALIGNMENT, WORD, number_type
from popcnn.backends.rounding import divide_up, pad_last, round_up
from popcnn.graph import operations as ops
from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair
from popcnn.plan.raw_sums import border_classes, pixel_centres, raw_levels, weight_totals

# A tile's sums stream through the second-level cache. Larger tiles gather less input twice.
_LEAST_SUMS_BYTES, _MOST_SUMS_BYTES = 16 * 1024, 64 * 1024
_LONGEST_TABLE = 4096  # of border classes; along a longer side they are computed

_MOST_VECTORS = 4
_MOST_PIXELS = 8  # each takes an address register

# For one image, a large dense layer waits on memory, and hardware does not fetch across pages.
_CACHED_WEIGHTS = 256 * 1024
_PREFETCH_DISTANCE = 4096


class RawSumConv(ConvWriter, ABC):
    """The start of an epilogue on raw sums."""

    raw_offsets: Array  # for each channel, what `raw` leaves out of the raw sum

    @abstractmethod
    def raw(self, row: Index, column: Index, channel: int, lanes: int) -> Value:
        """Positions count from the tile and the block. With several images, a row is an image."""

    def prepare(self) -> None:
        self._classes = border_classes(self.conv)
        self._latest_border: tuple[Pixel, Index] | None = None
        with self.code.at_entry():
            self._corner = self.tiling.first_pixel(self.scope.tile)
        super().prepare()

    def source(self, pixel: Pixel, word: Word) -> dict[str, Value]:
        """The convolution's result, or the threshold on it if nothing else needs the sums."""
        conv, offsets, (top, left) = self.conv, self.raw_offsets, self._corner
        raw = self.raw(pixel.image + pixel.y - top, pixel.x - left, word.offset, word.lanes)
        if raw.type.is_float:  # its padding was 0, so there is nothing to correct
            return {conv.name: raw}

        border = self._border(pixel)
        direct = self.stage.direct_threshold
        if direct is not None and isinstance(threshold := direct.operation, ops.Threshold):
            # Less 1, since x86 compares integers only by `>`.
            levels = word.table(
                "levels", lambda: raw_levels(conv, threshold) - offsets - 1, raw.type * 0, border
            )
            return {direct.name: word.bits(raw > levels)}
        if conv.normalize is not None:
            if offsets.any():
                raw += word.table("offsets", lambda: offsets, raw.type * 0)
            centres = word.table("centres", lambda: pixel_centres(conv), F32, border)
            return {conv.name: (raw.to(F32) - centres) * float(conv.normalize.scale[0])}
        type = number_type(self.stage.domain)
        totals = word.table("totals", lambda: weight_totals(conv) - 2 * offsets, type, border)
        return {conv.name: raw.to(type) + raw.to(type) - totals}

    def _border(self, pixel: Pixel) -> Index:
        """Where a pixel's border class starts in a table, in elements. Its words share it."""
        if self._latest_border is None or self._latest_border[0] is not pixel:
            self._latest_border = pixel, self._along(0, pixel.y) + self._along(1, pixel.x)
        return self._latest_border[1]

    def _along(self, axis: int, position: Index) -> Index:
        classes, domain = self._classes[axis], self.stage.domain
        if classes.count == 1:
            return 0
        step = round_up(domain.channels, self.scope.word) * (1 if axis else self._classes[1].count)
        if domain.extent[axis] > _LONGEST_TABLE:
            past = maximum(position - classes.last_inner, 0)
            return (minimum(position, classes.first_inner) + past) * step
        starts = np.array(list(map(classes.class_of, range(domain.extent[axis]))))
        return self.scope.constant_item(f"borders {axis}", starts * step, position)


class BinaryConv(RawSumConv):
    """With groups, each block of channels lies in one group, whose input alone is gathered."""

    patch: Patch

    def gather(self, group: Index) -> None:
        """Brings the tile's input into scratch."""
        self.patch.gather(group)

    @abstractmethod
    def multiply(self, block: Index, channels: int) -> None:
        """Sums the first `channels` channels of a block for every pixel of the tile."""

    def prepare(self) -> None:
        super().prepare()
        if self.conv.groups == 1:
            self.gather(0)

    def write_block(self, index: Index, channels: int) -> None:
        if self.conv.groups > 1:
            block = self.code.value(index, I64)
            in_group = self.stage.domain.channels // (self.conv.groups * self.block)
            is_new_group = block.equals(self.scope.first_block) | (block % in_group).equals(0)
            with self.code.when(is_new_group):
                self.gather(block // in_group)
        self.multiply(index, channels)
        super().write_block(index, channels)

    def block_in_a_group(self, most: int) -> int:
        """The most whole words of channels that divide a group's filters."""
        filters = self.stage.domain.channels // self.conv.groups
        return next(block for block in range(most, 0, -WORD) if filters % block == 0)

    def choose_tiling(self, pitch: int, multiplied: Callable[[Pair], int]) -> Tiling:
        """With enough tasks for the threads, if a pixel's sums take `pitch` bytes."""
        domain = self.stage.domain
        work = math.prod(domain.extent) * divide_up(domain.channels, self.block)
        pixels = max(divide_up(work, self.scope.tasks), _LEAST_SUMS_BYTES // pitch)
        pixels = min(pixels, _MOST_SUMS_BYTES // pitch)
        return choose_tiling(self.stage, self.scope.most_images, pixels, multiplied)


class BroadcastConv(BinaryConv):
    """A register tile is a few pixels, or images of a dense layer, by up to four vectors."""

    micro: RawSumMicrokernel

    def __init__(self, access: Access) -> None:
        super().__init__(access)
        scope, conv, micro = self.scope, self.conv, self.micro
        channels, lanes = self.stage.domain.channels, micro.vector.lanes
        if conv.groups > 1:
            self.block = self.block_in_a_group(self.block)
        self.raw_offsets = micro.raw_offsets(conv)
        self._vectors = min(divide_up(channels, lanes), _MOST_VECTORS, self.block // lanes)
        self._pitch = min(round_up(channels, WORD), self.block) * micro.total.size  # of the sums
        pixels = min(micro.accumulators // self._vectors, _MOST_PIXELS)
        self.tiling = self.choose_tiling(self._pitch, lambda x: round_up(math.prod(x), pixels))
        self._pixels = min(pixels, scope.most_images * math.prod(self.tiling.extent))

        patch = self.patch = Patch(self, self.tiling.extent, conv.groups)
        origins, runs, run_steps, step_size = self._find_windows()
        self._origins = pad_last(origins, self._pixels)
        self._sums = scope.scratch(len(self._origins) * self._pitch)
        most = micro.unrolled(micro.most_unrolled)
        group = max(n for n in range(1, most + 1) if run_steps % n == 0)
        starts = (runs[:, None] + np.arange(0, run_steps, group) * step_size).reshape(-1)
        offsets, pitch = range(0, group * step_size, step_size), self._vectors * micro.vector.size
        self._reduction = Reduction(scope, starts, offsets, pitch, micro.flush_interval)

        entries = micro.pack(conv, planar=patch.planes > 1)
        self._panel = self._vectors * lanes
        self._weights = scope.constant("weights", lambda: pack_panels(entries, self._panel))
        self._streams_weights = self.tiling.extent == (1, 1) and entries.nbytes > _CACHED_WEIGHTS
        self._masks = None
        if micro.needs_mask and patch.run_size % step_size:
            wanted = np.full((1, len(runs), patch.run_size), 0xFF, np.uint8)
            self._masks = scope.constant("masks", lambda: microkernels.as_words(wanted))

    def multiply(self, block: Index, channels: int) -> None:
        code, images, pixels = self.code, self.scope.images, self._pixels
        filter_size = self._reduction.steps * self.micro.lane.size
        whole = len(self._origins) if isinstance(images, int) else images - images % pixels
        with code.loop(0, channels, self._panel) as channel, self._reduction.chunks() as chunk:
            panel = self._weights + (block * self.block + channel) * filter_size
            sums = self._sums + channel * self.micro.total.size
            with code.loop(0, whole, pixels) as first:
                self.patch.prefetch_next(first // pixels, len(self._origins) // pixels)
                self._register_tile(chunk, panel, sums, first, pixels)
            if isinstance(images, Value):
                with code.loop(whole, images) as image:
                    self._register_tile(chunk, panel, sums, image, 1)

    def raw(self, row: Index, column: Index, channel: int, lanes: int) -> Value:
        sums = self._sums + (row * self.tiling.extent[1] + column) * self._pitch
        total = self.micro.total
        return self.micro.raw((sums + channel * total.size).load(total * lanes))

    def _find_windows(self) -> tuple[Array, Array, int, int]:
        """Where in `_input` each pixel's window starts, and each run within a window.

        Also gives the steps in a run, and the bytes in a step.
        """
        patch, self._input = self.patch, self.patch.start
        return patch.origins(), patch.run_offsets(), divide_up(patch.run_size, I32.size), I32.size

    def _register_tile(
        self, chunk: Chunk, panel: Value, sums: Value, first: Index, pixels: int
    ) -> None:
        micro, reduction = self.micro, self._reduction
        origins = [
            (self._input + self.scope.constant_item("origins", self._origins, first + pixel), 0)
            for pixel in range(pixels)
        ]
        zeros = [self.code.value(0, micro.sum_type)] * self._vectors
        tile = RegisterTile(micro, pixels, zeros, holds_inputs=True)
        with reduction.groups_of(chunk, origins, panel) as (group, inputs, weights):
            if pixels == 1 and self._streams_weights:
                for line in range(0, reduction.group_size, ALIGNMENT):
                    (weights + (_PREFETCH_DISTANCE + line)).prefetch()
            mask = None if self._masks is None else partial(self._mask, self._masks, group)
            tile.multiply(inputs, reduction.offsets, weights, reduction.pitch, mask)

        width = micro.vector.lanes * micro.total.size
        parts = {
            pixel * self._pitch + column * width: micro.widen(accumulator.get())
            for pixel, row in enumerate(tile.rows)
            for column, accumulator in enumerate(row)
        }
        reduction.flush(chunk, sums + first * self._pitch, parts)

    def _mask(self, masks: Value, group: Index, step: int) -> Value:
        return masks + (group * len(self._reduction.offsets) + step) * I32.size


class ColourConv(BroadcastConv):
    """Its steps read a table for each pixel of the patch, as `ColourLookup` describes."""

    micro: microkernels.ColourLookup

    def gather(self, group: Index) -> None:
        super().gather(group)
        with self.code.loop(0, self.patch.rows * self.patch.columns) as pixel:
            place = self._input + pixel * self.micro.table.size
            colours = self.patch.start + pixel * self.patch.pixel_size
            place.store(self.micro.make_table(colours, self.patch.channel_size))

    def _find_windows(self) -> tuple[Array, Array, int, int]:
        patch, size, (height, width) = self.patch, self.micro.table.size, self.patch.window.size
        self._input = self.scope.scratch(patch.rows * patch.columns * size)
        runs = np.arange(height) * patch.columns * size
        return patch.origins() // patch.pixel_size * size, runs, width, size
