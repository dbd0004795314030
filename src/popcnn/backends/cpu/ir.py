"""A thin vocabulary for writing LLVM IR: types, values with operators, functions and modules.

It writes text directly. The text is the kernel cache's key, so every start pays for writing it,
and `llvmlite.ir`'s object tree is several times slower to build and print.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
        return _shared(self.element, self.bits, lanes)

    def __str__(self) -> str:
        return self.text

    @functools.cached_property
    def text(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @functools.cached_property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @functools.cached_property
    def size(self) -> int:
        """In bytes."""
        return self.bits * max(self.lanes, 1) // 8

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"{'f' if self.is_float else 'i'}{self.bits // 8}")

    @property
    def suffix(self) -> str:
        """As the names of overloaded intrinsics spell it."""
        element = f"f{self.bits}" if self.is_float else self.element
        return f"v{self.lanes}{element}" if self.lanes else element


_shared = functools.cache(Type)  # so that each type works out its properties once


def integer(bits: int) -> Type:
    return _shared(f"i{bits}", bits, 0)


I1, I8, I16, I32, I64 = map(integer, (1, 8, 16, 32, 64))
F32, F64 = Type("float", 32), Type("double", 64)
BF16 = Type("bfloat", 16)  # only to name an intrinsic's operands; kernels hold its bits as I16
POINTER = Type("ptr", 64)
VOID = Type("void", 0)


def _arithmetic(opcode: str) -> Callable[[Value, Operand], Value]:
    return lambda x, other: x.binary(opcode, other)


def _division(opcode: str) -> Callable[[Value, Operand], Value]:
    def divide(x: Value, other: Operand) -> Value:
        if x.type.lanes and x.type.bits > x.code.index.bits:
            return _long_division(x, other)[opcode == "urem"]
        # A number stays a literal, since only then is LLVM sure to divide without a library.
        divisor = x.code.narrow(other) if isinstance(other, Value) else other
        return x.code.narrow(x).binary(opcode, divisor).to(x.type, signed=False)

    return divide


def _long_division(x: Value, divisor: Operand) -> tuple[Value, Value]:
    """The quotient and the remainder, bit by bit, where LLVM would call a library."""
    digits, rest = x.code.variable(x), x.code.variable(0, x.type)
    with x.code.loop(0, x.type.bits):
        part = rest.get() << 1 | digits.get() >> x.type.bits - 1
        fits = part >= divisor
        rest.set(fits.choose(part - divisor, part))
        digits.set(digits.get() << 1 | fits.to(x.type, signed=False))
    return digits.get(), rest.get()


def _comparison(for_integers: str, for_floats: str) -> Callable[[Value, Operand], Value]:
    def compare(x: Value, other: Operand) -> Value:
        if x.is_computed_by_lanes:
            return _by_lanes(compare, x, other)
        test = f"fcmp {for_floats}" if x.type.is_float else f"icmp {for_integers}"
        return x.code.emit(I1 * x.type.lanes, f"{test} {x}, {x.code.value(other, x.type).name}")

    return compare


def _by_lanes(operation: Callable[[Value, Value], Value], x: Value, other: Operand) -> Value:
    y = x.code.value(other, x.type)
    results = [operation(x.lane(lane), y.lane(lane)) for lane in range(x.type.lanes)]
    vector = x.code.value(0, results[0].type * len(results))
    for lane, result in enumerate(results):
        vector = vector.with_lane(lane, result)
    return vector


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
            moved = self.code.compute(POINTER, f"getelementptr i8, ptr {self.name}, {offset}")
            if self.code.is_wasm and isinstance(other, int) and other > 0:
                base, earlier = self.code.offsets.get(self.name, (self, 0))
                self.code.offsets[moved.name] = base, earlier + other
            return moved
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
    __truediv__ = _arithmetic("fdiv")
    __floordiv__ = _division("udiv")
    __mod__ = _division("urem")
    __and__ = _arithmetic("and")
    __or__ = _arithmetic("or")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    signed_shift = _arithmetic("ashr")  # to the right
    __lt__ = _comparison("slt", "olt")
    __le__ = _comparison("sle", "ole")
    __gt__ = _comparison("sgt", "ogt")
    __ge__ = _comparison("sge", "oge")
    equals = _comparison("eq", "oeq")
    differs = _comparison("ne", "une")  # true for NaN, even against itself

    def __neg__(self) -> Value:
        """Of floats."""
        return self.code.compute(self.type, f"fneg {self}")

    def __abs__(self) -> Value:
        """Of floats."""
        return self.apply("fabs")

    def __rtruediv__(self, other: float) -> Value:
        return self.code.value(other, self.type) / self

    @property
    def is_computed_by_lanes(self) -> bool:
        return self.code.scalar_floats and self.type.is_float and self.type.lanes > 0

    def binary(self, opcode: str, other: Operand) -> Value:
        if self.is_computed_by_lanes:
            return _by_lanes(lambda x, y: x.binary(opcode, y), self, other)
        right = self.code.value(other, self.type)
        return self.code.compute(self.type, f"{opcode} {self.type.text} {self.name}, {right.name}")

    def choose(self, if_true: Value, if_false: Operand) -> Value:
        other = self.code.value(if_false, if_true.type)
        return self.code.emit(if_true.type, f"select {self}, {if_true}, {other}")

    def minimum(self, other: Operand) -> Value:
        """This and `maximum` give `other` where either is NaN."""
        return (self < other).choose(self, other)

    def maximum(self, other: Operand) -> Value:
        return (self > other).choose(self, other)

    def to(self, element: Type, signed: bool = True) -> Value:
        """Converts each lane's number. Floats go toward zero, and must fit."""
        source, result = self.type, element * self.type.lanes
        if source == result:
            return self
        if self.code.index != I64 and {source, result} == {I64, F32}:
            return self.to(self.code.index, signed).to(result, signed)
        if self.code.is_wasm and result.is_float and source.bits < I32.bits:
            return self.to(I32, signed).to(element)  # or LLVM would convert lane by lane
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
        position = self.code.value(index, I64)
        return self.code.emit(self.type * 0, f"extractelement {self}, {position}")

    def with_lane(self, index: int, value: Value) -> Value:
        return self.code.emit(self.type, f"insertelement {self}, {value}, i32 {index}")

    def apply(self, intrinsic: str, *others: Operand) -> Value:
        """Calls one of LLVM's portable intrinsics, such as `sqrt`, whose result has this type."""
        arguments = (self.code.value(operand, self.type) for operand in (self, *others))
        return self.code.intrinsic(f"llvm.{intrinsic}.{self.type.suffix}", self.type, *arguments)

    def multiply_add(self, factor: Operand, addend: Operand) -> Value:
        """Fused where the CPU can, so not for an epilogue that must round twice."""
        return self.apply("fmuladd", factor, addend)

    def load(self, type: Type, volatile: bool = False, alignment: int = 1) -> Value:
        """LLVM neither merges nor reorders volatile loads. Doing so can spill accumulators."""
        address = self._folded()._aligned(type, alignment)
        return self.code.emit(type, f"load {'volatile ' * volatile}{type}, {address}")

    def store(self, value: Value, alignment: int = 1) -> None:
        self.code.emit(VOID, f"store {value}, {self._aligned(value.type, alignment)}")

    def _aligned(self, type: Type, alignment: int) -> str:
        """Floats always are aligned. A 32-bit Arm must know it to load one into its FPU."""
        is_needed = type.is_float and self.code.index == I32
        return f"{self}, align {F32.size if is_needed else alignment}"

    def _folded(self) -> Value:
        """This pointer, in a form whose constant part becomes WebAssembly's immediate offset.

        LLVM needs the promise that adding it does not wrap, and forgets that if it rewrites the
        address for a loop. It does not look through `freeze`. The promise holds for loads, whose
        bases lie in their buffers. A store of some of a word's channels may count from before one.
        """
        if self.name not in self.code.offsets:
            return self
        base, offset = self.code.offsets[self.name]
        frozen = self.code.compute(POINTER, f"freeze {base}")
        return self.code.compute(POINTER, f"getelementptr nuw i8, {frozen}, i32 {offset}")

    def prefetch(self, level: int = 2) -> None:
        """Asks for this line in a level of the cache. Any address will do: it never faults."""
        read, locality, data = (self.code.value(number, I32) for number in (0, 4 - level, 1))
        self.code.intrinsic("llvm.prefetch.p0", VOID, self, read, locality, data)

    def item(self, index: Index, type: Type = I64) -> Value:
        """Element `index` of the array that this points to."""
        return (self + index * type.size).load(type)

    def set_item(self, index: Index, value: Index) -> None:
        stored = self.code.value(value, I64)
        (self + index * stored.type.size).store(stored)


