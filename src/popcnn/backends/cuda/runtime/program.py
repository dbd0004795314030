"""A plan compiled for a GPU: how it runs on GPU arrays and on NumPy arrays, and how it is timed."""

from __future__ import annotations

import functools
import os
import statistics
import threading
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cuda

from popcnn.backends.cuda.codegen.launch_plan import Launch, LaunchPlan, ceiling_kernels
from popcnn.backends.cuda.codegen.target import Target
from popcnn.backends.cuda.codegen.tiles import Schedule
from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.runtime.gpu import Buffers, Gpu, beside_capture, next_power_of_two
from popcnn.backends.cuda.runtime.host_arrays import HostArrays
from popcnn.backends.cuda.runtime.launching import Arguments, DirectLaunches, GraphLaunch, Kernels
from popcnn.backends.rounding import even_share
from popcnn.errors import DeviceError, InputError
from popcnn.graph.tensor import Array, Format
from popcnn.plan.stage import Plan
from popcnn.plan.summary import StageTime

# A batch whose buffers would take more runs in slices, which are large enough to fill any GPU.
WORKSPACE_BYTES = 2**31
_PER_THREAD_STREAM = 2  # the one handle that names another stream in each thread
_MAX_STREAMS = 16
_MAX_BATCH_SIZES = 256
_TIMED_REPEATS = 10


class CudaProgram:
    def __init__(self, gpu: Gpu, target: Target, plan: Plan) -> None:
        self.gpu, self.target, self.plan = gpu, target, plan
        self.launch_plan = launch_plan = LaunchPlan(plan, target, forced_schedule())
        self.choices = launch_plan.choices()
        self.caller_bytes = launch_plan.placement.caller_bytes
        self._kernels = Kernels(gpu, target, launch_plan.sources())
        with gpu, beside_capture():
            self.constants = gpu.allocate(self, len(launch_plan.constants), launch_plan.constants)
            budget = min(WORKSPACE_BYTES, gpu.free_bytes() // 4)
        image_bytes = max(sum(launch_plan.placement.buffer_bytes), 1)
        self._slice = max(min(launch_plan.max_batch, budget // image_bytes), 1)
        self._lock = threading.Lock()
        self._workspaces: dict[int, _Workspace] = {}
        self._captured: dict[tuple[int, int, int], _Workspace] = {}
        self._host_arrays = HostArrays(gpu, self.caller_bytes)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self._host_arrays.run(self.enqueue, inputs, outputs)

    def enqueue(self, pointers: Sequence[int], batch: int, stream: int) -> None:
        """Queues a batch that is on the GPU. `pointers` are the inputs', then the outputs'."""
        if not self.gpu.is_current():
            with self.gpu:
                self.enqueue(pointers, batch, stream)
            return
        if batch > self._slice:
            sizes, share = self.caller_bytes, even_share(batch, self._slice)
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
            capacity = min(next_power_of_two(batch), self._slice)
            self._workspaces[key] = _Workspace(self, capacity, stream)
        workspace, launches = self._workspaces[key], self.launch_plan.launches(batch)
        _make_room(workspace.by_batch, _MAX_BATCH_SIZES)
        arguments = Arguments(workspace.pointers, pointers, batch)
        kind = GraphLaunch if len(launches) > 1 else DirectLaunches
        workspace.by_batch[batch] = kind(self._kernels, launches, arguments)
        return workspace

    def _capture(self, pointers: Sequence[int], batch: int, stream: int) -> None:
        """The caller may replay its graph on any stream, so the graph gets buffers of its own."""
        key = (int(cuda.cuStreamGetCaptureInfo(stream)[2]), stream, batch)
        with beside_capture():
            if key not in self._captured:
                self._captured[key] = _Workspace(self, batch, stream)
            workspace, launches = self._captured[key], self.launch_plan.launches(batch)
            arguments = Arguments(workspace.pointers, pointers, batch)
            DirectLaunches(self._kernels, launches, arguments).enqueue(pointers, workspace.stream)

    def profile(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[StageTime]:
        """Each stage as a kernel of its own. A batch that runs in slices is timed on its first."""
        gpu, launch_plan = self.gpu, self.launch_plan
        if launch_plan.schedules == [Schedule.SINGLE]:
            raise InputError("a single launch has no stages to time. Unset POPCNN_CUDA_SCHEDULE")
        batch = min(len(inputs[0]), self._slice)
        seconds = [0.0] * len(self.plan.stages)
        with gpu:
            workspace = _Workspace(self, batch)
            sizes = [size * batch for size in self.caller_bytes]
            contents = [bytearray(x[:batch].data) for x in inputs] + [None] * len(self.plan.outputs)
            pointers = [gpu.allocate(workspace, *x) for x in zip(sizes, contents, strict=True)]
            arguments = Arguments(workspace.pointers, pointers, batch)
            launches = launch_plan.step_launches(batch, range(len(launch_plan.steps)))
            for step, launch in zip(launch_plan.steps, launches, strict=True):
                seconds[step.stage] += _time_launch(self._kernels, launch, arguments)
            ceilings = _ceilings(gpu, self.target)
        scale = len(inputs[0]) / batch
        works = {step.stage: step.work for step in launch_plan.steps}
        return [
            StageTime(time * scale, works[stage].ceiling(ceilings))
            for stage, time in enumerate(seconds)
        ]


def forced_schedule() -> Schedule | None:
    name = os.environ.get("POPCNN_CUDA_SCHEDULE", "").strip().lower()
    names = [schedule.value for schedule in Schedule]
    if name and name not in names:
        raise DeviceError(f"POPCNN_CUDA_SCHEDULE is {name!r}. Use one of {', '.join(names)}")
    return Schedule(name) if name else None


class _Workspace(Buffers):
    """The buffers of one stream's calls. Their halos are zeroed once and never written."""

    def __init__(self, program: CudaProgram, capacity: int, stream: int = 0) -> None:
        super().__init__(program.gpu, program.launch_plan.placement.buffer_bytes, capacity)
        grid_barrier = program.gpu.allocate(self, 4)
        self.pointers = [program.constants, grid_barrier, *self.addresses]
        self.stream = cuda.CUstream(stream)
        self.by_batch: dict[int, DirectLaunches | GraphLaunch] = {}


def _make_room(cache: dict[int, Any], limit: int) -> None:
    if len(cache) >= limit:
        del cache[next(iter(cache))]


def _time_launch(kernels: Kernels, launch: Launch, arguments: Arguments) -> float:
    """Median seconds, from a graph of repeats, so that the host's time stays out."""
    graph = GraphLaunch(kernels, [launch] * _TIMED_REPEATS, arguments)
    stream = kernels.gpu.new_stream(graph)
    events = [kernels.gpu.new_event(graph) for _ in range(8)]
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
    kernels = Kernels(gpu, target, {("ceiling", 0): source}, overlap=False)
    return {
        format: macs / _time_launch(kernels, launch, Arguments([0]))
        for format, (launch, macs) in launches.items()
    }
