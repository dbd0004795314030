"""Integer expressions, written with Python's operators, and the buffers that they read."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from popcnn.graph.tensor import Array
from popcnn.integer.program.kernel import Level, Op


class Region(Enum):
    OUTER = auto()  # it outlives the program, and the runner places it
    CONSTANT = auto()
    TOTAL = auto()  # zero at the start of each step
    SCRATCH = auto()


@dataclass(frozen=True, eq=False)
class Buffer:
    region: Region
    dtype: str
    count: int
    content: Array | None = None  # of a constant

    @property
    def size(self) -> int:
        return self.count * np.dtype(self.dtype).itemsize

    def load(self, level: Level = Level.SCALAR) -> Value:
        return self._read(Op.LOAD, level)

    def load_pixel(self, pixel: Value) -> Value:
        return self._read(Op.LOAD_PIXEL, Level.ELEMENT, pixel)

    def gather(self, index: Value) -> Value:
        return self._read(Op.GATHER, index.level, index)

    def _read(self, op: Op, level: Level, *operands: Value) -> Value:
        return Value(op, 64 if self.dtype == "int64" else 32, level, operands, self)


@dataclass(frozen=True, eq=False)
class Value:
    """Where the widths of two operands differ, the narrower is widened."""

    op: Op
    bits: int
    level: Level
    operands: tuple[Value, ...] = field(default=(), repr=False)
    buffer: Buffer | None = None
    number: int = 0
    reads: frozenset[Value] = field(init=False, repr=False)  # the loads that it depends on

    def __post_init__(self) -> None:
        own = frozenset([self] if self.buffer else [])
        object.__setattr__(self, "reads", own.union(*(x.reads for x in self.operands)))

    def cast(self, bits: int) -> Value:
        return self if bits == self.bits else _apply(Op.CAST, bits, self)

    def __add__(self, other: Operand) -> Value:
        return _binary(Op.ADD, self, other)

    def __sub__(self, other: Operand) -> Value:
        return _binary(Op.SUBTRACT, self, other)

    def __rsub__(self, other: int) -> Value:
        return _binary(Op.SUBTRACT, other, self)

    def __neg__(self) -> Value:
        return 0 - self

    def __abs__(self) -> Value:
        return _apply(Op.ABSOLUTE, self.bits, self)

    def __mul__(self, other: Operand) -> Value:
        return _binary(Op.MULTIPLY, self, other)

    def __floordiv__(self, other: Operand) -> Value:
        """Unsigned."""
        return _binary(Op.DIVIDE, self, other)

    def __mod__(self, other: Operand) -> Value:
        """Unsigned."""
        return self - self // other * other

    def __and__(self, other: Operand) -> Value:
        return _binary(Op.AND, self, other)

    def __xor__(self, other: Operand) -> Value:
        return _binary(Op.XOR, self, other)

    def __lshift__(self, count: Operand) -> Value:
        return self._shift(Op.SHIFT_LEFT, count)

    def __rshift__(self, count: Operand) -> Value:
        return self._shift(Op.SHIFT_RIGHT, count)

    def shift_unsigned(self, count: Operand) -> Value:
        return self._shift(Op.SHIFT_RIGHT_UNSIGNED, count)

    def times_wide(self, other: Value) -> Value:
        return _apply(Op.MULTIPLY_WIDE, 64, self, other)

    def bit_length(self) -> Value:
        return _apply(Op.BIT_LENGTH, 32, self)

    def largest(self) -> Value:
        """Over the channels, of a uniform value that is not negative."""
        if self.level is Level.SCALAR:
            return self
        return Value(Op.LARGEST, self.bits, Level.SCALAR, (self,))

    def _shift(self, op: Op, count: Operand) -> Value:
        return _apply(op, self.bits, self, _as_value(count, 32))


Operand = Value | int

PIXEL = Value(Op.PIXEL, 32, Level.PIXEL)
CHANNEL = Value(Op.CHANNEL, 32, Level.CHANNEL)


def constant(number: int, bits: int = 32) -> Value:
    """It wraps into the signed range."""
    half = 1 << bits - 1
    return Value(Op.CONSTANT, bits, Level.SCALAR, number=(number + half) % (2 * half) - half)


def setting(number: int) -> Value:
    """A 32-bit number that is loaded, so that kernels which differ only in it share their code."""
    return table(np.array([constant(number).number], np.int32)).load()


def table(content: Array) -> Buffer:
    return Buffer(Region.CONSTANT, content.dtype.name, content.size, content)


def minimum(a: Operand, b: Operand) -> Value:
    return _binary(Op.MINIMUM, a, b)


def maximum(a: Operand, b: Operand) -> Value:
    return _binary(Op.MAXIMUM, a, b)


def clamp(x: Value, least: Operand, most: Operand) -> Value:
    return minimum(maximum(x, least), most)


def if_less(a: Operand, b: Operand, then: Operand, otherwise: Operand) -> Value:
    results = _alike(then, otherwise)
    return _apply(Op.IF_LESS, results[0].bits, *_alike(a, b), *results)


def _binary(op: Op, a: Operand, b: Operand) -> Value:
    operands = _alike(a, b)
    return _apply(op, operands[0].bits, *operands)


def _alike(*operands: Operand) -> list[Value]:
    bits = max((x.bits for x in operands if isinstance(x, Value)), default=32)
    return [_as_value(x, bits) for x in operands]


def _as_value(x: Operand, bits: int) -> Value:
    return x.cast(bits) if isinstance(x, Value) else constant(x, bits)


def _apply(op: Op, bits: int, *operands: Value) -> Value:
    return Value(op, bits, functools.reduce(operator.or_, (x.level for x in operands)), operands)
