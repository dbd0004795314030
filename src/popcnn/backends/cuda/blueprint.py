"""All that a plan becomes before any GPU is touched: source, constants, and what to launch."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from popcnn.backends.cuda import cost_model, source
from popcnn.backends.cuda.choices import describe
from popcnn.backends.cuda.constants import Constants
from popcnn.backends.cuda.placement import place_tensors
from popcnn.backends.cuda.steps import Step, make_steps
from popcnn.backends.cuda.target import Target
from popcnn.backends.cuda.tiles import ThreadTile, Tile
from popcnn.errors import DeviceError, ModelError
from popcnn.plan.stage import Plan
from popcnn.plan.summary import KernelChoice

# Kernels use 32-bit offsets, and their one argument may take 32,764 bytes.
MAX_ARRAY_BYTES = 2**31
MAX_SLOTS = 4000
_THREADS = 256


@dataclass(frozen=True)
class Launch:
    module: str
    kernel: str
    blocks: int
    threads: int
    shared_bytes: int
    caller_slots: tuple[int, ...] = ()  # which a CUDA graph must update when those arrays move
    is_cooperative: bool = False


class Family(Enum):
    """Kernels that are compiled together."""

    THROUGHPUT = "throughput"  # a kernel for each step, with large tiles
    LATENCY = "latency"  # the same, with small tiles
    SINGLE = "single"  # one kernel for all steps, with the small tiles and grid barriers


class Blueprint:
    def __init__(self, plan: Plan, target: Target) -> None:
        self.target = target
        self.placement = place_tensors(plan)
        constants = Constants()
        self.steps = list(make_steps(plan, self.placement, constants))
        self.constants = constants.content
        largest = max(self.placement.buffer_bytes + self.placement.caller_bytes)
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
        self.tiles = {
            family: [_tile(step, family, target) for step in self.steps] for family in Family
        }
        self._forced = _forced_family()

    @property
    def families(self) -> list[Family]:
        """Those that `launches` can ask for. A single launch that loses at batch 1 never wins."""
        if self._forced:
            return [self._forced]
        return [f for f in Family if f is not Family.SINGLE or self._prefers_single_launch(1)]

    def launches(self, batch: int) -> list[Launch]:
        """The fastest way to run a batch: one launch, or one for each step."""
        if self._forced is Family.SINGLE or (
            Family.SINGLE in self.families and self._prefers_single_launch(batch)
        ):
            return [self.single_launch()]
        return self.step_launches(batch)

    def single_launch(self) -> Launch:
        shared_bytes = max(tile.shared_bytes for tile in self.tiles[Family.SINGLE])
        shape = (self.target.multiprocessors, _THREADS, shared_bytes)
        return Launch(Family.SINGLE.value, source.NETWORK_KERNEL, *shape, is_cooperative=True)

    def step_launches(self, batch: int) -> list[Launch]:
        return [
            self.step_launch(index, self._best_family(index, batch)[0], batch)
            for index in range(len(self.steps))
        ]

    def step_launch(self, index: int, family: Family, batch: int) -> Launch:
        tile = self.tiles[family][index]
        shape = (tile.grid(batch, self.target), tile.threads, tile.shared_bytes)
        return Launch(
            family.value, source.step_kernel_name(index), *shape, self.steps[index].caller_slots
        )

    def choices(self) -> list[KernelChoice]:
        """The kernels for a large batch. A stage's last step is the stage itself."""
        tiles = self.tiles[self._forced or Family.THROUGHPUT]
        by_stage = {
            step.stage: describe(tile, self.target, self._forced not in (None, Family.THROUGHPUT))
            for step, tile in zip(self.steps, tiles, strict=True)
        }
        return list(by_stage.values())

    def write_source(self, family: Family, headers: Sequence[str] = source.HEADERS) -> str:
        kernels = source.network_kernel if family is Family.SINGLE else source.step_kernels
        prelude = source.prelude(self.target, self.placement.slots, headers)
        return "\n".join([prelude, source.step_structs(self.steps), kernels(self.tiles[family])])

    def _best_family(self, index: int, batch: int) -> tuple[Family, float]:
        cycles = {
            family: cost_model.kernel_cycles(self.tiles[family][index], batch, self.target)
            for family in (Family.THROUGHPUT, Family.LATENCY)
            if self._forced in (None, family)
        }
        return min(cycles.items(), key=lambda item: item[1])

    def _prefers_single_launch(self, batch: int) -> bool:
        together = sum(
            cost_model.single_launch_cycles(tile, batch, self.target)
            for tile in self.tiles[Family.SINGLE]
        )
        return together <= sum(self._best_family(i, batch)[1] for i in range(len(self.steps)))


def _forced_family() -> Family | None:
    name = os.environ.get("POPCNN_CUDA_SCHEDULE", "").strip().lower()
    names = [family.value for family in Family]
    if name and name not in names:
        raise DeviceError(f"POPCNN_CUDA_SCHEDULE is {name!r}. Use one of {', '.join(names)}")
    return Family(name) if name else None


def _tile(step: Step, family: Family, target: Target) -> Tile:
    if step.work.operand is None:
        each = 4 if family is Family.THROUGHPUT else 1
        return ThreadTile(step.work, step.function, _THREADS, step.items, each)
    if family is Family.THROUGHPUT:
        return cost_model.throughput_tile(step.work, target)
    threads = _THREADS if family is Family.SINGLE else 2 * _THREADS
    return cost_model.latency_tile(step.work, target, threads)