Operand = Value | float
Index = Value | int


def minimum(a: Index, b: Index) -> Index:
    """It writes no code if both are known."""
    if isinstance(a, Value):
        return a.minimum(b)
    return b.minimum(a) if isinstance(b, Value) else min(a, b)


def maximum(a: Index, b: Index) -> Index:
    if isinstance(a, Value):
        return a.maximum(b)
    return b.maximum(a) if isinstance(b, Value) else max(a, b)


def concatenate(vectors: Sequence[Value]) -> Value:
    """Joins a power of two of equal vectors."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    first, second = concatenate(vectors[:half]), concatenate(vectors[half:])
    return first.shuffle(range(2 * first.type.lanes), second)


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
    """The code of one function. It gets its name when it joins a `Module`.

    Indices are I64 on every CPU. Where `index` is narrower, loops count in it and indices are
    divided in it. LLVM then drops their high halves, and calls no library.
    """

    def __init__(self, *parameters: Type, returns: Type = VOID, index: Type = I64) -> None:
        self.index = index
        self.scalar_floats = False  # whether arithmetic and comparisons take one lane at a time
        self.widest_float = F64  # that the CPU has instructions for
        self.is_wasm = False
        self.offsets: dict[str, tuple[Value, int]] = {}  # there, of pointers from their bases
        self.parameters = [Value(self, type, f"%a{i}") for i, type in enumerate(parameters)]
        self.intrinsics: dict[str, str] = {}  # with their declarations
        self.returns = returns
        self.attributes = "#0"  # which stands for its module's
        self._entry: list[str] = []
        self._body: list[str] = []
        self._lines = self._body
        self._count = 0
        self._computed: dict[str, Value] = {}  # in the block that is being written

    def emit(self, type: Type, instruction: str) -> Value:
        self._count += 1
        name = f"%v{self._count}"
        self._lines.append(f"  {instruction}" if type is VOID else f"  {name} = {instruction}")
        return Value(self, type, name)

    def compute(self, type: Type, instruction: str) -> Value:
        """As `emit`, for pure arithmetic: what this block has computed before is used again."""
        if instruction not in self._computed:
            self._computed[instruction] = self.emit(type, instruction)
        return self._computed[instruction]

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

    def narrow(self, number: Index) -> Value:
        """An index, in the CPU's own width. Any other value stays as it is."""
        value = self.value(number, self.index)
        return value.to(self.index) if value.type == I64 else value

    def symbol(self, name: str) -> Value:
        return Value(self, POINTER, f"@{name}")

    def call(self, callee: Value | str, *arguments: Index, returns: Type = VOID) -> Value:
        target = self.symbol(callee) if isinstance(callee, str) else callee
        listed = ", ".join(str(self.value(argument, I64)) for argument in arguments)
        return self.emit(returns, f"call {returns} {target.name}({listed})")

    def intrinsic(self, name: str, returns: Type, *arguments: Value) -> Value:
        types = ", ".join(str(argument.type) for argument in arguments)
        self.intrinsics[name] = f"declare {returns} @{name}({types})"
        return self.call(name, *arguments, returns=returns)

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """What is written here runs first, so its values may be used anywhere."""
        outer = self._lines, self._computed
        self._lines, self._computed = self._entry, {}
        yield
        self._lines, self._computed = outer

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Index]:
        """As `range`. A loop that is known to run once is written as straight code."""
        known = isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)
        passes = len(range(start, stop, step)) if known else None  # type: ignore[arg-type]
        if passes == 1:
            yield start
            return
        counter = self.variable(self.narrow(start))
        end, stride = (x if isinstance(x, int) else self.narrow(x) for x in (stop, step))
        with self.when(bool(passes) or counter.get() < end), self.repeat() as again:
            index = counter.get()
            yield index.to(self.value(start, I64).type)
            counter.set(index + stride)
            again.set(counter.get() < end)

    def pieces(self, count: int, size: int) -> Iterator[tuple[Index, int]]:
        """Starts and lengths: once inside a loop over the whole pieces, and once for the rest."""
        whole = count - count % size
        if whole:
            with self.loop(0, whole, size) as start:
                yield start, size
        if count > whole:
            yield whole, count - whole

    @contextmanager
    def repeat(self) -> Iterator[Variable]:
        """Runs its body until the body leaves the variable false."""
        again, top, end = self.variable(1, I1), self._fresh(), self._fresh()
        self._end_block(f"br label %{top}", top)
        yield again
        self._end_block(f"br {again.get()}, label %{top}, label %{end}", end)

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        inside, end = self._fresh(), self._fresh()
        test = self.value(condition, I1)
        self._end_block(f"br {test}, label %{inside}, label %{end}", inside)
        yield
        self._end_block(f"br label %{end}", end)

    def leave(self, result: Value | None = None) -> None:
        self._end_block(f"ret {'void' if result is None else result}", self._fresh())

    def text(self, name: str) -> str:
        head = f"define {self.returns} @{name}({', '.join(map(str, self.parameters))})"
        last = "  ret void" if self.returns is VOID else "  unreachable"
        return "\n".join([f"{head} {self.attributes} {{", *self._entry, *self._body, last, "}"])

    def _end_block(self, last: str, next_label: str) -> None:
        self._lines += [f"  {last}", f"{next_label}:"]
        self._computed = {}

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"


