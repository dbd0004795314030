"""What the engine asks of a back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from popcnn.graph.graph import Graph
from popcnn.graph.signature import Signature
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


@dataclass(frozen=True)
class Variant:
    """A network compiled for one form of input and one set of outputs."""

    signature: Signature
    program: Program


@runtime_checkable
class GpuBackend(Backend, Protocol):
    def call_on_gpu(
        self,
        select: Callable[[bool, tuple[str, ...]], Variant],
        names: tuple[str, ...],
        inputs: Sequence[Any],
        out: Sequence[Any] | None,
        stream: Any,
    ) -> Sequence[Any]:
        """Checks GPU arrays and queues a call. `select(pixels, names)` gives the variant."""
