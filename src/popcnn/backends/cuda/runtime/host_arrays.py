"""NumPy arrays through the GPU in chunks, so that copies, transfers and the network overlap.

    array -> pinned memory -> a lane: upload, network, download -> pinned memory -> array

The bus reads only pinned memory, and one core fills that far more slowly than the bus empties it.
So helper threads copy each chunk in slices, a few chunks ahead. Only the caller's thread talks to
the driver. An array that is pinned already goes to the bus as it is.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
from cuda.bindings import driver as cuda

from popcnn.backends.cores import default_threads
from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.runtime.gpu import Buffers, Gpu
from popcnn.backends.rounding import divide_up
from popcnn.graph.tensor import Array

CHUNK_BYTES = 12 * 2**20  # large enough to hide a launch, and small enough that the first is quick
_SLICE_BYTES = 3 * 2**20  # large enough to be worth waking a thread
_SMALL_BYTES = 2**18  # an array that takes little longer to copy than to ask whether it is pinned
_THREADS = 12
_LANES = 2  # so that one's network runs during the other's transfers
_AHEAD = 5  # chunks that are being copied

Enqueue = Callable[[Sequence[int], int, int], None]  # takes pointers, a batch size and a stream


class HostArrays:
    """`sizes` has one image's bytes in each input, then in each output."""

    def __init__(self, gpu: Gpu, sizes: Sequence[int]) -> None:
        self._gpu, self._sizes = gpu, sizes
        self._images = max(CHUNK_BYTES // sum(sizes), 1)  # in a chunk
        self._helpers = ThreadPoolExecutor(min(default_threads(), _THREADS), "popcnn-copy")
        self._lanes: list[_Lane] = []
        self._pinned: list[list[Array]] = []  # for each chunk that is under way
        self._lock = threading.Lock()

    def run(self, enqueue: Enqueue, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        with self._gpu, self._lock:  # a forked child must fail before it waits
            arrays = [(array, _is_pinned(array)) for array in (*inputs, *outputs)]
            chunks: list[_Chunk] = []  # those that are under way. The first `running` are launched
            running, turns = 0, divide_up(len(inputs[0]), self._images)
            try:
                for turn in range(turns):
                    chunks.append(self._start_copies(turn, arrays, len(inputs)))
                    ahead = _AHEAD - 1 if chunks[-1].copies and turn + 1 < turns else 0
                    while len(chunks) - running > ahead:
                        if running == _LANES:
                            self._finish(chunks[0])
                            del chunks[0]
                            running -= 1
                        chunks[running].launch(enqueue)
                        running += 1
                for chunk in chunks:
                    self._finish(chunk)
            except BaseException:  # nothing may touch these arrays, or the pinned ones, later
                wait([copy for chunk in chunks for copy in chunk.copies])
                for lane in self._lanes:
                    cuda.cuStreamSynchronize(lane.stream)
                raise

    def _start_copies(self, turn: int, arrays: list[tuple[Array, bool]], inputs: int) -> _Chunk:
        """`arrays` has the inputs, then the outputs, and says which are pinned."""
        gpu, most = self._gpu, self._images
        if turn == len(self._lanes) < _LANES:
            self._lanes.append(_Lane(gpu, self._sizes, most))
        if turn == len(self._pinned) < _AHEAD + _LANES:
            self._pinned.append([gpu.allocate_pinned(self, size * most) for size in self._sizes])
        lane, rooms = self._lanes[turn % _LANES], self._pinned[turn % (_AHEAD + _LANES)]
        transfers, copies = [], []
        for (array, is_pinned), room, address in zip(arrays, rooms, lane.addresses, strict=True):
            rows = array[turn * most : (turn + 1) * most]
            own = rows.reshape(-1).view(np.uint8)
            transfers.append((own, own if is_pinned else room[: len(own)], address))
        for own, pinned, _ in transfers[:inputs]:
            copies += self._copy(pinned, own)
        return _Chunk(len(rows), lane, transfers[:inputs], transfers[inputs:], copies)

    def _finish(self, chunk: _Chunk) -> None:
        checked(cuda.cuStreamSynchronize(chunk.lane.stream))
        for own, pinned, _ in chunk.downloads:
            chunk.copies.extend(self._copy(own, pinned))
        for copy in chunk.copies:
            copy.result()

    def _copy(self, destination: Array, source: Array) -> list[Future[None]]:
        """Gives the slices that are not yet copied."""
        if destination is source:
            return []
        if (count := round(len(source) / _SLICE_BYTES)) > 1:
            size = divide_up(len(source), count)
            slices = [slice(start, start + size) for start in range(0, len(source), size)]
            with contextlib.suppress(RuntimeError):  # after the main thread, a pool takes no work
                return [self._helpers.submit(np.copyto, destination[x], source[x]) for x in slices]
        destination[:] = source
        return []


class _Lane(Buffers):
    """A stream, and room on the GPU for a chunk."""

    def __init__(self, gpu: Gpu, sizes: Sequence[int], capacity: int) -> None:
        super().__init__(gpu, sizes, capacity)
        self.stream = gpu.new_stream(self)


# An array's bytes in a chunk; where the bus reads or writes them; and their address on the GPU.
_Transfer = tuple[Array, Array, int]


class _Chunk(NamedTuple):
    images: int
    lane: _Lane
    uploads: list[_Transfer]
    downloads: list[_Transfer]
    copies: list[Future[None]]  # that helpers make

    def launch(self, enqueue: Enqueue) -> None:
        stream = self.lane.stream
        for copy in self.copies:
            copy.result()
        for _, pinned, address in self.uploads:
            checked(cuda.cuMemcpyHtoDAsync(address, pinned, len(pinned), stream))
        enqueue(self.lane.addresses, self.images, int(stream))
        for _, pinned, address in self.downloads:
            checked(cuda.cuMemcpyDtoHAsync(pinned, address, len(pinned), stream))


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
