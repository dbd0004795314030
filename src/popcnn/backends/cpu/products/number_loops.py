"""What one step of a float32 or int8 product does. A lane is one filter's 32-bit sum."""

from __future__ import annotations

import numpy as np

from popcnn.backends.cpu import idioms
from popcnn.backends.cpu.ir import F32, I8, I16, I32, Type, Value
from popcnn.backends.cpu.products.arithmetic import InnerLoop
from popcnn.backends.rounding import pad_last
from popcnn.graph.tensor import Array


class NumberLoop(InnerLoop):
    element: Type  # of input and weights; `macs` of them fill a lane
    spare_registers = 4
    is_depthwise = False
    temporaries = 0  # registers that a step needs beside its input and weights

    def input(self, address: Value) -> Value:
        return address.load_here(self.lane).broadcast(self.vector.lanes)

    def shift(self, zero: int) -> int:
        """What is taken from each byte of input on its way into the patch."""
        return zero

    def entries(self, runs: Array) -> Array:
        """From weights as (filters, runs, values) to (filters, steps). A run ends in zeros."""
        filled = np.ascontiguousarray(pad_last(runs, self.macs), self.element.dtype)
        return filled.view(self.lane.dtype).reshape(len(runs), -1)


class FloatProducts(NumberLoop):
    name = "float32"
    macs = 1
    lane = element = accumulator = F32

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        return x.multiply_add(w, accumulator)


class ShortPairs(NumberLoop):
    """Bytes are widened to 16 bits first: x86's byte multiply saturates its sums of two."""

    name = "int8 pairs"
    macs = 2
    element, accumulator = I16, I32
    temporaries = 1

    def entries(self, runs: Array) -> Array:
        return super().entries(-runs.astype(np.int16))

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        """It subtracts, with negated weights: LLVM would reorder adds until registers ran out."""
        return accumulator - idioms.multiply_short_pairs(self.target, x, w)


class ByteQuads(NumberLoop):
    """VNNI, whose input is unsigned; or Arm's dot product, whose input is signed."""

    name = "int8 dot"
    macs = 4
    element, accumulator = I8, I32

    def shift(self, zero: int) -> int:
        return 128 if idioms.has_signed_quads(self.target) else 0

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        return idioms.add_byte_quads(self.target, accumulator, x, w)
