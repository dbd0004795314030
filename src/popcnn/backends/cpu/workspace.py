"""The memory that one call works in, with every pointer bound."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from popcnn.backends.cpu import memory
from popcnn.backends.cpu.driver import Call
from popcnn.backends.cpu.kernel import Kernel
from popcnn.backends.cpu.schedule import GROUP, Owner, Place, Schedule
from popcnn.graph.tensor import Array


class Workspace:
    """Its size depends on the threads, never on the batch."""

    def __init__(self, schedule: Schedule, kernels: Sequence[Kernel], threads: int) -> None:
        self._schedule = schedule
        self._kernels = [kernels[number] for number in schedule.order]
        self._owned: list[Array] = []
        self.round = GROUP * threads
        shared = self._buffers(Owner.ROUND, self.round)
        lanes = [self._lane(shared | self._buffers(Owner.THREAD, 1)) for _ in range(threads)]
        steps = (n for k in self._kernels for n in (k.tiles, k.blocks, k.nanoseconds))

        self.address = self._table([0] * (Call.ARRAYS + 2 * len(schedule.arrays)))
        self.call = self._owned[-1].data.cast("B").cast("Q")  # faster to write than an array
        self.call[Call.THREADS] = 1
        self.call[Call.ROUND] = self.round
        self.call[Call.STEPS] = self._table(steps)
        self.call[Call.LANES] = self._table(lanes)

    def stop(self) -> None:
        """Ends its call after the tiles that are running. It serves no other."""
        self.call[Call.STOP] = 1

    def _buffers(self, owner: Owner, images: int) -> dict[Place, int]:
        places = [place for place in self._schedule.tensors.values() if place.owner is owner]
        places.sort(key=lambda place: place.layout.size)  # so that a buffer's largest tensor wins
        sizes = {place.number: images * place.layout.size for place in places}
        addresses = {n: self._allocate(size) for n, size in sizes.items()}
        return {place: addresses[place.number] for place in places}

    def _lane(self, buffers: dict[Place, int]) -> int:
        """One thread's scratch, and its table of operands for each step."""
        scratch = self._allocate(max(kernel.scratch_size for kernel in self._kernels))
        tables = [
            self._table(
                buffers[x] if isinstance(x, Place) else memory.address(x) for x in k.operands
            )
            for k in self._kernels
        ]
        return self._table([scratch, *tables])

    def _allocate(self, size: int) -> int:
        self._owned.append(memory.allocate(size))
        return memory.address(self._owned[-1])

    def _table(self, numbers: Iterable[int]) -> int:
        self._owned.append(memory.aligned_copy(np.fromiter(numbers, np.uint64)))
        return memory.address(self._owned[-1])
