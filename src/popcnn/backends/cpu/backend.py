"""The CPU as a device."""

from __future__ import annotations

import functools

from popcnn.backends.cpu import cores, pictures, tuning
from popcnn.backends.cpu.products.groups import runs_binary
from popcnn.backends.cpu.program import CpuProgram
from popcnn.backends.cpu.target import host_target
from popcnn.backends.cpu.team import Team
from popcnn.graph.graph import Graph
from popcnn.passes import optimize
from popcnn.plan.fusion import make_plan


class CpuBackend:
    def __init__(self, threads: int | None = None) -> None:
        self._target = host_target()
        self.for_pictures = functools.partial(pictures.picture_program, self._target)
        self._wanted = threads or cores.default_threads()
        # Threads beyond the cores could only take turns, and wait for each other.
        self._threads = min(self._wanted, cores.allowed_cores())
        self._team = Team(self._threads, self._target) if self._threads > 1 else None

    @property
    def description(self) -> str:
        threads = f"{self._threads} thread{'s' if self._threads > 1 else ''}"
        if self._wanted > self._threads:
            threads += f", one a core, of the {self._wanted} asked for"
        return f"cpu ({self._target.description}, {threads})"

    def compile(self, graph: Graph) -> CpuProgram:
        use_lookup = functools.partial(tuning.prefers_lookup, self._target)
        plan = make_plan(optimize(graph, runs_binary))
        return CpuProgram(plan, self._target, use_lookup, self._team)
