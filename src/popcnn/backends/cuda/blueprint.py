"""All that a plan becomes before any GPU is touched: source, constants, and what to launch."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from popcnn.backends.cuda import cost_model, number_costs, source
from popcnn.backends.cuda.choices import describe
from popcnn.backends.cuda.constants import Constants
from popcnn.backends.cuda.filters import runs_binary
from popcnn.backends.cuda.number_filters import reads_whole_pixels
from popcnn.backends.cuda.placement import place_tensors
from popcnn.backends.cuda.product_steps import takes_in_pool
from popcnn.backends.cuda.segments import Segment
from popcnn.backends.cuda.steps import make_steps
from popcnn.backends.cuda.target import Target
from popcnn.backends.cuda.tiles import ThreadTile, Tile
from popcnn.backends.cuda.work import DepthwiseWork, NumberWork, SignWork, ThreadWork, Work
from popcnn.backends.rounding import divide_up, even_share
from popcnn.errors import DeviceError, ModelError
from popcnn.graph.graph import Graph
from popcnn.graph.tensor import BINARY, FLOAT32, INT8, UINT8
from popcnn.plan.convolutions import Kernel
from popcnn.plan.fusion import make_plan
from popcnn.plan.stage import Plan
from popcnn.plan.summary import KernelChoice
from popcnn.transforms.optimize import optimize

# Kernels use 32-bit offsets, and their one argument may take 32,764 bytes.
MAX_ARRAY_BYTES = 2**31
MAX_SLOTS = 4000
_THREADS = 256
_UNIT_STEPS = 6  # to a translation unit, so that a long network compiles on all cores
_FULL_LOAD_PIXELS = 2**20


@dataclass(frozen=True)
class Launch:
    module: str
    kernel: str
    blocks: int
    threads: int
    shared_bytes: int
    caller_slots: tuple[int, ...] = ()  # which a CUDA graph must update when those arrays move
    is_cooperative: bool = False
    unit: int = 0  # the part of its module that is compiled apart
    images: int = 0  # if it takes a slice of the batch
    offsets: tuple[
        tuple[int, int], ...
    ] = ()  # then, slots and the bytes that come before the slice


class Family(Enum):
    """Kernels that are compiled together."""

    THROUGHPUT = "throughput"  # a kernel for each step, with large tiles
    LATENCY = "latency"  # the same, with small tiles
    SINGLE = "single"  # one kernel for all steps, with the small tiles and grid barriers


KERNELS = (
    Kernel(BINARY, BINARY, runs_binary, sums_once=True),
    Kernel(UINT8, BINARY, lambda conv: conv.is_plain, takes_pixels=True, sums_once=True),
    Kernel(FLOAT32, BINARY, lambda conv: conv.is_plain, sums_once=True),
    Kernel(UINT8, INT8),
    Kernel(
        FLOAT32,
        FLOAT32,
        takes_pixels=True,
        recomputes=reads_whole_pixels,
        takes_in_pool=takes_in_pool,
    ),
)


def plan_for_gpu(graph: Graph) -> Plan:
    return make_plan(optimize(graph), KERNELS, after_pools=True)


class Blueprint:
    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self.target = plan, target
        self.placement = place_tensors(plan, target)
        constants = Constants()
        self.steps = list(make_steps(plan, self.placement, constants, target.halves))
        self.constants = constants.content
        self.forced = _forced_family()
        self._tile = functools.cache(functools.partial(_tile, target=target))
        self._tiles: dict[Family, list[Tile]] = {}
        counts = map(_largest_count, self.tiles(Family.THROUGHPUT) + self.tiles(Family.LATENCY))
        largest = max(*self.placement.buffer_bytes, *self.placement.caller_bytes, *counts)
        if max(largest, len(self.constants)) > MAX_ARRAY_BYTES:
            raise ModelError(
                "on a GPU, one image's tensor, and all weights together, may take at most 2 GiB. "
                "Use a smaller input, or the device cpu"
            )
        if self.placement.slots > MAX_SLOTS:
            raise ModelError(
                f"on a GPU, a network may have {MAX_SLOTS:,} inputs, outputs and buffers. "
                f"Trace fewer layers at a time, or use the device cpu"
            )
        self.max_batch = MAX_ARRAY_BYTES // largest

    def tiles(self, family: Family) -> list[Tile]:
        """One for each step, chosen when they are first wanted."""
        if family not in self._tiles:
            self._tiles[family] = [self._tile(step.work, family) for step in self.steps]
        return self._tiles[family]

    @property
    def families(self) -> list[Family]:
        """Those that `launches` can ask for. A single launch that loses at batch 1 never wins."""
        if self.forced:
            return [self.forced]
        return [f for f in Family if f is not Family.SINGLE or self._prefers_single_launch(1)]

    def launches(self, batch: int) -> list[Launch]:
        """The fastest way to run a batch: one launch, or one for each step and slice."""
        if self.forced is Family.SINGLE or (
            Family.SINGLE in self.families and self._prefers_single_launch(batch)
        ):
            return [self.single_launch()]
        launches: list[Launch] = []
        for segment, indices in itertools.groupby(range(len(self.steps)), self._segment_of):
            if segment and batch > 1.5 * segment.images:
                launches += self._sliced_launches(segment, list(indices), batch)
            else:
                launches += self.step_launches(batch, indices)
        return launches

    def single_launch(self) -> Launch:
        shared_bytes = max(tile.shared_bytes for tile in self.tiles(Family.SINGLE))
        shape = (self.target.multiprocessors, _THREADS, shared_bytes)
        return Launch(Family.SINGLE.value, source.NETWORK_KERNEL, *shape, is_cooperative=True)

    def step_launches(self, batch: int, indices: Iterable[int]) -> list[Launch]:
        return [self.step_launch(i, self._best_family(i, batch)[0], batch) for i in indices]

    def step_launch(self, index: int, family: Family, batch: int) -> Launch:
        tile = self.tiles(family)[index]
        shape = (tile.grid(batch, self.target), tile.threads, tile.shared_bytes)
        kernel, slots = source.step_kernel_name(index), self.steps[index].caller_slots
        return Launch(family.value, kernel, *shape, slots, unit=index // _UNIT_STEPS)

    def choices(self) -> list[KernelChoice]:
        """The kernels for a large batch. A stage's last step is the stage itself."""
        tiles = self.tiles(self.forced or Family.THROUGHPUT)
        by_stage = {
            step.stage: describe(tile, self.target, self.forced not in (None, Family.THROUGHPUT))
            for step, tile in zip(self.steps, tiles, strict=True)
        }
        return list(by_stage.values())

    def write_units(self, family: Family, headers: Sequence[str] = source.HEADERS) -> list[str]:
        prelude = source.prelude(self.target, self.placement.slots, headers)
        steps = list(zip(range(len(self.steps)), self.steps, self.tiles(family), strict=True))
        if family is Family.SINGLE:
            return [prelude + source.network_kernel(steps)]
        starts = range(0, len(steps), _UNIT_STEPS)
        return [prelude + source.step_kernels(steps[at : at + _UNIT_STEPS]) for at in starts]

    def _segment_of(self, index: int) -> Segment | None:
        return next(
            (s for s in self.placement.segments if self.steps[index].stage in s.stages), None
        )

    def _sliced_launches(
        self, segment: Segment, indices: list[int], batch: int
    ) -> Iterator[Launch]:
        share, places = even_share(batch, segment.images), self.placement.segments[segment]
        for first in range(0, batch, share):
            images = min(share, batch - first)
            offsets = tuple((place.slot, first * place.layout.image_bytes) for place in places)
            for launch in self.step_launches(images, indices):
                yield replace(launch, images=images, offsets=offsets)

    def _best_family(self, index: int, batch: int) -> tuple[Family, float]:
        cycles = {
            family: cost_model.kernel_cycles(self.tiles(family)[index], batch, self.target)
            for family in (Family.THROUGHPUT, Family.LATENCY)
            if self.forced in (None, family)
        }
        return min(cycles.items(), key=lambda item: item[1])

    def _prefers_single_launch(self, batch: int) -> bool:
        if any(isinstance(step.work, NumberWork | DepthwiseWork) for step in self.steps):
            return False  # their kernels want blocks of different sizes
        together = sum(
            cost_model.single_launch_cycles(tile, batch, self.target)
            for tile in self.tiles(Family.SINGLE)
        )
        return together <= sum(self._best_family(i, batch)[1] for i in range(len(self.steps)))


