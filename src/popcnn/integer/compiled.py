"""Takes a trainer's steps as compiled programs, on any `Machine`, and lays out their memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np

from popcnn.backends.rounding import round_up
from popcnn.errors import InputError
from popcnn.graph.tensor import Array
from popcnn.integer.layers import State, Wiring
from popcnn.integer.lowering.context import Context, Mode, Shard, StoredState
from popcnn.integer.lowering.step import DataSet, evaluation_program, training_program
from popcnn.integer.program import kernel
from popcnn.integer.program.fusion import Program
from popcnn.integer.program.kernel import Call, Kernel, Level, Machine, Memory, Op, Phase
from popcnn.integer.program.values import Buffer, Region
from popcnn.integer.recipe import Feed
from popcnn.training import workers

_TOTAL_BYTES = 8
_REDUCTIONS: dict[Op, workers.Reduction] = {Op.ADD_INTO: "sum", Op.MAXIMUM_INTO: "max"}

_Actions = list[Callable[[], None]]


class CompiledRunner:
    """Steps alternate between two copies of the state, so each program is bound both ways."""

    def __init__(
        self, wiring: Wiring, feed: Feed, like: State, machine: Machine, distributed: bool
    ) -> None:
        self._wiring, self._recipe = wiring, feed.recipe
        self._machine, self._distributed, batch = machine, distributed, feed.recipe.batch
        self._shard = _own_shard(batch, machine) if distributed else Shard(0, batch)
        self.description = machine.description
        self._stored = StoredState(wiring, like)
        self._copies = [machine.allocate(self._stored.size) for _ in range(2)]
        self._outer: dict[Buffer, Memory] = {}
        order = np.zeros(len(feed.classes), np.int32)  # until `set_order`
        self._data = DataSet(*map(self._upload, (feed.pixels, feed.classes, order)))
        self._programs: dict[Mode, tuple[Arena, list[_Actions]]] = {}
        self._step = 0

    def set_state(self, state: State) -> None:
        self._step = int(state["step"][0])
        self._copies[self._step % 2].write(0, self._stored.pack(state))

    def state(self) -> State:
        """A copy."""
        return self._stored.unpack(self._copies[self._step % 2].read(0, self._stored.size))

    def set_order(self, order: Array) -> None:
        """Of the images, in the steps to come."""
        self._outer[self._data.order].write(0, order.astype(np.int32))

    def take_steps(self, count: int) -> int:
        """Returns the state's `loss` after them."""
        for _ in range(count):
            lags = self._recipe.lags_at(self._step)
            self._run(Mode.LAGGING if lags else Mode.EXACT)
            self._step += 1
            if lags:
                self._programs.pop(Mode.EXACT, None)  # only the first step needed it
        loss = self._copies[self._step % 2].read(self._stored.offsets["loss"], 8)
        return int(loss.view(np.int64)[0])

    def logits(self, pixels: Array) -> tuple[Array, int]:
        """`int32` (N, classes) and their exponent, for at least one image."""
        images, results, exponent = (self._outer[buffer] for buffer in self._evaluation_buffers)
        batch, size, parts = self._shard.count, self._evaluation_buffers[1].size, []
        for part in np.split(pixels, range(batch, len(pixels), batch)):
            images.write(0, part)
            self._run(Mode.EVALUATION)
            rows = results.read(0, size).view(np.int32).reshape(batch, -1)
            parts.append(rows[: len(part), : self._wiring.logits.channels])
        return np.concatenate(parts), int(exponent.read(0, 4).view(np.int32)[0])

    def arena(self, mode: Mode) -> Arena:
        context = Context(self._wiring, self._recipe, self._stored, mode, self._shard)
        if mode is Mode.EVALUATION:
            return Arena(evaluation_program(context, *self._evaluation_buffers))
        return Arena(training_program(context, self._data))

    @functools.cached_property
    def _evaluation_buffers(self) -> tuple[Buffer, Buffer, Buffer]:
        """An evaluation's images, its logits and their exponent."""
        batch, wiring = self._shard.count, self._wiring
        return (
            self._upload(np.zeros(batch * math.prod(wiring.input.shape), np.uint8)),
            self._upload(np.zeros(batch * kernel.padded(wiring.logits.channels), np.int32)),
            self._upload(np.zeros(1, np.int32)),
        )

    def _upload(self, content: Array) -> Buffer:
        buffer = Buffer(Region.OUTER, content.dtype.name, content.size)
        self._outer[buffer] = self._machine.allocate(buffer.size)
        self._outer[buffer].write(0, content)
        return buffer

    def _run(self, mode: Mode) -> None:
        if mode not in self._programs:
            arena = self.arena(mode)
            arena.allocate(self._machine)
            self._programs[mode] = arena, [self._bind(arena, parity) for parity in (0, 1)]
        for action in self._programs[mode][1][self._step % 2]:
            action()

    def _bind(self, arena: Arena, parity: int) -> _Actions:
        """Workers pause after each phase that leaves them totals to combine."""
        state = self._stored.addresses(*(self._copies[i].address for i in (parity, 1 - parity)))
        phases = arena.phases(state | {buffer: x.address for buffer, x in self._outer.items()})
        if not self._distributed:
            return self._machine.prepare([phases])
        stops = [index + 1 for index, totals in enumerate(arena.shared_totals[:-1]) if totals]
        bounds = list(zip([0, *stops], [*stops, len(phases)], strict=True))
        runs = self._machine.prepare([phases[start:stop] for start, stop in bounds])
        actions = []
        for run, (_, stop) in zip(runs, bounds, strict=True):
            actions.append(run)
            for reduction, (offset, count) in arena.shared_totals[stop - 1].items():
                array = arena.memory.totals(offset, count)
                actions.append(workers.prepare_all_reduce(array, reduction, self._machine.stream))
        return actions


