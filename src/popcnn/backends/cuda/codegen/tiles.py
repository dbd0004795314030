"""How a step is spread over the GPU: its `Work`, and the `Tile` that the work picks for a schedule.

Each kernel subclasses both. The pair at the end serves every step that has no convolution.
Times are rough cycles of one multiprocessor, with an H100's constants. Only their order matters.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import ClassVar

from popcnn.backends.cuda.codegen.source import instantiate
from popcnn.backends.cuda.codegen.target import LOAD_LATENCY, MEMORY_BYTES_PER_CYCLE, Target
from popcnn.backends.rounding import divide_up, round_up
from popcnn.graph.tensor import Format
from popcnn.graph.window import Pair
from popcnn.plan.summary import KernelChoice

THREADS = 256  # of a block: always in a single launch, and elsewhere unless a tile has its own
WIDEST_TILE = 128  # Filters and tables are padded to it, so that no tile reads past them.
_MOST_HELD_BYTES = 40  # for each of a thread's channels


class Schedule(Enum):
    """A way to run a plan. Each has kernels of its own, which are compiled together."""

    THROUGHPUT = "throughput"  # a kernel for each step, with large tiles
    LATENCY = "latency"  # the same, with small tiles
    SINGLE = "single"  # one kernel for all steps, with the small tiles and grid barriers


@dataclass(frozen=True, kw_only=True)
class Shape:
    """What one image asks of a step, whatever its kernel."""

    target: Target
    channels: int
    extent: Pair  # after the pool
    band: int = WIDEST_TILE  # neighbouring filters that read the same channels; no tile is wider
    taps: int = 1  # of the pool
    shares_columns: bool = False  # of the pool, with its neighbour: see `SharingColumns`
    held_bytes: int = 0  # that the epilogue keeps in registers for each value, across the main loop
    table_bytes: int = 0  # that it loads for each value
    stores_planes: bool = False  # whether it writes a few bits as bit planes
    traffic_bytes: int = 0

    @property
    def pixels(self) -> int:
        """The rows of the matrix product."""
        return self.extent[0] * self.extent[1]

    @property
    def padded_channels(self) -> int:
        return round_up(self.channels, WIDEST_TILE)


@dataclass(frozen=True, kw_only=True)
class Work(Shape, ABC):
    """All that the choice of a tile depends on, so that equal steps share one search."""

    # False where the best tiles need blocks of other sizes than `THREADS`.
    suits_single_launch: ClassVar[bool] = True

    @abstractmethod
    def choose_tile(self, schedule: Schedule) -> Tile: ...

    def ceiling(self, measured: Mapping[Format, float]) -> float | None:
        """MACs a second that its instruction can reach, given those of the binary kernels."""
        return None


@dataclass(frozen=True)
class Tile(ABC):
    """The arguments of a function template in kernels/, and what follows from them."""

    work: Work
    threads: int

    @abstractmethod
    def emit(self, step: str) -> str:
        """The template's instance for the struct named `step`."""

    @abstractmethod
    def grid(self, batch: int) -> int: ...

    @abstractmethod
    def busy_cycles(self, batch: int, blocks: int) -> float:
        """Its time if memory kept up."""

    @abstractmethod
    def choice(self, schedule: Schedule) -> KernelChoice:
        """What the summary says of it."""

    def running_blocks(self, batch: int) -> int:
        return min(self.grid(batch), self.work.target.multiprocessors)

    def cycles(self, batch: int, blocks: int) -> float:
        memory = batch * self.work.traffic_bytes / blocks / MEMORY_BYTES_PER_CYCLE
        return max(self.busy_cycles(batch, blocks), memory)

    @property
    def shared_bytes(self) -> int:
        return 0

    @property
    def resident_threads(self) -> int:
        """How many threads share a multiprocessor's registers."""
        return self.threads

    @property
    def largest_count(self) -> int:
        """Of the things in one image that it numbers in 32 bits: here, octets of channels."""
        return self.work.pixels * divide_up(self.work.channels, 8)


@dataclass(frozen=True)
class MatrixTile(Tile):
    """`rows` windows by `width` filters, with `depth` pieces of each window in registers."""

    rows: int
    width: int
    depth: int

    @property
    def groups(self) -> int:
        """Of `width` filters."""
        return divide_up(self.work.channels, self.width)

    def tiles(self, batch: int) -> int:
        """For each group."""
        return divide_up(batch * self.work.pixels, self.rows)

    def rounds(self, batch: int, blocks: int) -> int:
        """The tiles of the busiest block."""
        return divide_up(self.tiles(batch) * self.groups, blocks)


@dataclass(frozen=True, kw_only=True)
class ThreadWork(Work):
    """A step with no convolution: a function of elementwise.cuh."""

    function: str
    items: int  # that the function hands to threads
    shared_values: int = 1  # of each item, which a team of threads may share out

    def choose_tile(self, schedule: Schedule) -> Tile:
        """A team is as large as leaves each member a few values, or the GPU enough threads."""
        throughput = schedule is Schedule.THROUGHPUT
        each_member = 16 if throughput and self.items >= 4096 else 9 if self.taps > 1 else 2
        team = min(2 ** (divide_up(self.shared_values, each_member) - 1).bit_length(), 32)
        each = 4 if throughput and self.shared_values == 1 else 1
        if each > 1 and self.held_bytes:  # an epilogue, whose pixels are in registers at once
            fitting = (n for n in (4, 5, 3, 7, 2) if n * self.held_bytes <= _MOST_HELD_BYTES)
            each = next((n for n in fitting if self.pixels == 1 or self.pixels % n == 0), 1)
        return ThreadTile(self, THREADS, each, team)


@dataclass(frozen=True)
class ThreadTile(Tile):
    """A `team` of threads takes `each` items at a time."""

    work: ThreadWork
    each: int
    team: int

    @property
    def largest_count(self) -> int:
        """A large pool has more threads than its tensors have bytes."""
        return self.work.items * self.team

    def emit(self, step: str) -> str:
        return instantiate(self.work.function, step, self.threads, self.each, self.team)

    def grid(self, batch: int) -> int:
        return divide_up(batch * self.work.items * self.team, self.threads * self.each)

    def busy_cycles(self, batch: int, blocks: int) -> float:
        items = divide_up(batch * self.work.items * self.team, blocks * self.threads)
        rounds = divide_up(self.work.shared_values, self.team)
        return rounds * (LOAD_LATENCY + 100 * max(items, self.each))

    def choice(self, schedule: Schedule) -> KernelChoice:
        return KernelChoice(self.work.function)
