"""Generated code, loaded: the memory that a call works in, the call itself, and the profiler."""

from __future__ import annotations

import ctypes
import functools
import threading
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from popcnn.backends.cpu import memory
from popcnn.backends.cpu.codegen import driver
from popcnn.backends.cpu.codegen.compiler import ProgramCode, generate, plan_for
from popcnn.backends.cpu.codegen.driver import Call
from popcnn.backends.cpu.codegen.schedule import GROUP, Schedule
from popcnn.backends.cpu.ir import Module
from popcnn.backends.cpu.kernels.amx import AmxMicrokernel
from popcnn.backends.cpu.kernels.microkernels import PROBE_BYTES, Microkernel, write_probe
from popcnn.backends.cpu.runtime.executable import Executable, cached_executable
from popcnn.backends.cpu.runtime.loader import (
    Library,
    address_of_function,
    cached_object_code,
    load,
)
from popcnn.backends.cpu.runtime.thread_pool import ThreadPool
from popcnn.backends.cpu.target import Target
from popcnn.backends.forking import compiling
from popcnn.backends.rounding import divide_up
from popcnn.graph.graph import Graph
from popcnn.graph.tensor import Array
from popcnn.limits import reporting_memory
from popcnn.plan.stage import Plan
from popcnn.plan.summary import KernelChoice, StageTime

# A call that Ctrl-C can stop costs a thread's start, about 0.1 ms. Shorter calls go without.
LONG_NANOSECONDS = 50_000_000
_DISPATCH_NANOSECONDS = 10  # for a stage

_PROFILE_SECONDS = 0.1
_LEAST_PASSES = 3
_PROBE_REPEATS = 2000

_POOL, _THREADS = int(Call.POOL), int(Call.THREADS)
_METH_FASTCALL = 0x80
_NAME = ctypes.create_string_buffer(b"run")

