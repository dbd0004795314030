"""A plan compiled for a GPU: how it runs on GPU arrays and on NumPy arrays, and how it is timed."""

from __future__ import annotations

import functools
import os
import statistics
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from popcnn.backends.cuda.codegen.launch_plan import Launch, LaunchPlan, ceiling_kernels
from popcnn.backends.cuda.codegen.target import Target
from popcnn.backends.cuda.codegen.tiles import Schedule
from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.runtime.compiler import compile_cubin, compile_cubins
from popcnn.backends.cuda.runtime.gpu import Gpu, beside_capture
from popcnn.backends.cuda.runtime.launching import Arguments, DirectLaunches, GraphLaunch, Kernels
from popcnn.backends.rounding import even_share
from popcnn.errors import DeviceError, InputError
from popcnn.graph.tensor import Array, Format
from popcnn.plan.stage import Plan
from popcnn.plan.summary import StageTime

# A batch whose buffers would take more runs in slices, which are large enough to fill any GPU.
WORKSPACE_BYTES = 2**31
# Of NumPy arrays: large enough to hide a launch, and small enough that the first copy is short.
CHUNK_BYTES = 8 * 2**20
_PER_THREAD_STREAM = 2  # the one handle that names another stream in each thread
_MAX_STREAMS = 16
_MAX_BATCH_SIZES = 256
_TIMED_REPEATS = 10


