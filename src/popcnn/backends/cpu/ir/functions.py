"""Functions with their variables, loops and branches, and the module that holds them."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from popcnn.backends.cpu.ir.types import I1, I64, POINTER, VOID, Type
from popcnn.backends.cpu.ir.values import Index, Operand, Value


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
        self.intrinsics: dict[str, str] = {}  # with their declarations
        self._returns = returns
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
        head = f"define {self._returns} @{name}({', '.join(map(str, self.parameters))}) #0 {{"
        last = "  ret void" if self._returns is VOID else "  unreachable"
        return "\n".join([head, *self._entry, *self._body, last, "}"])

    def _end_block(self, last: str, next_label: str) -> None:
        self._lines += [f"  {last}", f"{next_label}:"]
        self._computed = {}

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"


class Module:
    # Without these widths, LLVM would split 512-bit vectors in two on most CPUs that have them.
    _ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'

    def __init__(self) -> None:
        self._functions: dict[str, str] = {}
        self._intrinsics: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def add(self, name: str, function: Function) -> None:
        self._functions[name] = function.text(name)
        self._intrinsics |= function.intrinsics

    def add_once(self, stem: str, function: Function) -> str:
        """Adds a function unless its twin is here already, and gives the name to call."""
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
        declarations = (self._intrinsics.get(name, f"declare void @{name}()") for name in others)
        return "\n\n".join([*declarations, text, f"attributes #0 = {{ {self._ATTRIBUTES} }}\n"])


@functools.lru_cache(maxsize=256)
def _vector_literal(element: Type, numbers: tuple[int, ...]) -> str:
    return f"<{', '.join(f'{element} {number}' for number in numbers)}>"


def _literal(number: float, type: Type) -> str:
    if type.is_float:  # LLVM spells a float32 as the bits of the equal float64
        return "0x" + struct.pack(">d", float(type.dtype.type(number))).hex().upper()
    half = 1 << (type.bits - 1)
    return str((int(number) + half) % (2 * half) - half)
