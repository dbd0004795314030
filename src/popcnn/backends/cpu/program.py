"""A plan compiled for the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from popcnn.backends.cpu.driver import Call, least_long_batch, least_shared_batch, write_driver
from popcnn.backends.cpu.entry import as_builtin
from popcnn.backends.cpu.interrupting import run_interruptibly
from popcnn.backends.cpu.jit import Library
from popcnn.backends.cpu.kernel import write_kernel
from popcnn.backends.cpu.schedule import make_schedule
from popcnn.backends.cpu.target import Target
from popcnn.backends.cpu.team import Team
from popcnn.backends.cpu.timing import ceiling, time_stages
from popcnn.backends.cpu.workspace import Workspace
from popcnn.graph.tensor import Array
from popcnn.limits import reporting_memory
from popcnn.plan.stage import Plan
from popcnn.plan.summary import StageTime

_TEAM, _THREADS = int(Call.TEAM), int(Call.THREADS)
_Runner = tuple[Workspace, Callable[..., object]]


class CpuProgram:
    def __init__(self, plan: Plan, target: Target, team: Team | None) -> None:
        self.plan = plan
        self._team, self._threads = team, team.threads if team else 1
        self._schedule = make_schedule(plan)
        self._kernels = [
            write_kernel(plan, self._schedule, number, target, self._threads)
            for number in range(len(plan.stages))
        ]
        self.choices = [kernel.choice for kernel in self._kernels]
        self._library = Library(write_driver(self._schedule, self._kernels), target)
        self._entry = self._library.address("entry")  # later, it could wait for another compile
        self._least_long = least_long_batch(self._kernels, self._threads)
        self._least_large = least_shared_batch(self._kernels) if team else self._least_long
        self._idle: list[_Runner] = []

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        try:
            runner = self._idle.pop()
        except IndexError:
            runner = self._new_runner()
        if len(inputs[0]) < self._least_large:
            runner[1](*inputs, *outputs)
        elif len(inputs[0]) < self._least_long:
            self._run_with_team(runner, inputs, outputs)
        else:
            call = functools.partial(self._run_with_team, runner, inputs, outputs)
            run_interruptibly(call, runner[0].stop)
        self._idle.append(runner)  # but not one that was stopped

    def profile(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[StageTime]:
        """On one core, whatever the threads, since the ceilings are one core's."""
        workspace, run = self._new_runner()
        run(*inputs, *outputs)  # which also binds the arrays
        seconds = time_stages(self._library, self._schedule, workspace, len(inputs[0]))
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

    def _run_with_team(
        self, runner: _Runner, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> None:
        (workspace, run), team = runner, self._team
        if team is None or not (record := team.borrow()):
            run(*inputs, *outputs)
            return
        try:
            workspace.call[_TEAM], workspace.call[_THREADS] = record, self._threads
            run(*inputs, *outputs)
        finally:
            team.give_back()
        workspace.call[_THREADS] = 1

    @reporting_memory("run the model", "Use a smaller model or input, or fewer threads")
    def _new_runner(self) -> _Runner:
        workspace = Workspace(self._schedule, self._kernels, self._threads)
        workspace.call[Call.SHARE] = self._team.share if self._team else 0
        return workspace, as_builtin(self._entry, workspace.address)
