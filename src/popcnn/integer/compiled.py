"""The runner of compiled steps, on any machine."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from popcnn.graph.tensor import Array
from popcnn.integer.feed import Feed
from popcnn.integer.lowering.context import Context, Mode, Share
from popcnn.integer.lowering.images import DataSet
from popcnn.integer.lowering.steps import evaluation_program, training_program
from popcnn.integer.lowering.stored import StoredState
from popcnn.integer.program.arena import Arena
from popcnn.integer.program.kernel import padded
from popcnn.integer.program.machine import Machine, Memory
from popcnn.integer.program.values import Buffer, Region
from popcnn.integer.state import State
from popcnn.integer.wiring import Wiring

if TYPE_CHECKING:
    from popcnn.integer.workers import Workers

_Actions = list[Callable[[], None]]


class CompiledRunner:
    """Steps alternate between two copies of the state, so each program is bound both ways."""

    def __init__(
        self, wiring: Wiring, feed: Feed, like: State, machine: Machine, workers: Workers | None
    ) -> None:
        self._wiring, self._recipe = wiring, feed.recipe
        self._machine, self._workers = machine, workers
        self._share = workers.share(feed.recipe.batch) if workers else Share(0, feed.recipe.batch)
        self.description = machine.description
        self._stored = StoredState(wiring, like)
        self._copies = [machine.allocate(self._stored.size) for _ in range(2)]
        self._outer: dict[Buffer, Memory] = {}
        self._data = DataSet(*map(self._upload, (feed.pixels, feed.classes, feed.classes)))
        self._programs: dict[Mode, tuple[Arena, list[_Actions]]] = {}
        self._step = 0

    def set_state(self, state: State) -> None:
        self._step = int(state["step"][0])
        self._copies[self._step % 2].write(0, self._stored.pack(state))

    def state(self) -> State:
        return self._stored.unpack(self._copies[self._step % 2].read(0, self._stored.size))

    def set_order(self, order: Array) -> None:
        self._outer[self._data.order].write(0, order.astype(np.int32))

    def take_steps(self, count: int) -> int:
        for _ in range(count):
            lags = self._recipe.lags_at(self._step)
            self._run(Mode.LAGGING if lags else Mode.EXACT)
            self._step += 1
            if lags:
                self._programs.pop(Mode.EXACT, None)
        loss = self._copies[self._step % 2].read(self._stored.offsets["loss"], 8)
        return int(loss.view(np.int64)[0])

    def logits(self, pixels: Array) -> tuple[Array, int]:
        images, results, exponent = (self._outer[buffer] for buffer in self._tested)
        batch, parts = self._share.count, []
        for part in np.split(pixels, range(batch, len(pixels), batch)):
            images.write(0, part)
            self._run(Mode.EVALUATION)
            rows = results.read(0, self._tested[1].size).view(np.int32).reshape(batch, -1)
            parts.append(rows[: len(part), : self._wiring.logits.channels])
        return np.concatenate(parts), int(exponent.read(0, 4).view(np.int32)[0])

    def arena(self, mode: Mode) -> Arena:
        context = Context(self._wiring, self._recipe, self._stored, mode, self._share)
        if mode is Mode.EVALUATION:
            return Arena(evaluation_program(context, *self._tested))
        return Arena(training_program(context, self._data))

    @functools.cached_property
    def _tested(self) -> tuple[Buffer, Buffer, Buffer]:
        """An evaluation's images, its logits and their exponent."""
        batch, wiring = self._share.count, self._wiring
        return (
            self._upload(np.zeros(batch * math.prod(wiring.input.shape), np.uint8)),
            self._upload(np.zeros(batch * padded(wiring.logits.channels), np.int32)),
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
        if not self._workers:
            return self._machine.prepare([phases])
        stops = [index + 1 for index, totals in enumerate(arena.shared_totals[:-1]) if totals]
        bounds = list(zip([0, *stops], [*stops, len(phases)], strict=True))
        runs = self._machine.prepare([phases[start:stop] for start, stop in bounds])
        actions = []
        for run, (_, stop) in zip(runs, bounds, strict=True):
            totals = arena.shared_totals[stop - 1]
            actions += [run, *(self._workers.exchange(arena.memory, each) for each in totals)]
        return actions