class Module:
    # Without these widths, LLVM would split 512-bit vectors in two on most CPUs that have them.
    _ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'

    def __init__(self, attributes: str = "") -> None:
        """Every function gets the `attributes`."""
        self._attributes = f"{self._ATTRIBUTES} {attributes}".strip()
        self._functions: dict[str, str] = {}
        self._declarations: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def add(self, name: str, function: Function) -> None:
        self._functions[name] = function.text(name)
        self._declarations |= function.intrinsics

    def add_constant(self, name: str, start: bytes, size: int, alignment: int) -> None:
        """Read-only bytes, which are zeros after `start`, for a module that is compiled whole."""
        head, tail = f"[{len(start)} x i8]", f"[{size - len(start)} x i8]"
        text = "".join(f"\\{byte:02x}" for byte in start)
        value = f'<{{ {head}, {tail} }}> <{{ {head} c"{text}", {tail} zeroinitializer }}>'
        self._declarations[name] = f"@{name} = internal constant {value}, align {alignment}"

    def add_once(self, stem: str, function: Function) -> str:
        """Adds a function unless an identical one is here already, and gives the name to call."""
        text = function.text(stem)
        if text not in self._names:
            self._names[text] = f"{stem}{len(self._names)}"
            self.add(self._names[text], function)
        return self._names[text]

    def units(self, length: int) -> list[str]:
        """Sources that compile apart: each of one function, or of about `length` characters."""
        groups: list[dict[str, str]] = [{}]
        for name, text in self._functions.items():
            if groups[-1] and sum(map(len, groups[-1].values())) + len(text) > length:
                groups.append({})
            groups[-1][name] = text
        return [self._source(group) for group in groups]

    def __str__(self) -> str:
        return self._source(self._functions)

    def _source(self, functions: Mapping[str, str]) -> str:
        """A call carries its own type, so any will do in the declaration of a function."""
        text = "\n\n".join(functions.values())
        others = [n for n in dict.fromkeys(re.findall(r"@([\w.]+)", text)) if n not in functions]
        declarations = (self._declarations.get(name, f"declare void @{name}()") for name in others)
        return "\n\n".join([*declarations, text, f"attributes #0 = {{ {self._attributes} }}\n"])