_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class CpuProgram:
    def __init__(self, graph: Graph, target: Target, pool: ThreadPool | None, cached: bool) -> None:
        """If it is `cached` and the cache has it, nothing is planned, written or packed."""
        self._graph, self._target = graph, target
        self._pool, self._threads = pool, pool.threads if pool else 1
        self._outline: ProgramCode | None = None
        if cached:
            executable = cached_executable(graph, target, self._threads, self._generate)
        else:
            executable = self._generate()
        self._executable = executable
        self._library = Library(executable.objects, target)
        self._entry = self._library.address("entry")  # later, it could wait for another compile
        self._idle: list[Workspace] = []

        # The least batch that is worth interrupting, and the least that needs more than a call.
        times = [step.nanoseconds for step in executable.steps]
        each = sum(max(time, _DISPATCH_NANOSECONDS) for time in times)
        self._least_long = divide_up(LONG_NANOSECONDS * self._threads, each)
        least_shared = divide_up(driver.SHARED_NANOSECONDS, max(sum(times), 1))
        self._least_large = least_shared if pool else self._least_long

    @property
    def plan(self) -> Plan:
        return self._describe().plan

    @property
    def choices(self) -> list[KernelChoice]:
        return [stage.choice for stage in self._describe().stages]

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._new_workspace()
        if len(inputs[0]) < self._least_large:
            workspace.run(*inputs, *outputs)
        elif len(inputs[0]) < self._least_long:
            self._run_with_pool(workspace, *inputs, *outputs)
        else:
            call = functools.partial(self._run_with_pool, workspace, *inputs, *outputs)
            _run_interruptibly(call, workspace.stop)
        self._idle.append(workspace)  # but not one that was stopped

    def profile(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[StageTime]:
        """On one core, whatever the threads, since the ceilings are one core's."""
        code, workspace = self._describe(), self._new_workspace()
        workspace.run(*inputs, *outputs)  # which also binds the arrays
        seconds = _time_stages(self._library, code.schedule, workspace, len(inputs[0]))
        for number in code.schedule.chained:  # one kernel runs both: they share by their MACs
            first, second = (stage.macs for stage in code.plan.stages[number : number + 2])
            each = (seconds[number] + seconds[number + 1]) / (first + second)
            seconds[number : number + 2] = each * first, each * second
        micros = [stage.microkernel for stage in code.stages]
        distinct = {micro.name: micro for micro in micros if micro}
        ceilings = {name: _ceiling(micro) for name, micro in distinct.items()}
        return [
            StageTime(time, ceilings[micro.name] if micro else None)
            for time, micro in zip(seconds, micros, strict=True)
        ]

    def _run_with_pool(self, workspace: Workspace, *arrays: Array) -> None:
        pool = self._pool
        if pool is None or not (record := pool.borrow()):
            workspace.run(*arrays)
            return
        try:
            workspace.call[_POOL], workspace.call[_THREADS] = record, self._threads
            workspace.run(*arrays)
        finally:
            pool.give_back()
        workspace.call[_THREADS] = 1

    def _generate(self) -> Executable:
        plan = plan_for(self._graph, self._target)
        code = generate(plan, self._target, self._threads, cached_object_code)
        stages = [replace(stage, operands=[]) for stage in code.stages]
        self._outline = replace(code, stages=stages, objects=[])
        return Executable.of(code)

    def _describe(self) -> ProgramCode:
        """Its plan and stages, without constants. The cache lacks them, so they are made anew."""
        if self._outline is None:
            with compiling(), reporting_memory("compile the model"):
                self._generate()
        assert self._outline
        return self._outline

    @reporting_memory("run the model", "Use a smaller model or input, or fewer threads")
    def _new_workspace(self) -> Workspace:
        workspace = Workspace(self._executable, self._threads, self._entry)
        workspace.call[Call.SHARE] = self._pool.share if self._pool else 0
        return workspace


def _run_interruptibly(call: Callable[[], None], stop: Callable[[], None]) -> None:
    """Makes the call on another thread, since Python handles signals only on a free main thread.

    If a signal's handler raises, `stop` asks the call to end early, and this waits for that.
    """
    if threading.current_thread() is not threading.main_thread():
        return call()
    with ThreadPoolExecutor(1, "popcnn") as helper:
        try:
            try:
                running = helper.submit(call)
            except RuntimeError:  # the system allows no more threads, or Python is exiting
                return call()
            return running.result()
        except BaseException:
            stop()
            raise


class Workspace:
    """The memory that one call works in. Its size depends on the threads, never on the batch."""

    def __init__(self, executable: Executable, threads: int, entry: int) -> None:
        """`entry` is the address of the driver's function of that name."""
        self._executable = executable
        self._kept: list[Array] = []
        self.round = GROUP * threads
        shared = {
            number: self._allocate(self.round * buffer.size)
            for number, buffer in enumerate(executable.buffers)
            if buffer.holds_round
        }
        tables = [self._thread(shared) for _ in range(threads)]
        steps = [(step.tiles, step.blocks, step.nanoseconds) for step in executable.steps]

        self.address = memory.table([0] * (Call.ARRAYS + 2 * executable.arrays), self._kept)
        self.call = self._kept[-1].data.cast("B").cast("Q")  # faster to write than an array
        self.call[Call.THREADS] = 1
        self.call[Call.ROUND] = self.round
        self.call[Call.STEPS] = memory.table(steps, self._kept)
        self.call[Call.TABLES] = memory.table(tables, self._kept)
        self.run = _as_builtin(entry, self.address)

    def stop(self) -> None:
        """Ends its call after the tiles that are running. It cannot be used again."""
        self.call[Call.STOP] = 1

    def _thread(self, shared: Mapping[int, int]) -> int:
        """One thread's scratch and buffers, and its table of operands for each step."""
        executable = self._executable
        addresses = [
            shared[number] if buffer.holds_round else self._allocate(buffer.size)
            for number, buffer in enumerate(executable.buffers)
        ]
        addresses += map(memory.address, executable.constants)
        fields = [self._allocate(executable.scratch_size)]
        for step in executable.steps:
            fields.append(memory.table([addresses[x] for x in step.operands], self._kept))
        return memory.table(fields, self._kept)

    def _allocate(self, size: int) -> int:
        self._kept.append(memory.allocate(size))
        return memory.address(self._kept[-1])


def _as_builtin(entry: int, call: int) -> Callable[..., object]:
    """The entry at this address, on one call's record. Both must outlive the function."""
    python = ctypes.pythonapi
    helpers = (python.PyEval_SaveThread, python.PyEval_RestoreThread, python.PyBool_FromLong)
    method = (ctypes.addressof(_NAME), entry, _METH_FASTCALL, 0)
    fields = np.array([*method, call, *map(address_of_function, helpers)], np.uint64)
    function: Callable[..., object] = _new_function(fields.ctypes.data, fields, None)
    return function


def _time_stages(
    library: Library, schedule: Schedule, workspace: Workspace, batch: int
) -> list[float]:
    """Each stage's least time for the batch.

    Stages run in their real order, so the caches are as usual. A time includes the call from
    Python, which is about a microsecond.
    """
    bind, run_step = library.function("bind", 2), library.function("run_step", 4)
    head, order = len(schedule.head), schedule.order

    def one_pass() -> list[float]:
        seconds = [0.0] * len(order)
        for first in range(0, batch, workspace.round):
            bind(workspace.address, first)
            images = min(batch - first, workspace.round)
            calls = [(step, image, 1) for image in range(images) for step in range(head)]
            for step, image, count in calls + [(s, 0, images) for s in range(head, len(order))]:
                start = time.perf_counter()
                run_step(workspace.address, step, image, count)
                seconds[order[step]] += time.perf_counter() - start
        return seconds

    passes: list[list[float]] = []
    deadline = time.perf_counter() + _PROFILE_SECONDS
    while len(passes) < _LEAST_PASSES or time.perf_counter() < deadline:
        passes.append(one_pass())
    return [min(times) for times in zip(*passes, strict=True)]


def _ceiling(micro: Microkernel) -> float:
    """MACs a second of a microkernel's steps alone, fed from the first-level cache."""
    code, macs = micro.write_probe() if isinstance(micro, AmxMicrokernel) else write_probe(micro)
    module = Module()
    module.add("probe", code)
    probe = load(module, micro.target).function("probe", 2)
    data = memory.aligned_copy(np.ones(PROBE_BYTES // 4, np.float32))
    start = memory.address(data)
    seconds = timeit.repeat(lambda: probe(start, _PROBE_REPEATS), number=1, repeat=200)
    return macs * _PROBE_REPEATS / min(seconds)
