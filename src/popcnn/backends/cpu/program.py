"""A plan compiled for the CPU."""

from __future__ import annotations

from collections.abc import Sequence

from popcnn.backends.cpu.driver import Call, least_shared_batch, write_driver
from popcnn.backends.cpu.jit import Library
from popcnn.backends.cpu.kernel import write_kernel
from popcnn.backends.cpu.products.choice import LookupRule
from popcnn.backends.cpu.schedule import make_schedule
from popcnn.backends.cpu.target import Target
from popcnn.backends.cpu.team import Team
from popcnn.backends.cpu.timing import ceiling, time_stages
from popcnn.backends.cpu.workspace import Workspace
from popcnn.graph.tensor import Array
from popcnn.plan.profile import StageTime
from popcnn.plan.stage import Plan

# NumPy's ABI puts an array's data pointer right after the object's header (`PyArray_DATA`).
# Native code reads it there, since `array.ctypes.data` takes as long as a small layer.
_DATA_FIELD = object.__basicsize__
_TEAM, _THREADS, _ARRAYS = int(Call.TEAM), int(Call.THREADS), int(Call.ARRAYS)


class CpuProgram:
    def __init__(
        self, plan: Plan, target: Target, use_lookup: LookupRule, team: Team | None
    ) -> None:
        self.plan = plan
        self._team, self._threads = team, team.threads if team else 1
        self._schedule = make_schedule(plan)
        self._kernels = [
            write_kernel(plan, self._schedule, number, target, use_lookup, self._threads)
            for number in range(len(plan.stages))
        ]
        self.choices = [kernel.choice for kernel in self._kernels]
        self._library = Library(write_driver(self._schedule, self._kernels), target)
        self._run = self._library.function("run", 2)
        self._least_shared = least_shared_batch(self._kernels)
        self._idle: list[Workspace] = []

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        workspace, team = self._borrow_workspace(inputs, outputs), self._team
        batch = len(inputs[0])
        if team is not None and batch >= self._least_shared and (record := team.borrow()):
            try:
                workspace.call[_TEAM], workspace.call[_THREADS] = record, self._threads
                self._run(workspace.address, batch)
            finally:
                team.give_back()
            workspace.call[_THREADS] = 1
        else:
            self._run(workspace.address, batch)
        self._idle.append(workspace)

    def profile(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[StageTime]:
        """On one core, whatever the threads, since the ceilings are one core's."""
        workspace = self._borrow_workspace(inputs, outputs)
        seconds = time_stages(self._library, self._schedule, workspace, len(inputs[0]))
        self._idle.append(workspace)
        for number in self._schedule.chained:  # one kernel runs both, so they share by their MACs
            first, second = (stage.macs for stage in self.plan.stages[number : number + 2])
            each = (seconds[number] + seconds[number + 1]) / (first + second)
            seconds[number : number + 2] = each * first, each * second
        loops = {k.inner_loop.name: k.inner_loop for k in self._kernels if k.inner_loop}
        ceilings = {name: ceiling(loop) for name, loop in loops.items()}
        return [
            StageTime(time, ceilings[kernel.inner_loop.name] if kernel.inner_loop else None)
            for time, kernel in zip(seconds, self._kernels, strict=True)
        ]

    def _borrow_workspace(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Workspace:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(self._schedule, self._kernels, self._threads)
            workspace.call[Call.SHARE] = self._team.share if self._team else 0
        call, field = workspace.call, _ARRAYS
        for array in (*inputs, *outputs):
            call[field] = id(array) + _DATA_FIELD
            field += 1
        return workspace
