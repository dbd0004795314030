"""Runs a compiled blueprint on arrays that are on the GPU."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cuda

from popcnn.backends.cuda.blueprint import Blueprint
from popcnn.backends.cuda.compiler import compile_cubin
from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.gpu import Gpu, beside_capture
from popcnn.backends.cuda.launching import Arguments, DirectLaunches, GraphLaunch, Module

# A batch whose buffers would take more runs in slices, which are large enough to fill any GPU.
WORKSPACE_BYTES = 2**31
_MAX_STREAMS = 16
_MAX_BATCH_SIZES = 256


class Workspace:
    """The buffers of one stream's calls. Their halos are zeroed once and never written."""

    def __init__(self, executor: Executor, capacity: int) -> None:
        gpu, placement = executor.gpu, executor.blueprint.placement
        self.capacity = capacity
        self.arguments = Arguments(placement.slots)
        self.schedules: dict[int, DirectLaunches | GraphLaunch] = {}
        sizes = [4, *(size * capacity for size in placement.buffer_bytes)]
        addresses = [executor.constants, *(gpu.allocate(self, size) for size in sizes)]
        self.arguments.values[: len(addresses)] = [*addresses]
        self._callers = slice(len(addresses), None)

    def bind(self, pointers: Sequence[int], batch: int) -> None:
        self.arguments.values[self._callers] = [*pointers, batch]


class Executor:
    def __init__(self, gpu: Gpu, blueprint: Blueprint) -> None:
        self.gpu, self.blueprint = gpu, blueprint
        cubin = compile_cubin(blueprint.source(), blueprint.target)
        with gpu, beside_capture():
            self.module = Module(gpu, cubin, blueprint.target.is_hopper_or_later)
            self.constants = gpu.allocate(self, len(blueprint.constants), blueprint.constants)
            budget = min(WORKSPACE_BYTES, gpu.free_bytes() // 4)
        image_bytes = max(sum(blueprint.placement.buffer_bytes), 1)
        self.slice = max(min(blueprint.max_batch, budget // image_bytes), 1)
        self._lock = threading.Lock()
        self._workspaces: dict[int, Workspace] = {}
        self._captured: dict[tuple[int, int, int], Workspace] = {}

    def enqueue(self, pointers: Sequence[int], batch: int, stream_handle: int) -> None:
        """Queues a batch. `pointers` are those of the inputs, then the outputs."""
        stream = cuda.CUstream(stream_handle)
        with self._lock, self.gpu:
            run = self._capture if checked(cuda.cuStreamIsCapturing(stream)) else self._launch
            if batch <= self.slice:
                run(pointers, batch, stream)
                return
            sizes = self.blueprint.placement.caller_bytes
            for start in range(0, batch, self.slice):
                moved = [at + start * size for at, size in zip(pointers, sizes, strict=True)]
                run(moved, min(self.slice, batch - start), stream)

    def _launch(self, pointers: Sequence[int], batch: int, stream: Any) -> None:
        # By id, since a handle can name a new stream, or another stream in each thread.
        stream_id = checked(cuda.cuStreamGetId(stream))
        workspace = self._workspaces.get(stream_id)
        if workspace is None or workspace.capacity < batch:
            del workspace
            self._workspaces.pop(stream_id, None)
            _make_room(self._workspaces, _MAX_STREAMS)
            capacity = min(2 ** (batch - 1).bit_length(), self.slice)
            workspace = self._workspaces[stream_id] = Workspace(self, capacity)
        workspace.bind(pointers, batch)
        schedule = workspace.schedules.get(batch)
        if schedule is None:
            _make_room(workspace.schedules, _MAX_BATCH_SIZES)
            launches = self.blueprint.launches(batch)
            kind = GraphLaunch if len(launches) > 1 else DirectLaunches
            schedule = workspace.schedules[batch] = kind(self.module, launches, workspace.arguments)
        schedule.enqueue(stream)

    def _capture(self, pointers: Sequence[int], batch: int, stream: Any) -> None:
        """The caller may replay its graph on any stream, so the graph gets buffers of its own."""
        key = (int(cuda.cuStreamGetCaptureInfo(stream)[2]), int(stream), batch)
        with beside_capture():
            if key not in self._captured:
                self._captured[key] = Workspace(self, batch)
            workspace = self._captured[key]
            workspace.bind(pointers, batch)
            launches = self.blueprint.launches(batch)
            DirectLaunches(self.module, launches, workspace.arguments).enqueue(stream)


def _make_room(cache: dict[int, Any], limit: int) -> None:
    if len(cache) >= limit:
        del cache[next(iter(cache))]