def _forced_family() -> Family | None:
    name = os.environ.get("POPCNN_CUDA_SCHEDULE", "").strip().lower()
    names = [family.value for family in Family]
    if name and name not in names:
        raise DeviceError(f"POPCNN_CUDA_SCHEDULE is {name!r}. Use one of {', '.join(names)}")
    return Family(name) if name else None


def _largest_count(tile: Tile) -> int:
    """Of an image's octets or threads, which kernels number in 32 bits too.

    A large pool has more threads than its tensors have bytes.
    """
    if isinstance(tile, ThreadTile):
        return tile.work.items * tile.team
    return tile.work.pixels * divide_up(tile.work.channels, 8)


def _tile(work: Work, family: Family, target: Target) -> Tile:
    throughput, single = family is Family.THROUGHPUT, family is Family.SINGLE
    match work:
        case SignWork() if throughput:
            return cost_model.throughput_tile(work, target)
        case SignWork():
            return cost_model.latency_tile(work, target, _THREADS if single else 2 * _THREADS)
        case NumberWork():
            batch = min(divide_up(_FULL_LOAD_PIXELS, work.pixels), 256) if throughput else 1
            return number_costs.product_tile(work, target, batch, _THREADS if single else None)
        case DepthwiseWork():
            return number_costs.depthwise_tile(work, _THREADS if single else None, throughput)
    assert isinstance(work, ThreadWork)
    return cost_model.thread_tile(work, _THREADS, throughput)
