"""All that a plan becomes before any GPU is touched: source, constants, and what to launch."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from importlib import resources

from popcnn.backends.cuda import cost_model
from popcnn.backends.cuda.constants import Constants
from popcnn.backends.cuda.placement import place_tensors
from popcnn.backends.cuda.steps import Step, make_steps
from popcnn.backends.cuda.target import Path, Target
from popcnn.backends.cuda.tiles import ThreadTile, Tile, WarpgroupTile
from popcnn.errors import DeviceError, ModelError
from popcnn.graph.tensor import Kind
from popcnn.plan.stage import Plan
from popcnn.plan.summary import KernelChoice

HEADERS = (
    "ptx",
    "values",
    "layouts",
    "epilogue",
    "geometry",
    "barriers",
    "warp_sums",
    "warp_product",
    "warpgroup_product",
    "elementwise",
)
# Kernels use 32-bit offsets.
MAX_ARRAY_BYTES = 2**31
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
        return Launch(Family.SINGLE.value, "network", *shape, is_cooperative=True)

    def step_launches(self, batch: int) -> list[Launch]:
        return [
            self.step_launch(index, self._best_family(index, batch)[0], batch)
            for index in range(len(self.steps))
        ]

    def step_launch(self, index: int, family: Family, batch: int) -> Launch:
        tile = self.tiles[family][index]
        shape = (tile.grid(batch, self.target), tile.threads, tile.shared_bytes)
        return Launch(family.value, f"step{index}", *shape, self.steps[index].caller_slots)

    def choices(self) -> list[KernelChoice]:
        """The kernels for a large batch. A stage's last step is the stage itself."""
        tiles = self.tiles[self._forced or Family.THROUGHPUT]
        by_stage = {
            step.stage: describe(tile, self.target, is_forced=self._forced is not None)
            for step, tile in zip(self.steps, tiles, strict=True)
        }
        return list(by_stage.values())

    def source(self, family: Family, headers: Sequence[str] = HEADERS) -> str:
        parts = [prelude(self.target, self.placement.slots, headers)]
        parts += [f"struct Step{i} {{\n{step.body}\n}};\n" for i, step in enumerate(self.steps)]
        tiles = self.tiles[family]
        calls = [f"{tile.spell(f'Step{i}')}(call, barrier);" for i, tile in enumerate(tiles)]
        if family is Family.SINGLE:
            body = "\n  barrier.arrive();\n  ".join(calls)
            lines = ["GridBarrier barrier(call);", body, "barrier.wait();"]
            parts.append(_kernel("network", _THREADS, lines))
        else:
            for index, (tile, call) in enumerate(zip(tiles, calls, strict=True)):
                lines = ["KernelBoundary barrier;", call]
                parts.append(_kernel(f"step{index}", tile.threads, lines))
        return "\n".join(parts)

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


def prelude(target: Target, slots: int, headers: Sequence[str]) -> str:
    """The headers are pasted in, so that the source alone keys the cache and a dump compiles."""
    folder = resources.files(__package__) / "kernels"
    settings = f"constexpr int POINTERS = {slots}, PATH_NUMBER = {list(Path).index(target.path)};\n"
    return "\n".join([settings, *((folder / f"{name}.cuh").read_text() for name in headers)])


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
    return cost_model.latency_tile(step.work, target, _THREADS if family is Family.SINGLE else 512)


def _kernel(name: str, threads: int, lines: Sequence[str]) -> str:
    body = "".join(f"  {line}\n" for line in lines)
    return f"KERNEL({name}, {threads}) {{\n{body}}}\n"


def describe(tile: Tile, target: Target, is_forced: bool) -> KernelChoice:
    if isinstance(tile, ThreadTile):
        return KernelChoice("elementwise")
    assert tile.work.operand is not None
    operand = {Kind.BITS: "b1", Kind.PIXELS: "u8", Kind.FLOAT: "bf16x3"}[tile.work.operand]
    if isinstance(tile, WarpgroupTile):
        return KernelChoice(f"wgmma {operand} 64x{tile.width}")
    shape = f"{tile.rows}x{tile.width}"
    if target.path is Path.POPC:
        return KernelChoice(f"popc {operand} {shape}", "this path has no tensor cores")
    if tile.work.operand is Kind.FLOAT and (target.path is Path.XOR or target.capability < 80):
        return KernelChoice(f"fma {operand} {shape}", "Turing's tensor cores lack bfloat16")
    if target.path is Path.WGMMA:
        reason = (
            "not on wgmma: POPCNN_CUDA_SCHEDULE asks for small tiles"
            if is_forced
            else "not on wgmma: its filters exceed shared memory, or its epilogue the registers"
        )
        return KernelChoice(f"mma {operand} {shape}", reason)
    path = target.path.value if tile.work.operand is Kind.BITS else "mma"
    return KernelChoice(f"{path} {operand} {shape}")
