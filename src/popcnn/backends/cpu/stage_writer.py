"""A stage's code: gather a tile, then multiply it and run the epilogue, block by block."""

from __future__ import annotations

import math

from popcnn.backends.cpu import routines
from popcnn.backends.cpu.access import Access
from popcnn.backends.cpu.epilogue import Epilogue, Source
from popcnn.backends.cpu.ir import I64, Index, Value, minimum
from popcnn.backends.cpu.products.base import Multiplier
from popcnn.backends.cpu.products.choice import number_multiplier, sign_multiplier
from popcnn.backends.cpu.products.depthwise import ChannelProducts, DepthwiseMultiplier
from popcnn.backends.cpu.products.numbers import NumberMultiplier
from popcnn.backends.cpu.products.sign_sums import SignSums
from popcnn.backends.cpu.ranking import ranked
from popcnn.backends.cpu.resampling import resampled
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.tiling import Tiling, choose_tiling
from popcnn.graph.operations import Rearrange, Resample, Rescale, TopK
from popcnn.graph.tensor import BINARY
from popcnn.plan.stage import Stage

# For a stage with no conv.
_BLOCK = 64
_TILE_PIXELS = 256

# An epilogue that runs on registers is written once for each of them, so it must be short.
_MOST_UNROLLED_STEPS = 8
_STEPS_OF_A_RESCALE = 3


class StageWriter:
    """Joins the epilogue to its source: a conv, a routine, or nothing but memory."""

    def __init__(self, scope: Scope, stage: Stage, access: Access, group: int) -> None:
        self._scope, self._stage, self._epilogue = scope, stage, Epilogue(scope, stage, access)
        self._images = scope.images if group > 1 else 1
        self._access, self._shares_blocks = access, True
        self._source: Source
        self.multiplier: Multiplier | None = None
        self.tiling: Tiling
        conv = stage.conv
        if conv is None:
            self.tiling = choose_tiling(stage, group, _TILE_PIXELS, math.prod)
            self._source = self._routine(access)
            return
        place = access.place(conv.source)
        if conv is not None and conv.kernel.weights != BINARY:
            steps = sum(
                _STEPS_OF_A_RESCALE if isinstance(node.operation, Rescale) else 1
                for node in stage.epilogue
            )
            is_short = steps + len(stage.stores) <= _MOST_UNROLLED_STEPS
            fused = self._epilogue if is_short and access.is_plain and not stage.pools else None
            numbers = number_multiplier(scope, stage, conv, place, group, fused)
            self.multiplier, self._source = numbers, numbers.sums
        else:
            signs = sign_multiplier(scope, stage, conv, place, group)
            self.multiplier, self._source = signs, SignSums(scope, stage, conv, signs)
        self.tiling = self.multiplier.tiling
        self._groups = 1 if conv is not None and conv.kernel.weights != BINARY else conv.groups
        if self._groups == 1:
            self.multiplier.gather(self._images)

    def chain(self, stage: Stage, access: Access) -> None:
        """Computes the tile of a depthwise stage that this stage's product is about to read."""
        host, scope, tiling = self.multiplier, self._scope, self.tiling
        assert stage.conv is not None
        assert isinstance(host, NumberMultiplier)
        (top, left), (rows, columns) = tiling.first_pixel(scope.tile), tiling.extent
        ((result, _),), width = access.destinations, stage.domain.extent[1]
        scope.keep_in_scratch(result, top * width + left, (rows - 1) * width + columns)
        source, loop = access.place(stage.conv.source), ChannelProducts(scope.target)
        epilogue = Epilogue(scope, stage, access)
        depthwise = DepthwiseMultiplier(scope, stage, source, 1, loop, epilogue, tiling)
        depthwise.gather(1)
        depthwise.multiply(1, 0, stage.domain.channels)
        if columns == width and tiling.grid[0] > 1:
            host.fetch_meanwhile(*depthwise.input_of_next_tile())
        self._shares_blocks = False  # or each thread would compute the tile again

    def write(self) -> int:
        """Writes the loop over blocks of channels, and gives the number that threads may share."""
        scope, block = self._scope, self.multiplier.block if self.multiplier else _BLOCK
        with scope.code.when(scope.first_block.equals(0)):
            self._access.clear_frames(self._images, self.tiling.count)
        whole, rest = divmod(self._stage.domain.channels, block)
        end = scope.end_block if self._shares_blocks else scope.code.value(whole + 1, I64)
        if whole:
            with scope.code.loop(scope.first_block, minimum(end, whole)) as index:
                self._write_block(index if whole > 1 else 0, block, block)
        if rest:
            with scope.code.when(end > whole):
                self._write_block(whole, block, rest)
        return whole + bool(rest) if self._shares_blocks else 1

    def _write_block(self, index: Index, block: int, channels: int) -> None:
        if self.multiplier is not None:
            if self._groups > 1:
                self._gather_if_new_group(self.multiplier, self._scope.code.value(index, I64))
            self.multiplier.multiply(self._images, index, channels)
        if self.multiplier is None or not self.multiplier.finishes:
            self._epilogue.write(self.tiling, self._source, self._images, index * block, channels)

    def _gather_if_new_group(self, multiplier: Multiplier, block: Value) -> None:
        in_group = self._stage.domain.channels // (self._groups * multiplier.block)
        with self._scope.code.when(
            block.equals(self._scope.first_block) | (block % in_group).equals(0)
        ):
            multiplier.gather(self._images, block // in_group)

    def _routine(self, access: Access) -> Source:
        node = self._stage.standalone
        if node is None:
            return lambda pixel, word: {}
        if isinstance(node.operation, Rearrange):
            return routines.rearranged(self._scope, access, node, node.operation)
        if isinstance(node.operation, Resample):
            return resampled(self._scope, access, node, node.operation)
        if isinstance(node.operation, TopK):
            self._shares_blocks = False  # or each thread would rank the tile again
            return ranked(self._scope, access, node, node.operation, self.tiling, self._images)
        return routines.softmax(self._scope, access, node, self.tiling, self._images)
