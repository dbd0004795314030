"""The CPU as a machine for integer kernels. A run of phases is one native call."""

from __future__ import annotations

import functools
import mmap
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from popcnn.backends.cpu import memory
from popcnn.backends.cpu.ir import Module
from popcnn.backends.cpu.runtime import loader
from popcnn.backends.cpu.runtime.host import Processor
from popcnn.backends.cpu.target import Target
from popcnn.backends.forking import compiling
from popcnn.backends.rounding import round_up
from popcnn.errors import DeviceError
from popcnn.graph.tensor import Array
from popcnn.integer.cpu import tasks
from popcnn.integer.cpu.convolution import Convolution, WeightGradient
from popcnn.integer.cpu.elementwise import Elements
from popcnn.integer.program.kernel import ALIGNMENT, Direction, Kernel, Phase


class CpuMemory:
    def __init__(self, size: int) -> None:
        try:
            whole = memory.allocate(size + ALIGNMENT)
        except (MemoryError, ValueError):  # the latter for a size that no address can reach
            raise DeviceError(
                f"the CPU has no {size / 2**30:,.1f} GiB of memory free for training. "
                f"Use a smaller batch, or smaller images"
            ) from None
        self._bytes = whole[-memory.address(whole) % ALIGNMENT :][:size]
        self.address = memory.address(self._bytes)

    def write(self, offset: int, content: Array) -> None:
        target = self._bytes[offset : offset + content.nbytes]
        target.view(content.dtype).reshape(content.shape)[...] = content

    def read(self, offset: int, size: int) -> Array:
        return self._bytes[offset : offset + size].copy()

    def totals(self, offset: int, count: int) -> Array:
        return self._bytes[offset : offset + 8 * count].view(np.int64)


class CpuMachine:
    stream: int | None = None

    def __init__(self, threads: int | None = None) -> None:
        self._processor = Processor(threads)
        self.description = self._processor.description
        self._tasks: dict[Kernel, tuple[Task, int]] = {}  # with their functions' addresses
        self._libraries: list[loader.Library] = []

    def allocate(self, size: int) -> CpuMemory:
        return CpuMemory(size)

    @compiling()
    def prepare(self, runs: Sequence[Sequence[Phase]]) -> list[Callable[[], None]]:
        kernels = dict.fromkeys(call.kernel for run in runs for phase in run for call in phase)
        self._compile([kernel for kernel in kernels if kernel not in self._tasks])
        size = max((self._tasks[kernel][0].scratch_size for kernel in kernels), default=0)
        size = round_up(size, mmap.PAGESIZE)  # or a core would prefetch its neighbour's
        scratch = CpuMemory(size * self._processor.threads)
        starts: list[Callable[[], None]] = []
        for run in runs:
            kept: list[Array] = []
            jobs = [self._job(phase, (scratch.address, size), kept) for phase in run]
            table = memory.table(jobs, kept)
            starts.append(functools.partial(self._run, table, len(run), (scratch, kept)))
        return starts

    def _compile(self, kernels: list[Kernel]) -> None:
        if self._libraries and not kernels:
            return
        module, target, threads = Module(), self._processor.target, self._processor.threads
        written = {kernel: write_task(kernel, module, target, threads) for kernel in kernels}
        tasks.write_driver(module)
        library = loader.load(module, target)
        self._libraries.append(library)
        self._drive = library.function("run", 3)
        self._tasks |= {kernel: (x, library.address(x.name)) for kernel, x in written.items()}

    def _job(self, phase: Phase, scratch: tuple[int, int], kept: list[Array]) -> list[int]:
        """Calls are ordered by their parts, so that a thread tends to keep to the same pixels."""
        entries, cycles, pool = [], 0, self._processor.pool
        for call in phase:
            task, function = self._tasks[call.kernel]
            slots = memory.table([*call.addresses, *map(memory.address, task.tables)], kept)
            for part in range(task.parts):
                entries.append(((part + 0.5) / task.parts, [function, slots, part, *scratch]))
            cycles += task.cycles
        entries.sort(key=lambda entry: entry[0])
        is_shared = len(entries) > 1 and cycles >= tasks.SHARED_CYCLES
        share = pool.share if pool and is_shared else 0
        return [memory.table([entry for _, entry in entries], kept), len(entries), share]

    def _run(self, jobs: int, count: int, kept: object) -> None:
        """`kept` only keeps alive what the jobs point to."""
        pool = self._processor.pool
        record = pool.borrow() if pool else 0
        try:
            self._drive(jobs, count, record)
        finally:
            if pool and record:
                pool.give_back()


class Task(NamedTuple):
    """What a caller must know of a kernel's function."""

    name: str
    parts: int
    cycles: int
    tables: list[Array]
    scratch_size: int


def write_task(kernel: Kernel, module: Module, target: Target, threads: int) -> Task:
    scope, product = tasks.TaskScope(kernel, module, target, threads), kernel.product
    if product and product.direction is Direction.WEIGHTS:
        WeightGradient(scope, product).write()
    else:
        elements = Elements(scope)
        elements.start()
        if product:
            Convolution(scope, product).write(elements)
        else:
            scope.parts = min(scope.parts, max(kernel.pixels, 1))
            elements.run(*tasks.share(kernel.pixels, scope.part, scope.parts), scope.scratch)
        elements.finish()
    name = module.add_once("task", scope.code)
    return Task(name, scope.parts, scope.cycles, scope.tables, scope.scratch_size)
