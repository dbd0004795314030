"""The ways to spread a step over the GPU. Each mirrors a function template in kernels/."""

from __future__ import annotations

from dataclasses import dataclass

from popcnn.backends.cuda.layouts import instantiate
from popcnn.backends.cuda.target import Target
from popcnn.backends.rounding import divide_up
from popcnn.graph.tensor import Kind


@dataclass(frozen=True)
class Work:
    """What one image asks of a step."""

    channels: int
    pixels: int  # after the pool: the rows of the matrix product
    taps: int = 1  # of the pool
    operand: Kind | None = None  # None if there is no product
    steps: int = 0  # matrix instructions along one window
    held_bytes: int = 0  # that the epilogue keeps in registers for each value, across the product
    table_bytes: int = 0  # that it loads for each value
    traffic_bytes: int = 0

    @property
    def blocks(self) -> int:
        return divide_up(self.steps, 2)


@dataclass(frozen=True)
class WarpgroupTile:
    """64 rows by `width` channels on wgmma."""

    work: Work
    width: int
    warpgroups: int
    depth: int

    @property
    def threads(self) -> int:
        return 128 * self.warpgroups

    @property
    def columns(self) -> int:
        return self.width + (16 if self.work.operand is Kind.BITS else 0)

    @property
    def groups(self) -> int:
        return divide_up(self.work.channels, self.width)

    @property
    def shared_bytes(self) -> int:
        return self.work.blocks * self.columns * 64

    def tiles(self, batch: int) -> int:
        return divide_up(batch * self.work.pixels, 64)

    def grid(self, batch: int, target: Target) -> int:
        return self.groups * min(self.tiles(batch), max(target.multiprocessors // self.groups, 1))

    def spell(self, step: str) -> str:
        return instantiate("warpgroup_product", step, self.threads, self.width // 4, self.depth)


@dataclass(frozen=True)
class WarpTile:
    """`rows` by `width` channels on one warp, or on `split` warps that share out the window."""

    work: Work
    threads: int
    rows: int
    width: int
    split: int
    depth: int

    @property
    def groups(self) -> int:
        return divide_up(self.work.channels, self.width)

    @property
    def teams(self) -> int:
        return self.threads // 32 // self.split

    @property
    def shared_bytes(self) -> int:
        return self.threads // 32 * self.rows * self.width * 4 if self.split > 1 else 0

    def tasks(self, batch: int) -> int:
        return divide_up(batch * self.work.pixels, self.rows) * self.groups

    def grid(self, batch: int, target: Target) -> int:
        # In a multiple of `groups`, a block's warps share their filters through the L1 cache.
        full = target.multiprocessors
        return min(self.tasks(batch), full - full % self.groups if 8 * self.groups < full else full)

    def spell(self, step: str) -> str:
        shape = (self.rows // 16, self.width // 4, self.split, self.depth)
        return instantiate("warp_product", step, self.threads, *shape)


@dataclass(frozen=True)
class ThreadTile:
    """A step with no product, in which a thread takes `each` items at a time."""

    work: Work
    function: str
    threads: int
    items: int  # of one image
    each: int = 1
    shared_bytes = 0

    def grid(self, batch: int, target: Target) -> int:
        return divide_up(batch * self.items, self.threads * self.each)

    def spell(self, step: str) -> str:
        return instantiate(self.function, step, self.threads, self.each)


Tile = WarpgroupTile | WarpTile | ThreadTile
