"""NumPy arrays through the GPU in chunks, so that copies, transfers and the network overlap.

    array -> pinned memory -> upload -> a lane: network, download -> pinned memory -> array

The bus reads only pinned memory, and one core fills that far more slowly than the bus empties it.
So several cores copy each chunk, while the one before it is on the bus. An array that is pinned
already goes to the bus as it is.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cuda.bindings import driver as cuda

from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.runtime.gpu import Gpu, StagedBuffers
from popcnn.backends.forking import compiling
from popcnn.backends.rounding import even_share
from popcnn.graph.tensor import Array

CHUNK_BYTES = 12 * 2**20  # large enough to hide a launch
_TAPER = (0.8, 0.62, 0.44, 0.32)  # the last chunks shrink, since nothing overlaps the last network
_SMALL_BYTES = 2**18  # an array that takes little longer to copy than to ask whether it is pinned
_LARGE_BYTES = 2**22  # an array that is worth waking threads for
_LANES = 2  # so that one's network runs during the other's download
_ROOMS = 6  # chunks at a time

_KIND_AND_RANGE = [
    cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
    cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_RANGE_SIZE,
]
_HOST_MEMORY = cuda.CUmemorytype.CU_MEMORYTYPE_HOST

Enqueue = Callable[[Sequence[int], int, int], None]  # takes pointers, a batch size and a stream
_Copy = Callable[[int, int, int], object]  # as `memmove`


class _HostArray(NamedTuple):
    number: int  # among the inputs and the outputs
    address: int
    image_bytes: int
    copy: _Copy | None  # to or from pinned memory, unless it is pinned


class HostArrays:
    """`sizes` has one image's bytes in each input, then in each output."""

    def __init__(self, gpu: Gpu, sizes: Sequence[int]) -> None:
        self._gpu, self._sizes = gpu, sizes
        self._images = max(CHUNK_BYTES // sum(sizes), 1)  # in a chunk
        self._streams: list[int] = []  # one for uploads, then the lanes
        self._rooms: list[_Room] = []
        self._large_copy: _Copy | None = None
        self._lock = threading.Lock()

    def run(self, enqueue: Enqueue, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        with self._gpu, self._lock:  # a forked child must fail before it waits
            while len(self._streams) <= _LANES:
                self._streams.append(int(self._gpu.new_stream(self)))
            try:
                self._run_chunks(enqueue, inputs, outputs)
            except BaseException:  # nothing may touch these arrays, or the pinned ones, later
                for stream in self._streams:
                    cuda.cuStreamSynchronize(stream)
                raise

    def _run_chunks(
        self, enqueue: Enqueue, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> None:
        sources, spans = self._describe(inputs, 0), _spans(len(inputs[0]), self._images)
        results: list[_HostArray] = []
        launched: collections.deque[tuple[_Room, range]] = collections.deque()
        for turn, span in enumerate(spans):
            if turn == len(self._rooms) < _ROOMS:
                self._rooms.append(_Room(self._gpu, self._sizes, self._images))
            room, lane = self._rooms[turn % _ROOMS], self._streams[1 + turn % _LANES]
            if turn >= _ROOMS:
                room.finish(results, launched.popleft()[1])
            room.upload(sources, span, self._streams[0] if len(spans) > 1 else lane, lane)
            enqueue(room.addresses, len(span), lane)
            results = results or self._describe(outputs, len(inputs))  # once the bus is busy
            room.download(results, span, lane)
            launched.append((room, span))
        for room, span in launched:
            room.finish(results, span)

    def _describe(self, arrays: Sequence[Array], first: int) -> list[_HostArray]:
        described = []
        for number, array in enumerate(arrays, first):
            address, size = array.ctypes.data, array.nbytes
            copy = None if _is_pinned(address, size) else self._copy_for(size)
            described.append(_HostArray(number, address, size // len(array), copy))
        return described

    def _copy_for(self, size: int) -> _Copy:
        if size < _LARGE_BYTES:
            return ctypes.memmove
        if self._large_copy is None:
            with compiling():
                from popcnn.backends.cpu.runtime.copier import Copier  # LLVM is slow to load

                self._large_copy = Copier().copy
        return self._large_copy


@functools.lru_cache(maxsize=16)
def _spans(batch: int, most: int) -> list[range]:
    """Each chunk's images."""
    if batch <= most:
        return [range(batch)]
    last: list[range] = []
    for share in reversed(_TAPER):
        if batch > (size := math.ceil(most * share)):
            last.insert(0, range(batch - size, batch))
            batch -= size
    size = even_share(batch, most)
    return [range(start, min(start + size, batch)) for start in range(0, batch, size)] + last


class _Room(StagedBuffers):
    """For a chunk, on the GPU and in pinned memory."""

    def __init__(self, gpu: Gpu, sizes: Sequence[int], capacity: int) -> None:
        super().__init__(gpu, sizes, capacity)
        self._staging = [pinned.ctypes.data for pinned in self.pinned]
        self._event = gpu.new_event(self, cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)

    def upload(self, inputs: list[_HostArray], span: range, stream: int, lane: int) -> None:
        for number, address, image_bytes, copy in inputs:
            pinned, size = address + span.start * image_bytes, len(span) * image_bytes
            if copy:
                copy(self._staging[number], pinned, size)
                pinned = self._staging[number]
            checked(cuda.cuMemcpyHtoDAsync(self.addresses[number], pinned, size, stream))
        if stream != lane:
            checked(cuda.cuEventRecord(self._event, stream))
            checked(cuda.cuStreamWaitEvent(lane, self._event, 0))

    def download(self, outputs: list[_HostArray], span: range, lane: int) -> None:
        for number, address, image_bytes, copy in outputs:
            pinned = self._staging[number] if copy else address + span.start * image_bytes
            size = len(span) * image_bytes
            checked(cuda.cuMemcpyDtoHAsync(pinned, self.addresses[number], size, lane))
        checked(cuda.cuEventRecord(self._event, lane))

    def finish(self, outputs: list[_HostArray], span: range) -> None:
        checked(cuda.cuEventSynchronize(self._event))
        for number, address, image_bytes, copy in outputs:
            if copy:
                own = address + span.start * image_bytes
                copy(own, self._staging[number], len(span) * image_bytes)


def _is_pinned(address: int, size: int) -> bool:
    """Whether it lies within one range of pinned memory, as from PyTorch's `pin_memory`."""
    if size < _SMALL_BYTES:
        return False
    kind, start, length = checked(cuda.cuPointerGetAttributes(3, _KIND_AND_RANGE, address))
    return bool(kind == _HOST_MEMORY and address + size <= int(start) + length)
