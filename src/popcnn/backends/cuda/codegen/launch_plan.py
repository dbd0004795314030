"""All that a plan becomes before any GPU is touched: source, constants, and what to launch.

graph -> plan            table.py gives each convolution its kernel
      -> placement       placement.py gives each tensor a layout and a buffer
      -> steps           steps.py writes a struct for each stage, and packs its constants
      -> tiles           each step's work picks one for each schedule (tiles.py)
      -> launches        when a batch arrives, the tiles' cycles pick among the schedules
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from popcnn.backends.cuda.codegen import few_bits
from popcnn.backends.cuda.codegen.binary import STEP_WORDS
from popcnn.backends.cuda.codegen.chains import Chain
from popcnn.backends.cuda.codegen.layouts import OPERANDS
from popcnn.backends.cuda.codegen.placement import Merged, Segment, place_tensors
from popcnn.backends.cuda.codegen.source import Constants, with_headers
from popcnn.backends.cuda.codegen.steps import Step, make_steps
from popcnn.backends.cuda.codegen.table import KERNELS, kernel_of, kernels_for
from popcnn.backends.cuda.codegen.target import Path, Target
from popcnn.backends.cuda.codegen.tiles import THREADS, Schedule, ThreadWork, Tile
from popcnn.backends.rounding import divide_up, even_share
from popcnn.errors import ModelError
from popcnn.graph.graph import Graph
from popcnn.graph.tensor import Format
from popcnn.plan.fusion import make_plan
from popcnn.plan.stage import Plan
from popcnn.plan.summary import KernelChoice
from popcnn.transforms.optimize import optimize

# Kernels use 32-bit offsets, and their one argument may take 32,764 bytes.
MAX_ARRAY_BYTES = 2**31
MAX_SLOTS = 4000
# Kernels in a translation unit. Units compile on all cores, but NVRTC parses only one at a time, so
# the small tiles, which compile faster, share theirs.
_UNIT_STEPS = {Schedule.THROUGHPUT: 1, Schedule.LATENCY: 4}
_COMMON_HEADERS = ("layouts", "epilogue", "tiles")
_THREAD_HEADERS = ("elementwise", "indexing")
_ALL_HEADERS = (
    *_THREAD_HEADERS,
    *(row.header for row in KERNELS),
    *(header for kind in get_args(Merged) for header in kind.headers),
)
# Cycles between one step and the next, as measured on an H100.
_GRID_BARRIER = 2000
_OVERLAPPED_KERNELS = 1300
_SEPARATE_KERNELS = 3000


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
    # If it takes a slice of the batch: its images, and slots with the bytes before the slice.
    images: int = 0
    offsets: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True, eq=False)
class _Merged:
    kernel: Merged
    indices: Sequence[int]  # of the steps whose place it takes
    source: str  # after its headers


def plan_for_gpu(graph: Graph, target: Target) -> Plan:
    """A first plan shows which tensors of a few bits had better be bytes than bit planes."""
    graph = optimize(graph)
    plan = make_plan(graph, kernels_for(target), after_pools=True)
    if as_bytes := few_bits.kept_as_bytes(plan):
        plan = make_plan(graph, kernels_for(target, as_bytes), after_pools=True)
    return plan


class LaunchPlan:
    def __init__(self, plan: Plan, target: Target, forced: Schedule | None = None) -> None:
        self.plan, self.target, self.forced = plan, target, forced
        self.placement = place_tensors(plan, target)
        constants = Constants()
        self.steps = list(make_steps(plan, self.placement, constants, target))
        self._merged = [*self._merge(constants)]
        self.constants = constants.assemble()
        self._tiles: dict[Schedule, list[Tile]] = {}
        tiles = self.tiles(Schedule.THROUGHPUT) + self.tiles(Schedule.LATENCY)
        counts = (tile.largest_count for tile in tiles)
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

    def _merge(self, constants: Constants) -> Iterator[_Merged]:
        for kernel in self.placement.merged:
            plan = replace(self.plan, stages=tuple(self.plan.stages[at] for at in kernel.stages))
            tensors, own = {**self.placement.tensors, **kernel.on_chip}, -len(kernel.stages)
            placement = replace(self.placement, tensors=tensors)
            steps = [*make_steps(plan, placement, constants, self.target)][own:]
            indices = [i for i, step in enumerate(self.steps) if step.stage in kernel.stages]
            if isinstance(kernel, Chain):  # the others read the caller's pixels, with no staging
                indices = indices[own:]
            names = [f"Merged{at}" for at in kernel.stages]
            structs = "".join(map(_struct, names, steps))
            run = f"{kernel.emit(names, tensors, constants)}(call, barrier);"
            source = structs + _kernel(f"merged{indices[0]}", kernel.threads, run)
            yield _Merged(kernel, indices, source)

    def tiles(self, schedule: Schedule) -> list[Tile]:
        """One for each step, chosen when they are first wanted."""
        if schedule not in self._tiles:
            choose = functools.cache(lambda work: work.choose_tile(schedule))
            self._tiles[schedule] = [choose(step.work) for step in self.steps]
        return self._tiles[schedule]

    @property
    def schedules(self) -> list[Schedule]:
        """Those that `launches` can ask for. A single launch that loses at batch 1 never wins."""
        if self.forced:
            return [self.forced]
        return [s for s in Schedule if s is not Schedule.SINGLE or self._prefers_single_launch(1)]

    def choices(self) -> list[KernelChoice]:
        """The kernels for a large batch. A stage's last step is the stage itself."""
        schedule = self.forced or Schedule.THROUGHPUT
        pairs = zip(self.steps, self.tiles(schedule), strict=True)
        choices = {step.stage: tile.choice(schedule) for step, tile in pairs}
        for merged in self._merged if schedule is Schedule.THROUGHPUT else ():
            choices.update(zip(merged.kernel.stages, merged.kernel.choices(), strict=True))
        return [
            few_bits.explained(choice, stage, self.target)
            for stage, choice in zip(self.plan.stages, choices.values(), strict=True)
        ]

    def sources(self) -> dict[tuple[str, int], str]:
        """By the module and the unit that a launch names. Those slowest to compile come last."""
        units = {(s.value, i): x for s in self.schedules for i, x in enumerate(self.write_units(s))}
        merged = [self._merged_launch(each, 1) for each in self._merged]
        last = {(launch.module, launch.unit) for launch in merged}
        return {name: units[name] for name in sorted(units, key=last.__contains__)}

    def write_units(self, schedule: Schedule) -> list[str]:
        """A schedule's translation units: the headers, a struct for each step, and the kernels."""
        tiles = self.tiles(schedule)
        structs = [_struct(f"Step{i}", step) for i, step in enumerate(self.steps)]
        runs = [f"{tile.emit(f'Step{i}')}(call, barrier);" for i, tile in enumerate(tiles)]
        if schedule is Schedule.SINGLE:
            steps = "\n  barrier.arrive();\n  ".join(runs)
            lines = ["GridBarrier barrier(call);", steps, "barrier.wait();"]
            head = self._head(self.steps)
            return [head + "".join(structs) + _block(f"KERNEL(network, {THREADS})", lines)]
        kernels = [
            _kernel(f"step{i}", tile.resident_threads, run)
            for i, (tile, run) in enumerate(zip(tiles, runs, strict=True))
        ]
        each = _UNIT_STEPS[schedule]
        units = (slice(at, at + each) for at in range(0, len(tiles), each))
        sources = [self._head(self.steps[at]) + "".join(structs[at] + kernels[at]) for at in units]
        if schedule is Schedule.THROUGHPUT:
            for merged in self._merged:
                head = prelude(self.target, self.placement.slots, merged.kernel.headers)
                sources.append(head + merged.source)
        return sources

    def _head(self, steps: Sequence[Step]) -> str:
        """Only the headers that these steps need, since units wait for their turn to be parsed."""
        headers: list[str] = []
        for step in steps:
            conv = None if isinstance(step.work, ThreadWork) else self.plan.stages[step.stage].conv
            headers += [kernel_of(conv).header] if conv else _THREAD_HEADERS
        return prelude(self.target, self.placement.slots, headers)

    def launches(self, batch: int) -> list[Launch]:
        """The fastest way to run a batch: one launch, or one for each step and slice."""
        if self.forced is Schedule.SINGLE or (
            Schedule.SINGLE in self.schedules and self._prefers_single_launch(batch)
        ):
            shared_bytes = max(tile.shared_bytes for tile in self.tiles(Schedule.SINGLE))
            shape = (self.target.multiprocessors, THREADS, shared_bytes)
            return [Launch(Schedule.SINGLE.value, "network", *shape, is_cooperative=True)]
        chosen = (merged for merged in self._merged if self._prefers_merged(merged, batch))
        runs: dict[int, _Merged | Segment] = {i: each for each in chosen for i in each.indices}
        for segment in self.placement.segments:
            inside = [i for i, step in enumerate(self.steps) if step.stage in segment.stages]
            if batch > 1.5 * segment.images and runs.keys().isdisjoint(inside):
                runs |= dict.fromkeys(inside, segment)
        launches: list[Launch] = []
        for run, indices in itertools.groupby(range(len(self.steps)), runs.get):
            if isinstance(run, _Merged):
                launches.append(self._merged_launch(run, batch))
            elif run:
                launches += self._sliced_launches(run, list(indices), batch)
            else:
                launches += self.step_launches(batch, indices)
        return launches

    def step_launches(self, batch: int, indices: Iterable[int]) -> list[Launch]:
        return [self.step_launch(i, self._best_schedule(i, batch)[0], batch) for i in indices]

    def step_launch(self, index: int, schedule: Schedule, batch: int) -> Launch:
        tile, slots = self.tiles(schedule)[index], self.steps[index].caller_slots
        shape = (tile.grid(batch), tile.threads, tile.shared_bytes)
        unit = index // _UNIT_STEPS[schedule]
        return Launch(schedule.value, f"step{index}", *shape, slots, unit=unit)

    def _merged_launch(self, merged: _Merged, batch: int) -> Launch:
        kernel, name = merged.kernel, f"merged{merged.indices[0]}"
        slots = tuple({slot for i in merged.indices for slot in self.steps[i].caller_slots})
        step_units = divide_up(len(self.steps), _UNIT_STEPS[Schedule.THROUGHPUT])
        unit = step_units + self._merged.index(merged)
        shape = (kernel.grid(batch), kernel.threads, kernel.shared_bytes)
        return Launch(Schedule.THROUGHPUT.value, name, *shape, slots, unit=unit)

    def _prefers_merged(self, merged: _Merged, batch: int) -> bool:
        if self.forced:
            return self.forced is Schedule.THROUGHPUT
        apart = sum(self._best_schedule(index, batch)[1] for index in merged.indices)
        return merged.kernel.cycles(batch) < apart

    def _sliced_launches(
        self, segment: Segment, indices: list[int], batch: int
    ) -> Iterator[Launch]:
        share, places = even_share(batch, segment.images), self.placement.segments[segment]
        for first in range(0, batch, share):
            images = min(share, batch - first)
            offsets = tuple((place.slot, first * place.layout.image_bytes) for place in places)
            for launch in self.step_launches(images, indices):
                yield replace(launch, images=images, offsets=offsets)

    def _best_schedule(self, index: int, batch: int) -> tuple[Schedule, float]:
        """For a step that is a kernel of its own; with its cycles."""
        boundary = _OVERLAPPED_KERNELS if self.target.overlaps_kernels else _SEPARATE_KERNELS
        cycles = {}
        for schedule in [self.forced] if self.forced else [Schedule.THROUGHPUT, Schedule.LATENCY]:
            tile = self.tiles(schedule)[index]
            cycles[schedule] = boundary + tile.cycles(batch, tile.running_blocks(batch))
        return min(cycles.items(), key=lambda item: item[1])

    def _prefers_single_launch(self, batch: int) -> bool:
        if not all(step.work.suits_single_launch for step in self.steps):
            return False
        tiles, blocks = self.tiles(Schedule.SINGLE), self.target.multiprocessors
        together = sum(_GRID_BARRIER + tile.cycles(batch, blocks) for tile in tiles)
        return together <= sum(self._best_schedule(i, batch)[1] for i in range(len(tiles)))


