"""Run-time values. An operation on one writes an instruction, and gives its result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from popcnn.backends.cpu.ir.types import I1, I32, I64, POINTER, VOID, Type

if TYPE_CHECKING:
    from popcnn.backends.cpu.ir.functions import Function


class Value:
    """Integers are signed, but `>>`, `//` and `%` are unsigned. Pointers advance in bytes."""

    __slots__ = ("code", "name", "type")

    def __init__(self, code: Function, type: Type, name: str) -> None:
        self.code, self.type, self.name = code, type, name

    def __str__(self) -> str:
        return f"{self.type.text} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while code is written: use `when`")

    def __add__(self, other: Operand) -> Value:
        if isinstance(other, int) and other == 0:
            return self
        if self.type is POINTER:
            offset = self.code.value(other, I64)
            return self.code.compute(POINTER, f"getelementptr i8, ptr {self.name}, {offset}")
        return self.binary("fadd" if self.type.is_float else "add", other)

    def __sub__(self, other: Operand) -> Value:
        if isinstance(other, int) and other == 0:
            return self
        return self.binary("fsub" if self.type.is_float else "sub", other)

    def __rsub__(self, other: float) -> Value:
        return self.code.value(other, self.type) - self

    def __mul__(self, other: Operand) -> Value:
        if isinstance(other, int) and other == 1:
            return self
        return self.binary("fmul" if self.type.is_float else "mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Value:
        """Of floats."""
        return self.code.compute(self.type, f"fneg {self}")

    def __abs__(self) -> Value:
        """Of floats."""
        return self.code.intrinsic(f"llvm.fabs.{self.type.suffix}", self.type, self)

    def __truediv__(self, other: Operand) -> Value:
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.code.value(other, self.type) / self

    def __floordiv__(self, other: Operand) -> Value:
        return self.binary("udiv", other)

    def __mod__(self, other: Operand) -> Value:
        return self.binary("urem", other)

    def __and__(self, other: Operand) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self.binary("xor", other)

    def __lshift__(self, other: Operand) -> Value:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self.binary("lshr", other)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("slt", "olt", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("sle", "ole", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare("sgt", "ogt", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare("sge", "oge", other)

    def equals(self, other: Operand) -> Value:
        return self._compare("eq", "oeq", other)

    def differs(self, other: Operand) -> Value:
        """True for NaN, even against itself."""
        return self._compare("ne", "une", other)

    def binary(self, opcode: str, other: Operand) -> Value:
        right = self.code.value(other, self.type)
        return self.code.compute(self.type, f"{opcode} {self.type.text} {self.name}, {right.name}")

    def choose(self, if_true: Value, if_false: Operand) -> Value:
        other = self.code.value(if_false, if_true.type)
        return self.code.emit(if_true.type, f"select {self}, {if_true}, {other}")

    def to(self, element: Type, signed: bool = True) -> Value:
        """Converts each lane's number. Floats go toward zero, and must fit."""
        source, result = self.type, element * self.type.lanes
        if source == result:
            return self
        if source.is_float and result.is_float:
            opcode = "fptrunc" if result.bits < source.bits else "fpext"
        elif source.is_float or result.is_float:
            opcode = "fptosi" if source.is_float else "sitofp" if signed else "uitofp"
        else:
            opcode = "trunc" if result.bits < source.bits else "sext" if signed else "zext"
        return self.code.emit(result, f"{opcode} {self} to {result}")

    def view(self, type: Type) -> Value:
        """The same bits as another type."""
        return self if type == self.type else self.code.emit(type, f"bitcast {self} to {type}")

    def as_lanes(self, element: Type) -> Value:
        """The same vector, cut into other lanes."""
        return self.view(element * (self.type.size // element.size))

    def shuffle(self, lanes: Iterable[int], second: Value | None = None) -> Value:
        """Picks lanes from this vector followed by `second`, which defaults to zeros."""
        wanted = tuple(lanes)
        if wanted == tuple(range(self.type.lanes)):
            return self
        picks = self.code.vector(I32, wanted)
        other = self.code.value(0 if second is None else second, self.type)
        result = self.type * picks.type.lanes
        return self.code.emit(result, f"shufflevector {self}, {other}, {picks}")

    def resize(self, lanes: int) -> Value:
        """Drops the last lanes, or appends zeros."""
        have = self.type.lanes
        return self.shuffle(min(lane, have) for lane in range(lanes))

    def broadcast(self, lanes: int) -> Value:
        return self.code.value(0, self.type * 1).with_lane(0, self).shuffle([0] * lanes)

    def lane(self, index: Index) -> Value:
        return self.code.emit(
            self.type * 0, f"extractelement {self}, {self.code.value(index, I64)}"
        )

    def with_lane(self, index: int, value: Value) -> Value:
        return self.code.emit(self.type, f"insertelement {self}, {value}, i32 {index}")

    def with_sign_of(self, other: Value) -> Value:
        return self.code.intrinsic(f"llvm.copysign.{self.type.suffix}", self.type, self, other)

    def popcount(self) -> Value:
        return self.code.intrinsic(f"llvm.ctpop.{self.type.suffix}", self.type, self)

    def multiply_add(self, factor: Value, addend: Value) -> Value:
        """Fused where the CPU can, so not for an epilogue that must round twice."""
        name = f"llvm.fmuladd.{self.type.suffix}"
        return self.code.intrinsic(name, self.type, self, factor, addend)

    def load(self, type: Type) -> Value:
        return self.code.emit(type, f"load {type}, {self}, align 1")

    def load_here(self, type: Type) -> Value:
        """A load that LLVM neither merges nor moves past another: that could spill the sums."""
        return self.code.emit(type, f"load volatile {type}, {self}, align 1")

    def store(self, value: Value) -> None:
        self.code.emit(VOID, f"store {value}, {self}, align 1")

    def prefetch(self, level: int = 2) -> None:
        """Asks for this line in a level of the cache. Any address will do: it never faults."""
        read, locality, data = (self.code.value(number, I32) for number in (0, 4 - level, 1))
        self.code.intrinsic("llvm.prefetch.p0", VOID, self, read, locality, data)

    def item(self, index: Index, type: Type = I64) -> Value:
        """Element `index` of the array that this points to."""
        return (self + index * type.size).load(type)

    def _compare(self, for_integers: str, for_floats: str, other: Operand) -> Value:
        test = f"fcmp {for_floats}" if self.type.is_float else f"icmp {for_integers}"
        right = self.code.value(other, self.type)
        return self.code.emit(I1 * self.type.lanes, f"{test} {self}, {right.name}")


Operand = Value | float
Index = Value | int


def minimum(a: Index, b: Index) -> Index:
    if isinstance(a, Value):
        return (a < b).choose(a, b)
    return minimum(b, a) if isinstance(b, Value) else min(a, b)


def maximum(a: Index, b: Index) -> Index:
    if isinstance(a, Value):
        return (a > b).choose(a, b)
    return maximum(b, a) if isinstance(b, Value) else max(a, b)


def concatenate(vectors: Sequence[Value]) -> Value:
    """Joins a power of two of equal vectors."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    first, second = concatenate(vectors[:half]), concatenate(vectors[half:])
    return first.shuffle(range(2 * first.type.lanes), second)