@functools.lru_cache(maxsize=256)
def _vector_literal(element: Type, numbers: tuple[int, ...]) -> str:
    return f"<{', '.join(f'{element} {number}' for number in numbers)}>"


def _literal(number: float, type: Type) -> str:
    if type.is_float:  # LLVM spells a float32 as the bits of the equal float64
        return "0x" + struct.pack(">d", float(type.dtype.type(number))).hex().upper()
    half = 1 << (type.bits - 1)
    return str((int(number) + half) % (2 * half) - half)


class Record:
    """64-bit fields that Python and native code share. An `IntEnum` numbers them."""

    def __init__(self, start: Value) -> None:
        self.start, self.code = start, start.code

    def __getitem__(self, field: Index) -> Value:
        return self.start.item(field)

    def __setitem__(self, field: Index, value: Index) -> None:
        self.start.set_item(field, value)

    def address(self, field: Index) -> Value:
        return self.start + field * I64.size

    def pointer(self, field: Index) -> Value:
        return self.start.item(field, POINTER)

    def read(self, field: Index) -> Value:
        """This and the following are atomic, and sequentially consistent."""
        return self.code.emit(I64, f"load atomic i64, {self.address(field)} seq_cst, align 8")

    def write(self, field: Index, value: Index) -> None:
        stored = self.code.value(value, I64)
        self.code.emit(VOID, f"store atomic {stored}, {self.address(field)} seq_cst, align 8")

    def update(self, field: Index, operation: str, value: Index) -> Value:
        """Gives the old value."""
        operands = f"{self.address(field)}, {self.code.value(value, I64)}"
        return self.code.emit(I64, f"atomicrmw {operation} {operands} seq_cst")

    def replace(self, field: Index, old: Value, new: Value) -> Value:
        """Writes `new` if the field holds `old`, and tells whether it did."""
        pair = self.code.emit(I64, f"cmpxchg {self.address(field)}, {old}, {new} seq_cst seq_cst")
        return self.code.emit(I64, f"extractvalue {{i64, i1}} {pair.name}, 0").equals(old)
