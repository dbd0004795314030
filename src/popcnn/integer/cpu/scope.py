"""What the writers of one kernel's task share: its function, slots, tables and scratch."""

from __future__ import annotations

import numpy as np

from popcnn.backends.cpu import memory
from popcnn.backends.cpu.ir import I8, I64, POINTER, Function, Index, Module, Value
from popcnn.backends.cpu.target import Target
from popcnn.backends.rounding import round_up
from popcnn.graph.tensor import Array
from popcnn.integer.program.kernel import Kernel


class TaskScope:
    """A task is `task(slots, scratch, part)`. Its tables follow the kernel's own slots.

    The scratch is its thread's own, and is not initialised.
    """

    def __init__(self, kernel: Kernel, module: Module, target: Target) -> None:
        self.kernel, self.module, self.target = kernel, module, target
        self.code = Function(POINTER, POINTER, I64)
        self._slots, self.scratch, self.part = self.code.parameters
        self.tables: list[Array] = []
        self.scratch_size = 0

    def slot(self, number: int) -> Value:
        return self._slots.item(number, POINTER)

    def table(self, numbers: Array) -> Value:
        self.tables.append(memory.aligned_copy(np.asarray(numbers, np.int64)))
        return self.slot(len(self.kernel.slots) + len(self.tables) - 1)

    def reserve(self, size: int) -> int:
        """An offset in the scratch."""
        start = self.scratch_size
        self.scratch_size += round_up(size, memory.ALIGNMENT)
        return start

    def take(self, size: int) -> Value:
        return self.scratch + self.reserve(size)


def share(count: int, part: Value, parts: int) -> tuple[Index, Index]:
    """The start and the stop of a part."""
    return (0, count) if parts == 1 else (part * count // parts, (part + 1) * count // parts)


def fill(start: Value, size: int, byte: int = 0) -> None:
    for offset, length in start.code.pieces(size, memory.ALIGNMENT):
        (start + offset).store(start.code.value(byte, I8 * length))