class CudaProgram:
    def __init__(self, gpu: Gpu, target: Target, plan: Plan) -> None:
        self.plan = plan
        self.executor = Executor(gpu, LaunchPlan(plan, target, forced_schedule()))
        self.choices = self.executor.launch_plan.choices()
        self._host = _HostPipeline(self.executor)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self._host.run(inputs, outputs)

    def profile(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[StageTime]:
        return _time_stages(self.executor, self.plan, inputs)


def forced_schedule() -> Schedule | None:
    name = os.environ.get("POPCNN_CUDA_SCHEDULE", "").strip().lower()
    names = [schedule.value for schedule in Schedule]
    if name and name not in names:
        raise DeviceError(f"POPCNN_CUDA_SCHEDULE is {name!r}. Use one of {', '.join(names)}")
    return Schedule(name) if name else None


class Executor:
    """Runs a launch plan on arrays that are on the GPU."""

    def __init__(self, gpu: Gpu, launch_plan: LaunchPlan) -> None:
        self.gpu, self.launch_plan = gpu, launch_plan
        target = launch_plan.target
        sources = {
            (schedule.value, unit): source
            for schedule in launch_plan.schedules
            for unit, source in enumerate(launch_plan.write_units(schedule))
        }
        cubins = compile_cubins(sources, target)
        with gpu, beside_capture():
            self.kernels = Kernels(gpu, cubins, target.overlaps_kernels)
            self.constants = gpu.allocate(self, len(launch_plan.constants), launch_plan.constants)
            budget = min(WORKSPACE_BYTES, gpu.free_bytes() // 4)
        image_bytes = max(sum(launch_plan.placement.buffer_bytes), 1)
        self.slice = max(min(launch_plan.max_batch, budget // image_bytes), 1)
        self._lock = threading.Lock()
        self._workspaces: dict[int, _Workspace] = {}
        self._captured: dict[tuple[int, int, int], _Workspace] = {}

    def enqueue(self, pointers: Sequence[int], batch: int, stream: int) -> None:
        """Queues a batch. `pointers` are those of the inputs, then the outputs."""
        if not self.gpu.is_current():
            with self.gpu:
                self.enqueue(pointers, batch, stream)
            return
        if batch > self.slice:
            sizes, share = self.launch_plan.placement.caller_bytes, even_share(batch, self.slice)
            for start in range(0, batch, share):
                moved = [at + start * size for at, size in zip(pointers, sizes, strict=True)]
                self.enqueue(moved, min(share, batch - start), stream)
            return
        key = -threading.get_ident() if stream == _PER_THREAD_STREAM else stream
        with self._lock:
            workspace = self._workspaces.get(key)
            if checked(cuda.cuStreamIsCapturing(workspace.stream if workspace else stream)):
                self._capture(pointers, batch, stream)
                return
            if workspace is None or batch not in workspace.by_batch:
                del workspace  # so that its memory can be freed before more is taken
                workspace = self._prepare(key, pointers, batch, stream)
            try:
                workspace.by_batch[batch].enqueue(pointers, workspace.stream)
            except BaseException:  # such as Ctrl-C, which may leave its pointers half moved
                del workspace.by_batch[batch]
                raise

    def _prepare(self, key: int, pointers: Sequence[int], batch: int, stream: int) -> _Workspace:
        """Gives a stream the buffers and the launches for a batch size that is new to it."""
        if key not in self._workspaces or self._workspaces[key].capacity < batch:
            self._workspaces.pop(key, None)
            _make_room(self._workspaces, _MAX_STREAMS)
            capacity = min(2 ** (batch - 1).bit_length(), self.slice)
            self._workspaces[key] = _Workspace(self, capacity, stream)
        workspace, launches = self._workspaces[key], self.launch_plan.launches(batch)
        _make_room(workspace.by_batch, _MAX_BATCH_SIZES)
        arguments = Arguments(workspace.pointers, pointers, batch)
        kind = GraphLaunch if len(launches) > 1 else DirectLaunches
        workspace.by_batch[batch] = kind(self.kernels, launches, arguments)
        return workspace

    def _capture(self, pointers: Sequence[int], batch: int, stream: int) -> None:
        """The caller may replay its graph on any stream, so the graph gets buffers of its own."""
        key = (int(cuda.cuStreamGetCaptureInfo(stream)[2]), stream, batch)
        with beside_capture():
            if key not in self._captured:
                self._captured[key] = _Workspace(self, batch, stream)
            arguments = Arguments(self._captured[key].pointers, pointers, batch)
            launches = DirectLaunches(self.kernels, self.launch_plan.launches(batch), arguments)
            launches.enqueue(pointers, self._captured[key].stream)


class _Workspace:
    """The buffers of one stream's calls. Their halos are zeroed once and never written."""

    def __init__(self, executor: Executor, capacity: int, stream: int = 0) -> None:
        gpu, placement = executor.gpu, executor.launch_plan.placement
        self.capacity = capacity
        self.stream = cuda.CUstream(stream)
        self.by_batch: dict[int, DirectLaunches | GraphLaunch] = {}
        sizes = [4, *(size * capacity for size in placement.buffer_bytes)]
        self.pointers = [executor.constants, *(gpu.allocate(self, size) for size in sizes)]


def _make_room(cache: dict[int, Any], limit: int) -> None:
    if len(cache) >= limit:
        del cache[next(iter(cache))]


class _HostPipeline:
    """NumPy arrays go through pinned memory. Two lanes take turns, so copies overlap compute."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._chunk = max(CHUNK_BYTES // sum(executor.launch_plan.placement.caller_bytes), 1)
        self._lanes: list[_Lane] = []
        self._lock = threading.Lock()

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        with self._executor.gpu, self._lock:  # a forked child must fail before it waits
            self._lanes = self._lanes or [_Lane(self._executor, self._chunk) for _ in range(2)]
            try:
                for turn, start in enumerate(range(0, len(inputs[0]), self._chunk)):
                    lane, chunk = self._lanes[turn % 2], slice(start, start + self._chunk)
                    lane.finish()
                    lane.start(
                        self._executor, [x[chunk] for x in inputs], [y[chunk] for y in outputs]
                    )
            finally:
                for lane in self._lanes:
                    lane.finish()


class _Lane:
    def __init__(self, executor: Executor, capacity: int) -> None:
        gpu = executor.gpu
        sizes = [size * capacity for size in executor.launch_plan.placement.caller_bytes]
        self.stream = gpu.new_stream(self)
        self.pointers = [gpu.allocate(self, size) for size in sizes]
        self.pinned = [gpu.allocate_pinned(self, size) for size in sizes]
        self.results: list[tuple[Array, Array]] = []

    def start(self, executor: Executor, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        for index, array in enumerate(inputs):
            pinned = self.pinned[index][: array.nbytes]
            pinned[:] = _as_bytes(array)
            checked(cuda.cuMemcpyHtoDAsync(self.pointers[index], pinned, len(pinned), self.stream))
        executor.enqueue(self.pointers, len(inputs[0]), int(self.stream))
        for index, array in enumerate(outputs, len(inputs)):
            pinned = self.pinned[index][: array.nbytes]
            checked(cuda.cuMemcpyDtoHAsync(pinned, self.pointers[index], len(pinned), self.stream))
            self.results.append((_as_bytes(array), pinned))

    def finish(self) -> None:
        results, self.results = self.results, []
        if results:
            checked(cuda.cuStreamSynchronize(self.stream))
        for destination, pinned in results:
            destination[:] = pinned


def _as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _time_stages(executor: Executor, plan: Plan, inputs: Sequence[Array]) -> list[StageTime]:
    """Each stage as a kernel of its own. A batch that runs in slices is timed on its first."""
    gpu, launch_plan = executor.gpu, executor.launch_plan
    if launch_plan.schedules == [Schedule.SINGLE]:
        raise InputError("a single launch has no stages to time. Unset POPCNN_CUDA_SCHEDULE")
    batch = min(len(inputs[0]), executor.slice)
    seconds = [0.0] * len(plan.stages)
    with gpu:
        workspace = _Workspace(executor, batch)
        sizes = [size * batch for size in launch_plan.placement.caller_bytes]
        contents = [bytearray(x[:batch].data) for x in inputs] + [None] * len(plan.outputs)
        pointers = [gpu.allocate(workspace, *pair) for pair in zip(sizes, contents, strict=True)]
        arguments = Arguments(workspace.pointers, pointers, batch)
        launches = launch_plan.step_launches(batch, range(len(launch_plan.steps)))
        for step, launch in zip(launch_plan.steps, launches, strict=True):
            seconds[step.stage] += _time_launch(executor.kernels, launch, arguments)
        ceilings = _ceilings(gpu, launch_plan.target)
    scale = len(inputs[0]) / batch
    works = {step.stage: step.work for step in launch_plan.steps}
    return [
        StageTime(time * scale, works[stage].ceiling(ceilings))
        for stage, time in enumerate(seconds)
    ]


def _time_launch(kernels: Kernels, launch: Launch, arguments: Arguments) -> float:
    """Median seconds, from a graph of repeats, so that the host's time stays out."""
    graph = GraphLaunch(kernels, [launch] * _TIMED_REPEATS, arguments)
    stream = kernels.gpu.new_stream(graph)
    events = [
        kernels.gpu.own(graph, checked(cuda.cuEventCreate(0)), cuda.cuEventDestroy)
        for _ in range(8)
    ]
    for event in events:
        graph.enqueue(arguments.callers, stream)
        checked(cuda.cuEventRecord(event, stream))
    checked(cuda.cuStreamSynchronize(stream))
    times = [float(checked(time)) for time in map(cuda.cuEventElapsedTime, events, events[1:])]
    return statistics.median(times) / 1000 / _TIMED_REPEATS


@functools.cache
def _ceilings(gpu: Gpu, target: Target) -> dict[Format, float]:
    """MACs a second of the bare matrix instruction, for each format of input."""
    source, launches = ceiling_kernels(target)
    kernels = Kernels(gpu, {("ceiling", 0): compile_cubin(source, target)}, overlap=False)
    return {
        format: macs / _time_launch(kernels, launch, Arguments([0], [], batch=0))
        for format, (launch, macs) in launches.items()
    }
