"""Where a program's own buffers lie: totals, then constants, then scratch that phases share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from popcnn.backends.rounding import round_up
from popcnn.integer.program.assembly import Program
from popcnn.integer.program.kernel import CHANNEL_MULTIPLE, Instruction, Kernel, Level, Op
from popcnn.integer.program.machine import ALIGNMENT, Call, Machine, Phase
from popcnn.integer.program.values import Buffer, Region

_TOTAL_BYTES = 8


@dataclass(frozen=True)
class SharedTotals:
    """Neighbouring totals that all workers must combine after a phase."""

    op: Op
    offset: int
    count: int


class Arena:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._offsets: dict[Buffer, int] = {}
        self.size = 0
        self.lifetimes: dict[Buffer, range] = {}  # in phases
        for index, phase in enumerate(program):
            for buffer in (buffer for use in phase for buffer in use.buffers):
                first = self.lifetimes[buffer].start if buffer in self.lifetimes else index
                self.lifetimes[buffer] = range(first, index + 1)
        self.shared_totals = [self._place_shared_totals(index) for index in range(len(program))]
        self._place(self._unplaced(Region.TOTAL))
        self._totals_size = self.size
        self._constants = self._unplaced(Region.CONSTANT)
        self._place(self._constants)
        self._place_scratch()

    def allocate(self, machine: Machine) -> None:
        self.memory = machine.allocate(self.size)
        for buffer in self._constants:
            assert buffer.content is not None
            self.memory.write(self._offsets[buffer], buffer.content)

    def phases(self, outer: Mapping[Buffer, int]) -> list[Phase]:
        """`outer` has the addresses of the OUTER buffers."""
        start = self.memory.address
        addresses = {**outer, **{buffer: start + at for buffer, at in self._offsets.items()}}
        phases = [
            [Call(use.kernel, tuple(addresses[buffer] for buffer in use.buffers)) for use in phase]
            for phase in self._program
        ]
        if self._totals_size:
            phases[0].append(Call(_clearing(self._totals_size // _TOTAL_BYTES), (start,)))
        return list(phases)

    def _place_shared_totals(self, phase: int) -> list[SharedTotals]:
        groups = []
        for op in (Op.ADD_INTO, Op.MAXIMUM_INTO):
            start = self.size
            self._place(
                [b for use in self._program[phase] if use.is_shared for b in use.totals(op)]
            )
            if self.size > start:
                groups.append(SharedTotals(op, start, (self.size - start) // _TOTAL_BYTES))
        return groups

    def _unplaced(self, region: Region) -> list[Buffer]:
        return [b for b in self.lifetimes if b.region is region and b not in self._offsets]

    def _place(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            self._offsets[buffer] = self.size
            self.size += round_up(buffer.size, ALIGNMENT)

    def _place_scratch(self) -> None:
        """In the order of their births, each takes the place of the last of its size to die."""
        places: dict[int, list[Buffer]] = {}
        for buffer in self._unplaced(Region.SCRATCH):
            holders, born = places.setdefault(buffer.size, []), self.lifetimes[buffer].start
            if dead := [other for other in holders if self.lifetimes[other].stop <= born]:
                previous = max(dead, key=lambda other: self.lifetimes[other].stop)
                holders.remove(previous)
                self._offsets[buffer] = self._offsets[previous]
            else:
                self._place([buffer])
            holders.append(buffer)


def _clearing(count: int) -> Kernel:
    zero = Instruction(Op.CONSTANT, 64, Level.SCALAR)
    store = Instruction(Op.STORE, 64, Level.ELEMENT, (0,), slot=0)
    return Kernel(count // CHANNEL_MULTIPLE, CHANNEL_MULTIPLE, ("int64",), (zero, store))
