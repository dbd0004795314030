"""NumPy arrays through the GPU in chunks, so that copies, transfers and the network overlap.

    array -> pinned memory -> upload -> a lane: network, download -> pinned memory -> array

The bus reads only pinned memory, and one core fills that far more slowly than the bus empties it.
So helper threads copy each chunk in slices, a few chunks ahead. Only the caller's thread talks to
the driver. An array that is pinned already goes to the bus as it is.
"""

from __future__ import annotations

import collections
import itertools
import math
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cuda

from popcnn.backends.cores import default_threads
from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.runtime.gpu import Gpu, StagedBuffers
from popcnn.backends.rounding import divide_up
from popcnn.graph.tensor import Array

CHUNK_BYTES = 12 * 2**20  # large enough to hide a launch
_TAPER = (0.65, 0.5, 0.4)  # the last chunks are smaller, since nothing overlaps the last network
_SLICE_BYTES = 2**20  # large enough to be worth waking a thread
_LEAST_SLICES = 4  # a smaller copy does not wait for helpers, which decoders may keep off the cores
_SMALL_BYTES = 2**18  # an array that takes little longer to copy than to ask whether it is pinned
_THREADS = 8
_LANES = 2  # so that one's network runs during the other's download
_COPYING, _LAUNCHED = 3, 5  # chunks at a time

Enqueue = Callable[[Sequence[int], int, int], None]  # takes pointers, a batch size and a stream


