"""The one inner loop of all three products.

A *word* is 32 bits that hold four bytes or two 16-bit numbers. A *panel* has a word for each step
and each of `width` channels. Two tables say where in a patch the other operand's words lie:

    sums[targets[row], channel] = sum of  patch[origins[row] + offsets[step]] . panel[step, channel]
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from popcnn.backends.cpu import idioms
from popcnn.backends.cpu.ir import I8, I16, I32, I64, POINTER, Function, Index, Value, Variable
from popcnn.backends.cpu.target import Target
from popcnn.graph.tensor import Array
from popcnn.integer.cpu.frame import Frame
from popcnn.integer.program.kernel import CHANNEL_MULTIPLE

WORD = I32.size
_BIAS = 0x80
_MOST_VECTORS = 4
_MOST_ROWS = 8  # each has a pointer in a general register
_UNROLLED_STEPS = 2  # with more, LLVM spills sums


class _Step(Enum):
    QUADS = auto()  # vpdpbusd or sdot
    BYTE_PAIRS = auto()  # pmaddubsw, which cannot saturate on bytes below 128, then pmaddwd
    SHORT_PAIRS = auto()  # pmaddwd


class Multiplier:
    def __init__(self, frame: Frame, channels: int, patch_is_unsigned: bool) -> None:
        self._frame, self._target, isa = frame, frame.target, frame.target.isa
        self._step = _choose_step(frame.target, patch_is_unsigned)
        self.depth = 2 if self._step is _Step.SHORT_PAIRS else 4  # numbers in a word
        # vpdpbusd takes the patch as unsigned, so 128 is added to signed bytes, and made up for.
        wants_unsigned = self._step is _Step.QUADS and not idioms.has_signed_quads(frame.target)
        self.bias = _BIAS if wants_unsigned and not patch_is_unsigned else 0
        self._vector = I32 * (isa.vector_bytes // WORD)
        widest = _MOST_VECTORS * self._vector.lanes if isa.registers > 16 else CHANNEL_MULTIPLE
        self.width = math.gcd(channels, widest)
        self._vectors = self.width // self._vector.lanes
        spare = 3 if self._step is _Step.BYTE_PAIRS else 2
        if self._step is _Step.SHORT_PAIRS and isa.name == "neon":
            spare = 10  # it takes the panel's words apart
        self.rows = min((isa.registers - spare) // self._vectors - 1, _MOST_ROWS)

    def words(self, numbers: Value) -> Value:
        """From a vector of bytes."""
        return (numbers if self.depth == 4 else numbers.to(I16)).as_lanes(I32)

    def row_table(self, origins: Array, targets: Array, spare_target: int) -> Array:
        """In bytes. Rows that only fill the last register tile go to the spare target."""
        filling = np.tile([0, spare_target], (-origins.size % self.rows, 1))
        return np.concatenate([np.stack([origins.ravel(), targets.ravel()], 1), filling])

    def multiply(
        self,
        patch: Value,
        rows: tuple[Value, int],
        offsets: tuple[Value, Index],
        panel: tuple[Value, int],
        sums: Value,
        initial: Value | None,
    ) -> None:
        """Tables come with their lengths, and the panel with its pitch.

        Each row of sums starts as `initial`, or else as what it was.
        """
        name = self._frame.module.add_once("multiply", self._loop(accumulates=initial is None))
        start = sums if initial is None else initial
        self._frame.code.call(name, patch, *rows, *offsets, *panel, sums, start)

    def subtract_bias(self, sums: Value, panel: Value, pitch: int, steps: Index) -> None:
        """Takes from one row of sums what the bias adds to every row."""
        if not self.bias:
            return
        code = self._frame.code
        bias = code.value(self.bias, I8 * self._vector.size).view(self._vector)
        excess = [code.variable(0, self._vector) for _ in range(self._vectors)]
        with code.loop(0, steps) as step:
            for column, total in enumerate(excess):
                w = (panel + step * pitch).item(column, self._vector)
                total.set(idioms.add_byte_quads(self._target, total.get(), bias, w))
        for column, total in enumerate(excess):
            place = sums + column * self._vector.size
            place.store(place.load(self._vector) - total.get())

    def _loop(self, accumulates: bool) -> Function:
        code = Function(POINTER, POINTER, I64, POINTER, I64, POINTER, I64, POINTER, POINTER)
        patch, table, rows, offsets, steps, panel, pitch, sums, initial = code.parameters
        whole = steps - steps % _UNROLLED_STEPS
        with code.loop(0, rows, self.rows) as first:
            entries = table + first * (2 * I64.size)
            origins = [patch + entries.item(2 * row) for row in range(self.rows)]
            tile = [[code.variable(0, self._vector) for _ in range(self._vectors)] for _ in origins]
            cursor = code.variable(panel)
            for start, stop, count in ((0, whole, _UNROLLED_STEPS), (whole, steps, 1)):
                with code.loop(start, stop, count) as step:
                    for later in range(count):
                        offset = offsets.item(step + later)
                        self._accumulate(tile, [x + offset for x in origins], cursor.get())
                        cursor.set(cursor.get() + pitch)
            for row, totals in enumerate(tile):
                target = entries.item(2 * row + 1)
                for column, total in enumerate(totals):
                    before = (initial + target if accumulates else initial).item(
                        column, self._vector
                    )
                    opcode = "add" if self._step is _Step.QUADS else "sub"
                    place = sums + target + column * self._vector.size
                    place.store(before.binary(opcode, total.get()))
        return code

    def _accumulate(
        self, tile: list[list[Variable]], places: Sequence[Value], panel: Value
    ) -> None:
        vector = self._vector
        ws = [(panel + i * vector.size).load_here(vector) for i in range(self._vectors)]
        for place, totals in zip(places, tile, strict=True):
            x = place.load_here(I32).broadcast(vector.lanes)
            for total, w in zip(totals, ws, strict=True):
                total.set(self._advance(total.get(), x, w))

    def _advance(self, total: Value, x: Value, w: Value) -> Value:
        """Pairs are subtracted: LLVM would regroup additions, and run out of registers."""
        if self._step is _Step.QUADS:
            return idioms.add_byte_quads(self._target, total, x, w)
        if self._step is _Step.BYTE_PAIRS:
            pairs = idioms.multiply_byte_pairs(self._target, x.as_lanes(I8), w.as_lanes(I8))
            x, w = pairs.view(x.type), x.code.value(1, pairs.type).view(x.type)
        return total - idioms.multiply_short_pairs(self._target, x, w)


def _choose_step(target: Target, is_unsigned: bool) -> _Step:
    if idioms.has_byte_quads(target):
        return _Step.QUADS
    return _Step.BYTE_PAIRS if is_unsigned and target.isa.vector_bytes >= 32 else _Step.SHORT_PAIRS
