"""What the engine asks of a back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from popcnn.graph.graph import Graph
from popcnn.graph.tensor import Array
from popcnn.plan.profile import StageTime
from popcnn.plan.stage import Plan
from popcnn.plan.summary import KernelChoice


class Program(Protocol):
    """A compiled plan. Several threads may call it at once."""

    @property
    def plan(self) -> Plan: ...

    @property
    def choices(self) -> Sequence[KernelChoice]:
        """One for each stage."""

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Fills `outputs`. All arrays are checked, C-contiguous, aligned and not empty."""

    def profile(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[StageTime]:
        """Times each stage alone."""


class Backend(Protocol):
    @property
    def description(self) -> str:
        """The device and the code path, for people."""

    def compile(self, graph: Graph) -> Program:
        """Rewrites and plans the graph, then generates its code."""
