"""A back end, as the trainer sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from popcnn.graph.tensor import Array
from popcnn.integer.program.kernel import Kernel

ALIGNMENT = 128  # of memory, and of each array that has pixels


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    addresses: tuple[int, ...]  # of its slots


# Calls that do not depend on one another. Each phase sees all that the earlier ones wrote.
Phase = Sequence[Call]


class Memory(Protocol):
    """Freed when it is dropped. Its methods take effect in order with the machine's work."""

    address: int

    def write(self, offset: int, content: Array) -> None: ...

    def read(self, offset: int, size: int) -> Array:
        """A copy, as `uint8`."""

    def totals(self, offset: int, count: int) -> Any:
        """`int64` values, as an object that `torch.as_tensor` views without a copy."""


class Machine(Protocol):
    description: str
    stream: int | None  # the CUDA stream that all its work is on

    def allocate(self, size: int) -> Memory:
        """Filled with zeros."""

    def prepare(self, runs: Sequence[Sequence[Phase]]) -> list[Callable[[], None]]:
        """For each run of phases, a function that starts it. Each kernel is compiled once."""
