"""A thin vocabulary for writing LLVM IR: typed values with operators, loops and variables.

It writes text directly. The text is the kernel cache's key, so every start pays for writing it,
and `llvmlite.ir`'s object tree is several times slower to build and print.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Type:
    """`I16 * 8` is a vector of eight 16-bit integers."""

    element: str
    bits: int  # of one element
    lanes: int = 0  # 0 for a scalar

    def __mul__(self, lanes: int) -> Type:
        return Type(self.element, self.bits, lanes)

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def is_float(self) -> bool:
        return self.element == "float"

    @property
    def size(self) -> int:
        """In bytes."""
        return self.bits * max(self.lanes, 1) // 8

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"{'f' if self.is_float else 'i'}{self.bits // 8}")

    @property
    def suffix(self) -> str:
        """As the names of overloaded intrinsics spell it."""
        return (f"v{self.lanes}" if self.lanes else "") + ("f32" if self.is_float else self.element)


def integer(bits: int) -> Type:
    return Type(f"i{bits}", bits)


I1, I8, I16, I32, I64 = map(integer, (1, 8, 16, 32, 64))
F32 = Type("float", 32)
POINTER = Type("ptr", 64)
VOID = Type("void", 0)


class Value:
    """Integers are signed, but `>>`, `//` and `%` are unsigned. Pointers advance in bytes."""

    __slots__ = ("code", "name", "type")

    def __init__(self, code: Function, type: Type, name: str) -> None:
        self.code, self.type, self.name = code, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while code is written: use `when`")

    def __add__(self, other: Operand) -> Value:
        if isinstance(other, int) and other == 0:
            return self
        if self.type is POINTER:
            offset = self.code.value(other, I64)
            return self.code.emit(POINTER, f"getelementptr i8, {self}, {offset}")
        return self.binary("fadd" if self.type.is_float else "add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.binary("fsub" if self.type.is_float else "sub", other)

    def __rsub__(self, other: float) -> Value:
        return self.code.value(other, self.type) - self

    def __mul__(self, other: Operand) -> Value:
        if isinstance(other, int) and other == 1:
            return self
        return self.binary("fmul" if self.type.is_float else "mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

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
        return self.code.emit(self.type, f"{opcode} {self}, {right.name}")

    def choose(self, if_true: Value, if_false: Operand) -> Value:
        other = self.code.value(if_false, if_true.type)
        return self.code.emit(if_true.type, f"select {self}, {if_true}, {other}")

    def to(self, element: Type, signed: bool = True) -> Value:
        """Converts each lane's number. Floats go toward zero, and must fit."""
        source, result = self.type, element * self.type.lanes
        if source == result:
            return self
        if source.is_float or result.is_float:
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

    def lane(self, index: int) -> Value:
        return self.code.emit(self.type * 0, f"extractelement {self}, i32 {index}")

    def with_lane(self, index: int, value: Value) -> Value:
        return self.code.emit(self.type, f"insertelement {self}, {value}, i32 {index}")

    def popcount(self) -> Value:
        return self.code.intrinsic(f"llvm.ctpop.{self.type.suffix}", self.type, self)

    def multiply_add(self, factor: Value, addend: Value) -> Value:
        """Fused where the CPU can, so use it only where the product is exact."""
        name = f"llvm.fmuladd.{self.type.suffix}"
        return self.code.intrinsic(name, self.type, self, factor, addend)

    def load(self, type: Type) -> Value:
        return self.code.emit(type, f"load {type}, {self}, align 1")

    def store(self, value: Value) -> None:
        self.code.emit(VOID, f"store {value}, {self}, align 1")

    def prefetch(self) -> None:
        """Asks for this line in the second-level cache. Any address will do: it never faults."""
        read, locality, data = (self.code.value(number, I32) for number in (0, 2, 1))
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


class Variable:
    """A value that loops and branches may change. LLVM turns it into a register."""

    def __init__(self, initial: Value) -> None:
        self._type = initial.type
        with initial.code.at_entry():
            self._slot = initial.code.emit(POINTER, f"alloca {self._type}")
        self.set(initial)

    def get(self) -> Value:
        return self._slot.load(self._type)

    def set(self, value: Operand) -> None:
        self._slot.store(self._slot.code.value(value, self._type))


