"""One GPU, and the driver's objects that live on it."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from popcnn.backends.cuda.codegen.target import Path, Target, best_path, possible_paths
from popcnn.backends.cuda.driver import ForkError, attribute_of, capability_of, checked, name_of
from popcnn.backends.forking import in_forked_child
from popcnn.errors import DeviceError
from popcnn.graph.tensor import Array


class Gpu:
    """Inside `with gpu:`, its primary context is current: the one that PyTorch and CuPy use."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._is_inherited = False
        in_forked_child(lambda: setattr(self, "_is_inherited", True))
        self._device = checked(cuda.cuDeviceGet(index))
        self._context = checked(cuda.cuDevicePrimaryCtxRetain(self._device))
        self._context_address = int(self._context)
        self.name = name_of(self._device)
        self._releases: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        threading.Thread(target=self._serve_releases, name="popcnn-release", daemon=True).start()
        atexit.register(self.finish_releases)  # the driver must not shut down during one
        with self:
            self.setup_stream = self.new_stream(self)

    def __enter__(self) -> None:
        if self._is_inherited:
            raise ForkError
        checked(cuda.cuCtxPushCurrent(self._context))

    def __exit__(self, *exception: object) -> None:
        cuda.cuCtxPopCurrent()

    def is_current(self) -> bool:
        return not self._is_inherited and int(cuda.cuCtxGetCurrent()[1]) == self._context_address

    def target(self) -> Target:
        capability = capability_of(self._device)
        return Target(
            capability=capability,
            multiprocessors=attribute_of(self._device, "MULTIPROCESSOR_COUNT"),
            shared_bytes=attribute_of(self._device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            cache_bytes=attribute_of(self._device, "L2_CACHE_SIZE"),
            path=choose_path(capability, self.name),
        )

    def free_bytes(self) -> int:
        self.finish_releases()
        return int(checked(cuda.cuMemGetInfo()))

    def own(self, owner: object, handle: Any, release: Callable[[Any], object]) -> Any:
        """Returns `handle`, and has it released once `owner` is dropped."""
        job = functools.partial(release, handle)
        weakref.finalize(owner, self._releases.put, job).atexit = False
        return handle

    def finish_releases(self) -> None:
        if not self._is_inherited:
            done = threading.Event()
            self._releases.put(done.set)
            done.wait()

    def new_stream(self, owner: object) -> Any:
        flags = cuda.CUstream_flags.CU_STREAM_NON_BLOCKING
        return self.own(owner, checked(cuda.cuStreamCreate(flags)), cuda.cuStreamDestroy)

    def new_event(self, owner: object, flags: int = 0) -> Any:
        return self.own(owner, checked(cuda.cuEventCreate(flags)), cuda.cuEventDestroy)

    def allocate(self, owner: object, size: int, content: bytearray | None = None) -> int:
        """The address of new memory, which holds `content` or zeros."""
        if (result := cuda.cuMemAlloc(size))[0] == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            self.finish_releases()
            result = cuda.cuMemAlloc(size)
        address = self.own(owner, checked(result), cuda.cuMemFree)
        if content is None:
            checked(cuda.cuMemsetD8Async(address, 0, size, self.setup_stream))
        else:
            checked(cuda.cuMemcpyHtoDAsync(address, content, size, self.setup_stream))
        checked(cuda.cuStreamSynchronize(self.setup_stream))
        return int(address)

    def allocate_pinned(self, owner: object, size: int) -> Array:
        address = self.own(owner, checked(cuda.cuMemAllocHost(size)), cuda.cuMemFreeHost)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(address)))

    def _serve_releases(self) -> None:
        """The driver waits for queued kernels before it frees their memory or their code.

        A finaliser can run anywhere, even inside a caller's graph capture, so it must not do that.
        """
        with self, beside_capture():
            while True:
                self._releases.get()()


class Buffers:
    """Zeroed memory for `capacity` items of each size. It is freed when this is dropped."""

    def __init__(self, gpu: Gpu, sizes: Sequence[int], capacity: int) -> None:
        self.capacity = capacity
        self.addresses = [gpu.allocate(self, size * capacity) for size in sizes]


class StagedBuffers(Buffers):
    """The same, each with pinned memory of its size."""

    def __init__(self, gpu: Gpu, sizes: Sequence[int], capacity: int) -> None:
        super().__init__(gpu, sizes, capacity)
        self.pinned = [gpu.allocate_pinned(self, size * capacity) for size in sizes]


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


@functools.cache
def open_gpu(index: int) -> Gpu:
    return Gpu(index)


def choose_path(capability: int, name: str) -> Path:
    """The best path for a GPU, or the one that POPCNN_CUDA_PATH names."""
    forced = os.environ.get("POPCNN_CUDA_PATH", "").strip().lower()
    names = [path.value for path in possible_paths(capability)]
    if forced and forced not in names:
        raise DeviceError(f"POPCNN_CUDA_PATH is {forced!r}, but {name} has {', '.join(names)}")
    return Path(forced) if forced else best_path(capability, name)


@contextlib.contextmanager
def beside_capture() -> Iterator[None]:
    """Lets this thread allocate, load and free while a caller captures a CUDA graph."""
    relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = checked(cuda.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        cuda.cuThreadExchangeStreamCaptureMode(previous)
