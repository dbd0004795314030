"""The microkernels of a Cortex-M4, whose registers are 32 bits wide, and their weights in flash.

Its DSP instructions treat a register as two 16-bit halves, or as four bytes:

    uxtab16, sxtb16    widen bytes 0 and 2, or 1 and 3, into the halves
    smlad              multiplies the halves of two registers, and adds both products to a sum
    usada8             adds four bytes to a sum

`columns.py` has the loops around them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from popcnn.backends.cpu.ir import F32, I16, I32, Value
from popcnn.backends.cpu.kernels.microkernels import Microkernel
from popcnn.backends.rounding import pad_last
from popcnn.graph.tensor import UINT8, Array, Format

_Words = TypeVar("_Words", Array, Value)

_BOTH_HALVES = 0x10001


class DualMultiply(Microkernel):
    """Two bytes of input, widened to halves, by two weights."""

    name = "smlad"
    macs = 2

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        return _instruction("smlad", x, w, accumulator)


class HalfMultiply(DualMultiply):
    """For depthwise layers, where the two halves are of different channels."""

    name = "depthwise"
    macs = 1

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        return accumulator + x.to(I32) * w.to(I32)


class ScalarFloat(Microkernel):
    name = "float32"
    macs = 1
    element = accumulator = F32

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        return x.multiply_add(w, accumulator)


class CarrySave(Microkernel):
    """Counts the bits that differ in three words, on a CPU with no instruction to count bits.

    A full adder turns three words of differences into two, with the bits that count once and twice:

        ones = a ^ b ^ c        twos = ones ^ ((a ^ b) | (a ^ c))

    Those three XORs commute with the XOR of input and weights. So `encode` applies them to each
    operand beforehand, and the adder costs two instructions.
    """

    name = "carry-save"
    macs = 96
    words = 3

    @staticmethod
    def encode(a: _Words, b: _Words, c: _Words) -> list[_Words]:
        return [a ^ b, a ^ c, a ^ b ^ c]

    def step(self, accumulator: Value, x: Value, w: Value) -> Value:
        ab, ac, ones = (x.lane(index) ^ w.lane(index) for index in range(self.words))
        twos = ones ^ (ab | ac)
        # Swapping bits between the two gives fields of 2 bits, and then come fields of 4 and 8.
        swapped = (twos ^ (ones >> 1)) & 0x55555555
        even, odd = ones ^ (swapped << 1), twos ^ swapped
        nibbles = (even & 0x33333333) + (odd & 0x33333333)
        nibbles = nibbles + ((even & 0xCCCCCCCC) >> 2) + ((odd & 0xCCCCCCCC) >> 2)
        return add_bytes(accumulator, (nibbles & 0x0F0F0F0F) + ((nibbles & 0xF0F0F0F0) >> 4))


def widen_bytes(word: Value, zero: int) -> list[Value]:
    """Bytes 0 and 2 as halves, and then bytes 1 and 3, each less the zero point."""
    turned = [word, _rotated(word, 8)]
    if not zero:
        return [_instruction("uxtb16", each) for each in turned]
    minus_zero = word.code.value((-zero & 0xFFFF) * _BOTH_HALVES, I32)
    return [_instruction("uxtab16", minus_zero, each) for each in turned]


def halves(word: Value) -> list[Value]:
    return [word.to(I16), word.signed_shift(16).to(I16)]


def add_bytes(total: Value, word: Value) -> Value:
    return _instruction("usada8", word, word.code.value(0, I32), total)


@dataclass(frozen=True)
class Digits:
    """Integer weights in 1, 2, 4 or 8 bits. A weight is `low + step * digit`, by its format.

    Digits go in pairs, one in each half of a word, so that a shift and a mask give both:

        bit 31                         16 15                          0
           | .. | pair 2 | pair 1 | pair 0 | .. | pair 2 | pair 1 | pair 0 |
    """

    bits: int
    format: Format

    @classmethod
    def of(cls, format: Format) -> Digits:
        """Those of 8 bits are the signed weights' own bytes."""
        bits = 1 << (format.bits - 1).bit_length()
        return cls(bits, UINT8 if bits == 8 else format)

    @property
    def pairs(self) -> int:
        """In a word."""
        return I16.bits // self.bits

    def pack(self, weights: Array) -> Array:
        """From (..., pairs, 2) to (..., words)."""
        digits = self.format.digits_of(weights) & 2**self.bits - 1  # padding may be no level
        fields = pad_last(digits.astype(np.uint16).swapaxes(-1, -2), self.pairs)
        fields = fields.reshape(*fields.shape[:-1], -1, self.pairs)
        places = np.arange(0, I16.bits, self.bits, dtype=np.uint16)
        both = (fields << places).sum(axis=-1, dtype=np.uint16).swapaxes(-1, -2)
        words: Array = np.ascontiguousarray(both).view(np.int32)[..., 0]
        return words

    def digits(self, words: Value, pair: int) -> Value:
        """A pair of them, as halves."""
        word, shift = load_word(words, pair // self.pairs), pair % self.pairs * self.bits
        if self.bits == 8:
            return _instruction("sxtb16", _rotated(word, shift))
        return (word >> shift) & ((1 << self.bits) - 1) * _BOTH_HALVES

    def weights(self, words: Value, pair: int) -> list[Value]:
        """A pair of them, as two 16-bit numbers."""
        scaled = self.digits(words, pair) * self.format.step
        if not self.format.low:
            return halves(scaled)
        lows = words.code.value((self.format.low & 0xFFFF) * _BOTH_HALVES, I32)
        return halves(_instruction("sadd16", scaled, lows))


def load_word(words: Value, index: int) -> Value:
    """LLVM loads two words with one instruction only if it knows that they are aligned."""
    return (words + index * I32.size).load(I32, alignment=I32.size)


def _rotated(word: Value, bits: int) -> Value:
    return (word >> bits) | (word << I32.bits - bits) if bits else word


def _instruction(name: str, *operands: Value) -> Value:
    return operands[0].code.intrinsic(f"llvm.arm.{name}", I32, *operands)