class Function:
    """The code of one function. It gets its name when it joins a `Module`."""

    def __init__(self, *parameters: Type, returns: Type = VOID) -> None:
        self.parameters = [Value(self, type, f"%a{i}") for i, type in enumerate(parameters)]
        self.declarations: dict[str, None] = {}
        self._returns = returns
        self._entry: list[str] = []
        self._body: list[str] = []
        self._lines = self._body
        self._count = 0

    def emit(self, type: Type, instruction: str) -> Value:
        name = f"%{self._fresh()}"
        self._lines.append(f"  {instruction}" if type is VOID else f"  {name} = {instruction}")
        return Value(self, type, name)

    def value(self, operand: Operand, type: Type) -> Value:
        """A number as a constant of `type`, in every lane. A value stays as it is."""
        if isinstance(operand, Value):
            return operand
        text = _literal(operand, type)
        return Value(self, type, f"splat ({type.element} {text})" if type.lanes else text)

    def vector(self, element: Type, numbers: Iterable[int]) -> Value:
        lanes = tuple(numbers)
        return Value(self, element * len(lanes), _vector_literal(element, lanes))

    def variable(self, initial: Operand, type: Type = I64) -> Variable:
        return Variable(self.value(initial, type))

    def symbol(self, name: str) -> Value:
        return Value(self, POINTER, f"@{name}")

    def call(self, callee: Value | str, *arguments: Index, returns: Type = VOID) -> Value:
        target = self.symbol(callee) if isinstance(callee, str) else callee
        listed = ", ".join(str(self.value(argument, I64)) for argument in arguments)
        return self.emit(returns, f"call {returns} {target.name}({listed})")

    def intrinsic(self, name: str, returns: Type, *arguments: Value) -> Value:
        types = ", ".join(str(argument.type) for argument in arguments)
        self.declarations[f"declare {returns} @{name}({types})"] = None
        return self.call(name, *arguments, returns=returns)

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """What is written here runs first, so its values may be used anywhere."""
        lines, self._lines = self._lines, self._entry
        yield
        self._lines = lines

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Index]:
        """As `range`. A loop that is known to run once is no loop."""
        known = isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)
        if known and len(range(start, stop, step)) == 1:  # type: ignore[arg-type]
            yield start
            return
        counter = self.variable(start)
        with self.when(counter.get() < stop), self.repeat() as again:
            index = counter.get()
            yield index
            counter.set(index + step)
            again.set(counter.get() < stop)

    @contextmanager
    def repeat(self) -> Iterator[Variable]:
        """Runs its body until the body leaves the variable false."""
        again, top, end = self.variable(1, I1), self._fresh(), self._fresh()
        self._lines += [f"  br label %{top}", f"{top}:"]
        yield again
        self._lines += [f"  br {again.get()}, label %{top}, label %{end}", f"{end}:"]

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        inside, end = self._fresh(), self._fresh()
        test = self.value(condition, I1)
        self._lines += [f"  br {test}, label %{inside}, label %{end}", f"{inside}:"]
        yield
        self._lines += [f"  br label %{end}", f"{end}:"]

    def leave(self, result: Value | None = None) -> None:
        self._lines += [f"  ret {'void' if result is None else result}", f"{self._fresh()}:"]

    def text(self, name: str) -> str:
        head = f"define {self._returns} @{name}({', '.join(map(str, self.parameters))}) #0 {{"
        last = "  ret void" if self._returns is VOID else "  unreachable"
        return "\n".join([head, *self._entry, *self._body, last, "}"])

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"


class Module:
    # Without these widths, LLVM would split 512-bit vectors in two on most CPUs that have them.
    _ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'

    def __init__(self) -> None:
        self._parts: dict[str, None] = {}
        self._names: dict[str, str] = {}

    def add(self, name: str, function: Function) -> None:
        self._parts |= {**function.declarations, function.text(name): None}

    def add_once(self, stem: str, function: Function) -> str:
        """Adds a function unless its twin is here already, and gives the name to call."""
        text = function.text(stem)
        if text not in self._names:
            self._names[text] = f"{stem}{len(self._names)}"
            self.add(self._names[text], function)
        return self._names[text]

    def __str__(self) -> str:
        return "\n\n".join([*self._parts, f"attributes #0 = {{ {self._ATTRIBUTES} }}\n"])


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


@functools.lru_cache(maxsize=256)
def _vector_literal(element: Type, numbers: tuple[int, ...]) -> str:
    return f"<{', '.join(f'{element} {number}' for number in numbers)}>"


def _literal(number: float, type: Type) -> str:
    if type.is_float:  # LLVM spells a float32 as the bits of the equal float64
        return "0x" + struct.pack(">d", float(np.float32(number))).hex().upper()
    half = 1 << (type.bits - 1)
    return str((int(number) + half) % (2 * half) - half)
