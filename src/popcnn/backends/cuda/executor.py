"""Runs a compiled blueprint on arrays that are on the GPU."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cuda

from popcnn.backends.cuda.blueprint import Blueprint
from popcnn.backends.cuda.compiler import compile_cubins
from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.gpu import Gpu, beside_capture
from popcnn.backends.cuda.launching import Arguments, DirectLaunches, GraphLaunch, Kernels
from popcnn.backends.rounding import even_share

# A batch whose buffers would take more runs in slices, which are large enough to fill any GPU.
WORKSPACE_BYTES = 2**31
_PER_THREAD_STREAM = 2  # the one handle that names another stream in each thread
_MAX_STREAMS = 16
_MAX_BATCH_SIZES = 256


class Workspace:
    """The buffers of one stream's calls. Their halos are zeroed once and never written."""

    def __init__(self, executor: Executor, capacity: int, stream: int = 0) -> None:
        gpu, placement = executor.gpu, executor.blueprint.placement
        self.capacity = capacity
        self.stream = cuda.CUstream(stream)
        self.schedules: dict[int, DirectLaunches | GraphLaunch] = {}
        sizes = [4, *(size * capacity for size in placement.buffer_bytes)]
        self.pointers = [executor.constants, *(gpu.allocate(self, size) for size in sizes)]


class Executor:
    def __init__(self, gpu: Gpu, blueprint: Blueprint) -> None:
        self.gpu, self.blueprint = gpu, blueprint
        target = blueprint.target
        sources = {
            (family.value, unit): source
            for family in blueprint.families
            for unit, source in enumerate(blueprint.write_units(family))
        }
        cubins = compile_cubins(sources, target)
        with gpu, beside_capture():
            self.kernels = Kernels(gpu, cubins, target.overlaps_kernels)
            self.constants = gpu.allocate(self, len(blueprint.constants), blueprint.constants)
            budget = min(WORKSPACE_BYTES, gpu.free_bytes() // 4)
        image_bytes = max(sum(blueprint.placement.buffer_bytes), 1)
        self.slice = max(min(blueprint.max_batch, budget // image_bytes), 1)
        self._lock = threading.Lock()
        self._workspaces: dict[int, Workspace] = {}
        self._captured: dict[tuple[int, int, int], Workspace] = {}

    def enqueue(self, pointers: Sequence[int], batch: int, stream: int) -> None:
        """Queues a batch. `pointers` are those of the inputs, then the outputs."""
        if not self.gpu.is_current():
            with self.gpu:
                self.enqueue(pointers, batch, stream)
            return
        if batch > self.slice:
            sizes, share = self.blueprint.placement.caller_bytes, even_share(batch, self.slice)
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
            if workspace is None or batch not in workspace.schedules:
                del workspace  # so that its memory can be freed before more is taken
                workspace = self._prepare(key, pointers, batch, stream)
            try:
                workspace.schedules[batch].enqueue(pointers, workspace.stream)
            except BaseException:  # such as Ctrl-C, which may leave its pointers half moved
                del workspace.schedules[batch]
                raise

    def _prepare(self, key: int, pointers: Sequence[int], batch: int, stream: int) -> Workspace:
        """Gives a stream the buffers and the schedule for a batch size that is new to it."""
        if key not in self._workspaces or self._workspaces[key].capacity < batch:
            self._workspaces.pop(key, None)
            _make_room(self._workspaces, _MAX_STREAMS)
            capacity = min(2 ** (batch - 1).bit_length(), self.slice)
            self._workspaces[key] = Workspace(self, capacity, stream)
        workspace, launches = self._workspaces[key], self.blueprint.launches(batch)
        _make_room(workspace.schedules, _MAX_BATCH_SIZES)
        arguments = Arguments(workspace.pointers, pointers, batch)
        kind = GraphLaunch if len(launches) > 1 else DirectLaunches
        workspace.schedules[batch] = kind(self.kernels, launches, arguments)
        return workspace

    def _capture(self, pointers: Sequence[int], batch: int, stream: int) -> None:
        """The caller may replay its graph on any stream, so the graph gets buffers of its own."""
        key = (int(cuda.cuStreamGetCaptureInfo(stream)[2]), stream, batch)
        with beside_capture():
            if key not in self._captured:
                self._captured[key] = Workspace(self, batch, stream)
            arguments = Arguments(self._captured[key].pointers, pointers, batch)
            launches = DirectLaunches(self.kernels, self.blueprint.launches(batch), arguments)
            launches.enqueue(pointers, self._captured[key].stream)


def _make_room(cache: dict[int, Any], limit: int) -> None:
    if len(cache) >= limit:
        del cache[next(iter(cache))]
