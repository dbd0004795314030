"""What one step of the broadcast product does, for each kind of input."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from popcnn.backends.cpu import idioms
from popcnn.backends.cpu.ir import F32, I8, I16, I32, Type, Value
from popcnn.backends.cpu.products.patch import Patch, Windows, run_bytes
from popcnn.backends.cpu.products.weights import as_words
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.target import Target
from popcnn.backends.rounding import divide_up
from popcnn.graph.tensor import Array
from popcnn.plan.convolutions import Convolution
from popcnn.plan.raw_sums import positive_counts

# Few enough that a chunk's weights stay in the first-level cache.
_CACHED_STEPS = 160


class InnerLoop(ABC):
    """The instructions that a product repeats. Their top rate is its ceiling."""

    name: str
    macs: int  # in one lane of one step
    lane: Type = I32  # a filter's share of a vector of weights
    accumulator: Type
    spare_registers: int  # that a step needs beside the accumulators

    def __init__(self, target: Target) -> None:
        self.target = target
        self.vector = self.lane * (target.isa.vector_bytes // self.lane.size)
        self.sum_type = self.accumulator * (self.vector.size // self.accumulator.size)
        self.accumulators = target.isa.registers - self.spare_registers

    def input(self, address: Value) -> Value:
        return address.load(I32).broadcast(self.vector.lanes)

    @abstractmethod
    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        """Multiplies the same input, in every lane, by one entry of each lane's filter."""


class Arithmetic(InnerLoop):
    """An inner loop with all else that the broadcast product needs to know."""

    element: Type = I8  # of the patch
    total: Type = I32
    most_steps = _CACHED_STEPS  # that an accumulator holds
    longest_group = 12
    needs_mask = False  # whether what follows a run in the patch would be counted

    def windows(self, scope: Scope, patch: Patch) -> Windows:
        """By default, a step takes the patch's next four bytes."""
        origins, steps = patch.origins(), divide_up(patch.run_size, I32.size)
        return Windows(patch.start, origins, patch.run_offsets(), steps, I32.size)

    @abstractmethod
    def entries(self, conv: Convolution, planar: bool) -> Array:
        """The weights as (filters, steps), each as wide as a lane."""

    def widen(self, accumulator: Value) -> Value:
        return accumulator

    def raw(self, total: Value) -> Value:
        return total

    def raw_offsets(self, conv: Convolution) -> Array:
        return np.zeros(conv.weights.shape[0], np.int64)


class WordPopcount(Arithmetic):
    """Counts the bits that differ, 32 at a time."""

    name = "popcount"
    macs = 32
    accumulator = I32
    spare_registers = 8
    longest_group = 5
    needs_mask = True

    def entries(self, conv: Convolution, planar: bool) -> Array:
        return as_words(run_bytes(conv))

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        return accumulator + (x ^ w).view(accumulator.type).popcount()

    def raw(self, total: Value) -> Value:
        return 0 - total

    def raw_offsets(self, conv: Convolution) -> Array:
        return positive_counts(conv)


class BytePopcount(WordPopcount):
    """The same in bytes, which are widened only when they might overflow."""

    accumulator = I8
    most_steps = 255 // 8

    def widen(self, accumulator: Value) -> Value:
        ones = accumulator.code.value(1, accumulator.type)
        shorts = idioms.multiply_byte_pairs(self.target, accumulator, ones)
        return idioms.add_short_pairs(self.target, shorts)


class PixelSums(Arithmetic):
    """Adds and subtracts unsigned bytes, two into each 16-bit half of a lane."""

    name = "uint8"
    macs = 4
    accumulator = I16
    most_steps = (2**15 - 1) // (2 * 255)
    spare_registers = 8

    def entries(self, conv: Convolution, planar: bool) -> Array:
        values = conv.weights.values()
        return as_words(values.reshape(*values.shape[:2], -1))

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        return accumulator + idioms.multiply_byte_pairs(self.target, x.as_lanes(I8), w.as_lanes(I8))

    def widen(self, accumulator: Value) -> Value:
        return idioms.add_short_pairs(self.target, accumulator)


class FloatSums(Arithmetic):
    """A product with +-1 is exact, so a fused multiply-add rounds as a plain sum does."""

    name = "float32"
    macs = 1
    element = accumulator = total = F32
    spare_registers = 4

    def entries(self, conv: Convolution, planar: bool) -> Array:
        values = conv.weights.values()
        ordered = values.transpose(0, 3, 1, 2) if planar else values
        return ordered.reshape(len(values), -1).astype(np.float32)

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        return x.as_lanes(F32).multiply_add(w.as_lanes(F32), accumulator)
