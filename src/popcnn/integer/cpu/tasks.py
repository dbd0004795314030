"""From kernels to the functions that threads call, and the loop that runs phases of them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import IntEnum

from popcnn.backends.cpu.ir import I64, POINTER, Function, Module, Record
from popcnn.backends.cpu.target import Target
from popcnn.graph.tensor import Array
from popcnn.integer.cpu.convolution import Convolution, WeightGradient
from popcnn.integer.cpu.elementwise import Elements
from popcnn.integer.cpu.scope import TaskScope, share
from popcnn.integer.program.kernel import Direction, Kernel, padded

_OPERATIONS_A_CYCLE, _TERMS_A_CYCLE = 16, 32
SHARED_CYCLES = 20_000  # less is not worth another thread


@dataclass(frozen=True)
class Task:
    """A kernel's function, which is called once for each part."""

    name: str
    parts: int
    cycles: int  # roughly, of all parts
    tables: list[Array]
    scratch_size: int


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


def write_task(kernel: Kernel, module: Module, target: Target, threads: int) -> Task:
    scope, product, cycles = TaskScope(kernel, module, target), kernel.product, _cycles(kernel)
    parts = max(min(threads, cycles // SHARED_CYCLES), 1)
    if product and product.direction is Direction.WEIGHTS:
        gradient = WeightGradient(scope, product, parts)
        gradient.write()
        parts = gradient.parts
    else:
        elements = Elements(scope)
        elements.start()
        if product:
            convolution = Convolution(scope, product, parts)
            convolution.write(elements)
            parts = convolution.parts
        else:
            parts = min(parts, max(kernel.pixels, 1))
            elements.run(*share(kernel.pixels, scope.part, parts), scope.scratch)
        elements.finish()
    name = module.add_once("task", scope.code)
    return Task(name, parts, cycles, scope.tables, scope.scratch_size)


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


def _cycles(kernel: Kernel) -> int:
    uniform = sum(each.is_uniform for each in kernel.instructions)
    looped = (len(kernel.instructions) - uniform) * kernel.pixels * kernel.channels
    terms = 0
    if product := kernel.product:
        pixels = product.images * math.prod(product.output_size)
        terms = pixels * math.prod(product.window) * product.in_channels
        terms *= padded(product.out_channels)
    return uniform * kernel.channels // 2 + looped // _OPERATIONS_A_CYCLE + terms // _TERMS_A_CYCLE
