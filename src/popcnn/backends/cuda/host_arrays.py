"""NumPy arrays through pinned memory. Two lanes take turns, so that copies overlap compute."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np
from cuda.bindings import driver as cuda

from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.executor import Executor
from popcnn.graph.tensor import Array

# Large enough to hide a launch, and small enough that the first copy in is a short wait.
CHUNK_BYTES = 8 * 2**20


class _Lane:
    def __init__(self, executor: Executor, capacity: int) -> None:
        gpu = executor.gpu
        sizes = [size * capacity for size in executor.blueprint.placement.caller_bytes]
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


class HostPipeline:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._chunk = max(CHUNK_BYTES // sum(executor.blueprint.placement.caller_bytes), 1)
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


def _as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
