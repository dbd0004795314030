"""What every product offers the rest of a kernel, and the loop nest that all of them share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from popcnn.backends.cpu.ir import I32, I64, Index, Type, Value, minimum
from popcnn.backends.cpu.memory import ALIGNMENT
from popcnn.backends.cpu.products.arithmetic import InnerLoop
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.tiling import Tiling
from popcnn.backends.rounding import divide_up, even_share
from popcnn.graph.tensor import Array
from popcnn.plan.stage import Stage

# A tile's sums stream through the second-level cache. Larger tiles gather less twice.
_LEAST_SUMS_BYTES, _MOST_SUMS_BYTES = 16 * 1024, 64 * 1024


class Multiplier(ABC):
    """Writes a product's code. The kernel gathers a tile, then multiplies it block by block."""

    inner_loop: InnerLoop
    tiling: Tiling
    block: int  # channels
    finishes = False  # whether `multiply` runs the epilogue itself
    handicaps: tuple[str, ...] = ()  # why it is slower than its inner loop could be

    @abstractmethod
    def gather(self, images: Index, group: Index = 0) -> None:
        """Brings the tile's input into scratch: for grouped +-1 filters, one group's."""

    @abstractmethod
    def multiply(self, images: Index, block: Index, channels: int) -> None:
        """Sums the first `channels` channels of a block for every pixel of the tile."""


class SignMultiplier(Multiplier):
    """For +-1 filters."""

    raw_type: Type
    raw_offsets: Array  # for each channel, what `raw` leaves out of the raw sum

    @abstractmethod
    def raw(self, row: Index, column: Index, channel: int, lanes: int) -> Value:
        """Raw sums, as `plan.raw_sums` defines them, less `raw_offsets`.

        Positions count from the tile and the block. In a tile of several images, a row is an image.
        """


@dataclass(frozen=True)
class Chunk:
    """The part of a window that accumulators can sum without overflow."""

    first: Index  # group
    end: Index
    is_first: Value | None  # None if it is the only one


class Reduction:
    """A window, cut into groups of steps that are unrolled, and the groups into chunks.

    A chunk's weights stay in the first-level cache while every pixel of the tile meets them.
    """

    def __init__(self, scope: Scope, offsets: Array, group: int, most_steps: int) -> None:
        """Each group of `group` steps has an offset: the bytes from the window's origin."""
        self._scope, self._offsets = scope, offsets
        self.group = group
        self.groups = len(self._offsets)
        self.steps = self.groups * group
        self._chunk = even_share(self.groups, most_steps // group)
        self.chunk_count = divide_up(self.groups, self._chunk)

    @contextmanager
    def chunks(self) -> Iterator[Chunk]:
        with self._scope.code.loop(0, self.groups, self._chunk) as first:
            is_first = first.equals(0) if isinstance(first, Value) else None
            yield Chunk(first, minimum(first + self._chunk, self.groups), is_first)

    def offset(self, group: Index) -> Index:
        """Where a group's input starts, in bytes from the window's origin."""
        stride = int(self._offsets[min(1, self.groups - 1)])
        if np.array_equal(self._offsets, np.arange(self.groups) * stride):
            return group * stride
        return self._scope.constant(self, lambda: self._offsets.astype(np.int64)).item(group)

    def prefetch_next(
        self, chunk: Chunk, weights: Value, step_size: int, lap: Index, laps: int
    ) -> None:
        """Fetches a little of the next chunk's weights, so that `laps` over this one fetch all."""
        group_size = self.group * step_size
        lines = min(divide_up(self._chunk * group_size, laps * ALIGNMENT), self._chunk)
        start = weights + chunk.end * group_size + lap * (lines * ALIGNMENT)
        for line in range(lines):
            (start + line * ALIGNMENT).prefetch()

    def add_to_sums(self, chunk: Chunk, sums: Value, parts: dict[int, Value]) -> dict[int, Value]:
        """Adds vectors to the sums at their offsets, which start as 0, and gives the results."""
        if chunk.is_first is not None:
            size = max(offset + part.type.size for offset, part in parts.items())
            zeros = self._scope.constant(("zeros", size), lambda: np.zeros(size, np.uint8))
            earlier = chunk.is_first.choose(zeros, sums)
            parts = {at: part + (earlier + at).load(part.type) for at, part in parts.items()}
        for offset, part in parts.items():
            (sums + offset).store(part)
        return parts


def tile_pixels(scope: Scope, stage: Stage, block: int, pitch: int) -> int:
    """The most pixels in a tile, if one's sums take `pitch` bytes and each thread wants tasks."""
    blocks = divide_up(stage.domain.channels, block)
    share = divide_up(math.prod(stage.domain.extent) * blocks, scope.tasks)
    return min(max(share, _LEAST_SUMS_BYTES // pitch), _MOST_SUMS_BYTES // pitch)


def index_table(scope: Scope, key: str, offsets: Array, index: Index) -> Value:
    """`offsets[index]`, from a constant table."""
    narrow = offsets.max() < 2**31
    table = scope.constant(key, lambda: offsets.astype(np.int32 if narrow else np.int64))
    return table.item(index, I32 if narrow else I64).to(I64)