class HostArrays:
    """`sizes` has one image's bytes in each input, then in each output."""

    def __init__(self, gpu: Gpu, sizes: Sequence[int]) -> None:
        self._gpu, self._sizes = gpu, sizes
        self._images = max(CHUNK_BYTES // sum(sizes), 1)  # in a chunk
        self._streams: list[int] = []  # one for uploads, then the lanes
        self._rooms: list[_Room] = []
        self._copier = _Copier()
        self._lock = threading.Lock()

    def run(self, enqueue: Enqueue, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        with self._gpu, self._lock:  # a forked child must fail before it waits
            while len(self._streams) <= _LANES:
                self._streams.append(int(self._gpu.new_stream(self)))
            arrays = [(array, _is_pinned(array)) for array in (*inputs, *outputs)]
            spans = _spans(len(inputs[0]), self._images)
            copying, launched = collections.deque[_Chunk](), collections.deque[_Chunk]()
            try:
                for turn, span in enumerate(spans):
                    copying.append(self._start_copies(turn, span, arrays, len(inputs)))
                    ahead = _COPYING - 1 if copying[-1].copies and turn + 1 < len(spans) else 0
                    while len(copying) > ahead:
                        if len(launched) == _LAUNCHED:
                            launched[0].finish(self._copier)
                            launched.popleft()
                        lane = copying[0].lane
                        copying[0].launch(enqueue, self._streams[0] if spans[1:] else lane)
                        launched.append(copying.popleft())
                for chunk in launched:
                    chunk.finish(self._copier)
            except BaseException:  # nothing may touch these arrays, or the pinned ones, later
                for chunk in (*copying, *launched):
                    chunk.await_copies()
                for stream in self._streams:
                    cuda.cuStreamSynchronize(stream)
                raise

    def _start_copies(
        self, turn: int, span: range, arrays: list[tuple[Array, bool]], inputs: int
    ) -> _Chunk:
        """`arrays` has the inputs, then the outputs, and says which are pinned."""
        if turn == len(self._rooms) < _COPYING + _LAUNCHED:
            self._rooms.append(_Room(self._gpu, self._sizes, self._images))
        room, transfers = self._rooms[turn % (_COPYING + _LAUNCHED)], []
        for (array, is_pinned), spare, at in zip(arrays, room.pinned, room.addresses, strict=True):
            own = array[span.start : span.stop].reshape(-1).view(np.uint8)
            transfers.append((own, own if is_pinned else spare[: len(own)], at))
        copies = [x for own, to, _ in transfers[:inputs] for x in self._copier.copy(to, own)]
        lane = self._streams[1 + turn % _LANES]
        return _Chunk(len(span), room, lane, transfers[:inputs], transfers[inputs:], copies)


def _spans(batch: int, most: int) -> list[range]:
    """Each chunk's images. The first takes what is left over."""
    if batch <= most:
        return [range(batch)]
    sizes = itertools.chain((math.ceil(most * x) for x in _TAPER[::-1]), itertools.repeat(most))
    spans = []
    while batch:
        spans.append(range(max(batch - next(sizes), 0), batch))
        batch = spans[-1].start
    return spans[::-1]


class _Room(StagedBuffers):
    """For a chunk, on the GPU and in pinned memory."""

    def __init__(self, gpu: Gpu, sizes: Sequence[int], capacity: int) -> None:
        super().__init__(gpu, sizes, capacity)
        self.event = gpu.new_event(self, cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)


# An array's bytes in a chunk; where the bus reads or writes them; and their address on the GPU.
_Transfer = tuple[Array, Array, int]


class _Chunk(NamedTuple):
    images: int
    room: _Room
    lane: int
    uploads: list[_Transfer]
    downloads: list[_Transfer]
    copies: list[threading.Lock]  # that helpers make

    def launch(self, enqueue: Enqueue, upload_stream: int) -> None:
        self.await_copies()
        for _, pinned, address in self.uploads:
            checked(cuda.cuMemcpyHtoDAsync(address, pinned, len(pinned), upload_stream))
        if upload_stream != self.lane:
            checked(cuda.cuEventRecord(self.room.event, upload_stream))
            checked(cuda.cuStreamWaitEvent(self.lane, self.room.event, 0))
        enqueue(self.room.addresses, self.images, self.lane)
        for _, pinned, address in self.downloads:
            checked(cuda.cuMemcpyDtoHAsync(pinned, address, len(pinned), self.lane))
        checked(cuda.cuEventRecord(self.room.event, self.lane))

    def finish(self, copier: _Copier) -> None:
        checked(cuda.cuEventSynchronize(self.room.event))
        for own, pinned, _ in self.downloads:
            self.copies.extend(copier.copy(own, pinned))
        self.await_copies()

    def await_copies(self) -> None:
        for lock in self.copies:
            with lock:
                pass


class _Copier:
    """Helper threads on a bare queue: futures would cost the caller too much for small slices."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads, self._wanted = 0, min(default_threads(), _THREADS)

    def copy(self, destination: Array, source: Array) -> list[threading.Lock]:
        """Gives a lock for each slice that is not yet copied, which opens when it is."""
        if destination is source:
            return []
        if (count := round(len(source) / _SLICE_BYTES)) < _LEAST_SLICES or not self._has_threads():
            destination[:] = source
            return []
        size, locks = divide_up(len(source), count), []
        for start in range(0, len(source), size):
            locks.append(lock := threading.Lock())
            lock.acquire()
            self._jobs.put((destination[start : start + size], source[start : start + size], lock))
        return locks

    def _has_threads(self) -> bool:
        while self._threads < self._wanted:
            try:
                threading.Thread(None, _help, "popcnn-copy", [self._jobs], daemon=True).start()
            except RuntimeError:  # the interpreter is shutting down
                break
            weakref.finalize(self, self._jobs.put, None).atexit = False
            self._threads += 1
        return self._threads > 0


def _help(jobs: queue.SimpleQueue[Any]) -> None:
    for destination, source, lock in iter(jobs.get, None):
        np.copyto(destination, source)
        del destination, source  # an idle thread must not keep the caller's array
        lock.release()


def _is_pinned(array: Array) -> bool:
    """Whether it lies within one range of pinned memory, as from PyTorch's `pin_memory`."""
    if array.nbytes < _SMALL_BYTES:
        return False
    first = _pinned_range(array.ctypes.data)
    return first is not None and first == _pinned_range(array.ctypes.data + array.nbytes - 1)


def _pinned_range(address: int) -> int | None:
    """The driver's number for it."""
    names = cuda.CUpointer_attribute
    wanted = [names.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, names.CU_POINTER_ATTRIBUTE_BUFFER_ID]
    kind, number = checked(cuda.cuPointerGetAttributes(len(wanted), wanted, address))
    return int(number) if kind == cuda.CUmemorytype.CU_MEMORYTYPE_HOST else None
