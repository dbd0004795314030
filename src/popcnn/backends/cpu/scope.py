"""What the parts of one kernel share while it is written: its code, operands and scratch."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from popcnn.backends.cpu import memory
from popcnn.backends.cpu.ir import I64, POINTER, Function, Index, Value
from popcnn.backends.cpu.schedule import Owner, Place
from popcnn.backends.cpu.target import Target
from popcnn.backends.rounding import round_up
from popcnn.graph.tensor import Array

_FEW_THREADS = 4  # up to here, all numbers of threads share their code


class Scope:
    """A kernel is `(operands, arrays, scratch, image, images, tile, first block, end block)`.

    Weights and buffers reach it through the table `operands`, so stages of one shape share code.
    `arrays` are the caller's. Images count from the start of the round.
    """

    def __init__(self, target: Target, threads: int) -> None:
        self.target = target
        self.tasks = 2 * max(threads, _FEW_THREADS)  # into which one image's stage should split
        self.code = Function(*[POINTER] * 3, *[I64] * 5)
        self._table, self._arrays, self._scratch, *counts = self.code.parameters
        self.image, self.images, self.tile, self.first_block, self.end_block = counts
        self.operands: list[Array | Place] = []
        self.scratch_size = 0
        self._pointers: dict[Hashable, Value] = {}

    def constant(self, key: Hashable, make: Callable[[], Array]) -> Value:
        """A pointer to an aligned array, which is made the first time that `key` is asked for."""
        if key not in self._pointers:
            self._add_operand(key, memory.aligned_copy(make()))
        return self._pointers[key]

    def tensor(self, place: Place, image: Index) -> Value:
        """A pointer to one image's values."""
        if place not in self._pointers and place.owner is Owner.CALLER:
            with self.code.at_entry():
                self._pointers[place] = self._arrays.item(place.number, POINTER)
        elif place not in self._pointers:
            self._add_operand(place, place)
        start = self._pointers[place]
        is_one_image = place.owner in (Owner.THREAD, Owner.TILE)
        return start if is_one_image else start + image * place.layout.size

    def keep_in_scratch(self, place: Place, first_pixel: Index, pixels: int) -> None:
        """Gives a tensor room for so many of its pixels, from the first on."""
        size = place.layout.pixel_size
        self._pointers[place] = self.scratch(pixels * size) + first_pixel * -size

    def scratch(self, size: int) -> Value:
        """A pointer to aligned bytes of this thread's, which hold anything at first."""
        with self.code.at_entry():
            start = self._scratch + self.scratch_size
        self.scratch_size += round_up(size, memory.ALIGNMENT)
        return start

    def _add_operand(self, key: Hashable, operand: Array | Place) -> None:
        with self.code.at_entry():
            self._pointers[key] = self._table.item(len(self.operands), POINTER)
        self.operands.append(operand)