def _own_shard(batch: int, machine: Machine) -> Shard:
    worker = workers.worker_of_process_group()
    if machine.stream is not None:
        workers.require_gpu_exchanges()
    if batch < worker.count:
        raise InputError(f"{worker.count} workers cannot share a batch of {batch}. Enlarge it")
    first, stop = (batch * rank // worker.count for rank in (worker.rank, worker.rank + 1))
    return Shard(first, stop - first)


class Arena:
    """Where a program's own buffers lie: totals, then constants, then scratch that is reused."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._offsets: dict[Buffer, int] = {}
        self.size = 0
        self.lifetimes: dict[Buffer, range] = {}  # in phases
        for index, phase in enumerate(program):
            for buffer in (buffer for use in phase for buffer in use.buffers):
                first = self.lifetimes[buffer].start if buffer in self.lifetimes else index
                self.lifetimes[buffer] = range(first, index + 1)
        self.shared_totals = [self._place_shared_totals(index) for index in range(len(program))]
        self._place(self._unplaced(Region.TOTAL))
        self._totals_size = self.size
        self._constants = self._unplaced(Region.CONSTANT)
        self._place(self._constants)
        self._place_scratch()

    def allocate(self, machine: Machine) -> None:
        self.memory = machine.allocate(self.size)
        for buffer in self._constants:
            assert buffer.content is not None
            self.memory.write(self._offsets[buffer], buffer.content)

    def phases(self, outer: Mapping[Buffer, int]) -> list[Phase]:
        """`outer` has the addresses of the OUTER buffers."""
        start = self.memory.address
        addresses = {**outer, **{buffer: start + at for buffer, at in self._offsets.items()}}
        phases = [
            [Call(use.kernel, tuple(addresses[buffer] for buffer in use.buffers)) for use in phase]
            for phase in self._program
        ]
        if self._totals_size:
            phases[0].append(Call(_clearing(self._totals_size // _TOTAL_BYTES), (start,)))
        return list(phases)

    def _place_shared_totals(self, phase: int) -> dict[workers.Reduction, tuple[int, int]]:
        """The offset and count of the totals that all workers must combine after a phase."""
        shared, groups = [use for use in self._program[phase] if use.is_shared], {}
        for op, reduction in _REDUCTIONS.items():
            start = self.size
            self._place([buffer for use in shared for buffer in use.totals(op)])
            if self.size > start:
                groups[reduction] = start, (self.size - start) // _TOTAL_BYTES
        return groups

    def _unplaced(self, region: Region) -> list[Buffer]:
        return [b for b in self.lifetimes if b.region is region and b not in self._offsets]

    def _place(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            self._offsets[buffer] = self.size
            self.size += round_up(buffer.size, kernel.ALIGNMENT)

    def _place_scratch(self) -> None:
        """A buffer reuses the place of the one of its size whose lifetime ended most recently."""
        places: dict[int, list[Buffer]] = {}
        for buffer in self._unplaced(Region.SCRATCH):
            holders, start = places.setdefault(buffer.size, []), self.lifetimes[buffer].start
            if free := [other for other in holders if self.lifetimes[other].stop <= start]:
                previous = max(free, key=lambda other: self.lifetimes[other].stop)
                holders.remove(previous)
                self._offsets[buffer] = self._offsets[previous]
            else:
                self._place([buffer])
            holders.append(buffer)


def _clearing(count: int) -> Kernel:
    """Sets that many totals to zero."""
    zero = kernel.Instruction(Op.CONSTANT, 64, Level.SCALAR)
    store = kernel.Instruction(Op.STORE, 64, Level.ELEMENT, (0,), slot=0)
    channels = kernel.CHANNEL_MULTIPLE
    return Kernel(count // channels, channels, ("int64",), (zero, store))
