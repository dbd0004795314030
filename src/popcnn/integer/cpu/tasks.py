"""A task, which is a kernel as the function that threads call, and the loop that runs phases."""

from __future__ import annotations

import math
from enum import IntEnum

import numpy as np

from popcnn.backends.cpu import memory
from popcnn.backends.cpu.ir import I8, I64, POINTER, Function, Index, Module, Record, Value
from popcnn.backends.cpu.target import Target
from popcnn.backends.rounding import round_up
from popcnn.graph.tensor import Array
from popcnn.integer.program.kernel import Kernel, padded

_OPERATIONS_PER_CYCLE, _TERMS_PER_CYCLE = 16, 32
SHARED_CYCLES = 20_000  # less is not worth another thread

Table = tuple[Value, int]  # its address and its length


class TaskScope:
    """What the writers of `task(slots, scratch, part)` share. It is called once for each part.

    Its tables follow the kernel's own slots. The scratch is its thread's, and is not initialised.
    """

    def __init__(self, kernel: Kernel, module: Module, target: Target, threads: int) -> None:
        self.kernel, self.module, self.target = kernel, module, target
        self.code = Function(POINTER, POINTER, I64)
        self._slots, self.scratch, self.part = self.code.parameters
        self.tables: list[Array] = []
        self.scratch_size = 0
        self.cycles = _cycles(kernel)
        self.parts = max(min(threads, self.cycles // SHARED_CYCLES), 1)  # a writer may take fewer

    def slot(self, number: int) -> Value:
        return self._slots.item(number, POINTER)

    def table(self, rows: Array) -> Table:
        self.tables.append(memory.aligned_copy(np.asarray(rows, np.int64)))
        return self.slot(len(self.kernel.slots) + len(self.tables) - 1), len(rows)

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


def _cycles(kernel: Kernel) -> int:
    """Roughly, of all parts."""
    uniform = sum(each.is_uniform for each in kernel.instructions)
    looped = (len(kernel.instructions) - uniform) * kernel.pixels * kernel.channels
    terms = 0
    if product := kernel.product:
        pixels = product.images * math.prod(product.output_size)
        terms = pixels * math.prod(product.window) * product.in_channels
        terms *= padded(product.out_channels)
    once = uniform * kernel.channels // 2
    return once + looped // _OPERATIONS_PER_CYCLE + terms // _TERMS_PER_CYCLE


class Entry(IntEnum):
    """One call of a task."""

    FUNCTION = 0
    SLOTS = 1
    PART = 2
    SCRATCH = 3  # the first thread's
    SCRATCH_SIZE = 4


class Job(IntEnum):
    """A phase."""

    ENTRIES = 0
    COUNT = 1
    SHARE = 2  # the pool's function, or 0 if the caller should work alone


def write_driver(module: Module) -> None:
    """Adds `run(jobs, count, pool)`. The pool may be null."""
    code = Function(POINTER, I64, I64)
    entries, index, worker = code.parameters
    entry = Record(entries + index * (len(Entry) * I64.size))
    scratch = entry.pointer(Entry.SCRATCH) + worker * entry[Entry.SCRATCH_SIZE]
    code.call(entry.pointer(Entry.FUNCTION), entry.pointer(Entry.SLOTS), scratch, entry[Entry.PART])
    module.add("enter", code)

    code = Function(POINTER, I64, I64)
    jobs, count, pool = code.parameters
    with code.loop(0, count) as phase:
        job = Record(jobs + phase * (len(Job) * I64.size))
        entries, is_shared = job.pointer(Job.ENTRIES), pool.differs(0) & job[Job.SHARE].differs(0)
        with code.when(is_shared):
            code.call(job.pointer(Job.SHARE), pool, code.symbol("enter"), entries, job[Job.COUNT])
        with code.when(is_shared ^ 1), code.loop(0, job[Job.COUNT]) as number:
            code.call("enter", entries, number, 0)
    module.add("run", code)
