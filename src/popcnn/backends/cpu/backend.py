"""The CPU as a device."""

from __future__ import annotations

import functools

from popcnn.backends import cores
from popcnn.backends.cpu import images
from popcnn.backends.cpu.products.choice import KERNELS
from popcnn.backends.cpu.program import CpuProgram
from popcnn.backends.cpu.target import host_target
from popcnn.backends.cpu.team import Team
from popcnn.backends.forking import compiling
from popcnn.backends.interface import Request
from popcnn.graph.graph import Graph
from popcnn.plan.fusion import make_plan
from popcnn.transforms.optimize import optimize


class Processor:
    """A code path, and the threads that run it."""

    def __init__(self, threads: int | None = None) -> None:
        self.target = host_target()
        self._wanted = threads or cores.default_threads()
        # Threads beyond the cores could only take turns, and wait for each other.
        self.threads = min(self._wanted, cores.allowed_cores())
        self.team = Team(self.threads, self.target) if self.threads > 1 else None

    @property
    def description(self) -> str:
        threads = f"{self.threads} thread{'s' if self.threads > 1 else ''}"
        if self._wanted > self.threads:
            threads += f", one a core, of the {self._wanted} asked for"
        return f"cpu ({self.target.description}, {threads})"


class CpuBackend(Processor):
    request: Request

    def __init__(self, threads: int | None = None) -> None:
        super().__init__(threads)
        self.for_images = functools.partial(images.image_program, self.target)

    @compiling()
    def compile(self, graph: Graph) -> CpuProgram:
        plan = make_plan(optimize(graph), KERNELS)
        return CpuProgram(plan, self.target, self.team)
