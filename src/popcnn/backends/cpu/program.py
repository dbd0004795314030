"""A plan compiled for the CPU."""

from __future__ import annotations

from collections.abc import Sequence

from popcnn.backends.cpu.driver import Call, write_driver
from popcnn.backends.cpu.jit import Library
from popcnn.backends.cpu.kernel import write_kernel
from popcnn.backends.cpu.schedule import make_schedule
from popcnn.backends.cpu.target import Target
from popcnn.backends.cpu.team import Team
from popcnn.backends.cpu.workspace import Workspace
from popcnn.graph.tensor import Array
from popcnn.plan.profile import StageTime
from popcnn.plan.stage import Plan
from popcnn.plan.summary import KernelChoice

# NumPy's ABI puts an array's data pointer right after the object's header (`PyArray_DATA`).
# Native code reads it there, since `array.ctypes.data` takes as long as a small layer.
_DATA_FIELD = object.__basicsize__
_TEAM, _THREADS, _ARRAYS = int(Call.TEAM), int(Call.THREADS), int(Call.ARRAYS)


class CpuProgram:
    def __init__(self, plan: Plan, target: Target, use_lookup: bool, team: Team | None) -> None:
        self.plan = plan
        self._target, self._team = target, team
        self._schedule = make_schedule(plan)
        self._kernels = [
            write_kernel(plan, self._schedule, number, target, use_lookup)
            for number in range(len(plan.stages))
        ]
        self.choices = [KernelChoice(f"{target.isa.name} {k.name}") for k in self._kernels]
        self._library = Library(write_driver(self._schedule, self._kernels), target)
        self._run = self._library.function("run", 2)
        self._idle: list[Workspace] = []

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        workspace, team = self._borrow_workspace(inputs, outputs), self._team
        if team is not None and (record := team.borrow()):
            try:
                workspace.call[_TEAM], workspace.call[_THREADS] = record, team.threads
                self._run(workspace.address, len(inputs[0]))
            finally:
                team.give_back()
            workspace.call[_THREADS] = 1
        else:
            self._run(workspace.address, len(inputs[0]))
        self._idle.append(workspace)

    def profile(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[StageTime]:
        import time

        workspace = self._borrow_workspace(inputs, outputs)
        bind, run_step = self._library.function("bind", 2), self._library.function("run_step", 4)
        head = len(self._schedule.head)
        best = [float("inf")] * len(self._kernels)
        for _ in range(20):
            seconds = [0.0] * len(best)
            for first in range(0, len(inputs[0]), workspace.round):
                bind(workspace.address, first)
                images = min(len(inputs[0]) - first, workspace.round)
                calls = [(s, i, 1) for i in range(images) for s in range(head)]
                calls += [(s, 0, images) for s in range(head, len(best))]
                for call in calls:
                    start = time.perf_counter()
                    run_step(workspace.address, *call)
                    seconds[self._schedule.order[call[0]]] += time.perf_counter() - start
            best = list(map(min, best, seconds))
        return [StageTime(s, None) for s in best]

    def _borrow_workspace(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Workspace:
        try:
            workspace = self._idle.pop()
        except IndexError:
            team = self._team
            workspace = Workspace(self._schedule, self._kernels, team.threads if team else 1)
            workspace.call[Call.SHARE] = team.share if team else 0
        call, field = workspace.call, _ARRAYS
        for array in (*inputs, *outputs):
            call[field] = id(array) + _DATA_FIELD
            field += 1
        return workspace