def prelude(target: Target, slots: int, headers: Sequence[str] = _ALL_HEADERS) -> str:
    settings = {"POINTERS": slots, "PATH_NUMBER": list(Path).index(target.path)}
    return with_headers([*dict.fromkeys([*_COMMON_HEADERS, *headers])], settings)


def ceiling_kernels(target: Target) -> tuple[str, dict[Format, tuple[Launch, float]]]:
    """The source of kernels that run only the matrix instruction; each one's launch and MACs."""
    source, launches = prelude(target, 1), {}
    threads, rounds, blocks = 384, 1024, target.multiprocessors
    for format, operand in OPERANDS.items():
        name, run = f"ceiling_{operand.name}", f"ceiling<Operand::{operand.name}, {rounds}>(call);"
        source += _block(f"KERNEL({name}, {threads})", [run])
        # Each round, a warp multiplies 32 rows by 64 channels over one step.
        macs = blocks * threads // 32 * rounds * 32 * 64 * (32 * STEP_WORDS) / operand.bits
        launches[format] = Launch("ceiling", name, blocks, threads, 8192), macs
    return source, launches


def _struct(name: str, step: Step) -> str:
    return _block(f"struct {name}", step.members) + ";"


def _kernel(name: str, threads: int, run: str) -> str:
    return _block(f"KERNEL({name}, {threads})", ["KernelBoundary barrier;", run])


def _block(opening: str, lines: Iterable[str]) -> str:
    return f"\n\n{opening} {{\n" + "".join(f"  {line}\n" for line in lines) + "}"
