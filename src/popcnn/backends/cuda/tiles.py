"""The ways to spread a step over the GPU. Each mirrors a function template in kernels/."""

from __future__ import annotations

from dataclasses import dataclass

from popcnn.backends.cuda.layouts import instantiate
from popcnn.backends.cuda.target import Target
from popcnn.backends.cuda.work import DepthwiseWork, NumberWork, SignWork, ThreadWork
from popcnn.backends.rounding import divide_up, even_share
from popcnn.graph.tensor import BINARY


@dataclass(frozen=True)
class WarpgroupTile:
    """64 rows by `width` channels on wgmma."""

    work: SignWork
    width: int
    warpgroups: int
    depth: int

    @property
    def threads(self) -> int:
        return 128 * self.warpgroups

    @property
    def columns(self) -> int:
        return self.width + (16 if self.work.operand == BINARY else 0)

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

    work: SignWork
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
class NumberTile:
    """Float or int8 filters: `width` of them in shared memory, `chunk` steps at a time.

    Each of `teams` teams of `split` warps takes `warp_rows` rows, `depth` steps to a pass.
    """

    work: NumberWork
    width: int
    teams: int
    warp_rows: int
    split: int
    depth: int
    chunk: int
    on_wgmma: bool
    blocks_each: int = 1  # for each multiprocessor

    @property
    def threads(self) -> int:
        return 32 * self.teams * self.split

    @property
    def rows(self) -> int:
        return self.teams * (self.warp_rows - self.work.shares_columns)

    @property
    def groups(self) -> int:
        return divide_up(self.work.channels, self.width)

    @property
    def passes(self) -> int:
        return divide_up(self.work.steps, self.split * self.depth)

    @property
    def streams(self) -> bool:
        """Whether the filters pass through shared memory again for every tile."""
        return self.chunk < self.passes * self.split * self.depth

    @property
    def step_bytes(self) -> int:
        return self.width * 32 * self.work.slices

    @property
    def scratch_bytes(self) -> int:
        return self.threads // 32 * self.warp_rows * self.width * 4 if self.split > 1 else 0

    @property
    def shared_bytes(self) -> int:
        return (2 if self.streams else 1) * self.chunk * self.step_bytes + self.scratch_bytes

    def tiles(self, batch: int) -> int:
        return divide_up(batch * self.work.pixels, self.rows)

    def grid(self, batch: int, target: Target) -> int:
        room = target.multiprocessors * self.blocks_each // self.groups
        return self.groups * even_share(self.tiles(batch), max(room, 1))

    def spell(self, step: str) -> str:
        shape = (self.warp_rows // 16, self.width // 4, self.split, self.depth, self.chunk)
        return instantiate("number_product", step, self.threads, *shape, int(self.on_wgmma))


@dataclass(frozen=True)
class DepthwiseTile:
    """A thread takes eight channels of a column of `strip` pixels, and `each` such items."""

    work: DepthwiseWork
    threads: int
    strip: int
    each: int = 1
    blocks_each: int = 1  # for each multiprocessor

    @property
    def shared_bytes(self) -> int:
        return self.work.window.taps * 128

    def items(self, batch: int) -> int:
        """For one plane of channels."""
        (height, width), lanes = self.work.extent, min(divide_up(self.work.channels, 8), 4)
        return batch * divide_up(height, self.strip) * width * lanes

    def grid(self, batch: int, target: Target) -> int:
        planes = divide_up(self.work.channels, 32)
        return planes * divide_up(self.items(batch), self.threads * self.each)

    def spell(self, step: str) -> str:
        return instantiate("depthwise", step, self.threads, self.strip)


@dataclass(frozen=True)
class ThreadTile:
    """A step with no product, in which a `team` of threads takes `each` items at a time."""

    work: ThreadWork
    threads: int
    each: int = 1
    team: int = 1
    shared_bytes = 0

    def grid(self, batch: int, target: Target) -> int:
        return divide_up(batch * self.work.items * self.team, self.threads * self.each)

    def spell(self, step: str) -> str:
        return instantiate(self.work.function, step, self.threads, self.each, self.team)


Tile = WarpgroupTile | WarpTile | NumberTile | DepthwiseTile | ThreadTile
