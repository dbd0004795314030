"""Measures stages, and the ceilings to set them against."""

from __future__ import annotations

import time
import timeit

import numpy as np

from popcnn.backends.cpu import memory
from popcnn.backends.cpu.ir import I64, POINTER, Function, Module
from popcnn.backends.cpu.jit import Library
from popcnn.backends.cpu.products.arithmetic import InnerLoop
from popcnn.backends.cpu.schedule import Schedule
from popcnn.backends.cpu.workspace import Workspace

_PROFILE_SECONDS = 0.1
_LEAST_PASSES = 3

# The probe's register tile is this many vectors wide, and a lap takes this many steps.
_VECTORS, _STEPS = 4, 8
_LAP_BYTES = 4096
_LAPS = 2000


def time_stages(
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


def ceiling(loop: InnerLoop) -> float:
    """MACs a second of an inner loop's steps alone, fed from the first-level cache."""
    rows = min(loop.accumulators // _VECTORS, _VECTORS)
    module = Module()
    module.add("probe", _probe(loop, rows))
    probe = Library(module, loop.target).function("probe", 2)
    data = memory.aligned_copy(np.ones(2 * _LAP_BYTES // 4, np.float32))
    start = memory.address(data)
    macs = _LAPS * _STEPS * rows * _VECTORS * loop.vector.lanes * loop.macs
    return macs / min(timeit.repeat(lambda: probe(start, _LAPS), number=1, repeat=200))


def _probe(loop: InnerLoop, rows: int) -> Function:
    code = Function(POINTER, I64)
    data, laps = code.parameters
    tile = [[code.variable(0, loop.sum_type) for _ in range(_VECTORS)] for _ in range(rows)]
    with code.loop(0, laps) as lap:
        # Addresses change from lap to lap, so that the compiler can hoist nothing.
        start = data + lap % 2 * _LAP_BYTES
        for step in range(_STEPS):
            first = step * (rows + _VECTORS)
            xs = [loop.input(start + (first + row) * loop.vector.size) for row in range(rows)]
            for column in range(_VECTORS):
                w = start.item(first + rows + column, loop.vector)
                for x, row in zip(xs, tile, strict=True):
                    row[column].set(loop.step(row[column].get(), x, w))
    with code.when(laps < 0):  # never, but the sums must seem wanted
        for index, total in enumerate(total for row in tile for total in row):
            (data + index * loop.vector.size).store(total.get())
    return code
