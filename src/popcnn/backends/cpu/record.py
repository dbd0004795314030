"""Records of 64-bit fields that Python and native code both use."""

from __future__ import annotations

import ctypes
from typing import Any

from popcnn.backends.cpu.ir import I64, POINTER, VOID, Index, Value


def address_of_function(function: Any) -> int:
    """Of one that `ctypes` found, for a field."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Record:
    """Native code's view of a record. An `IntEnum` numbers its fields; a list may follow them."""

    def __init__(self, start: Value) -> None:
        self.start = start

    def __getitem__(self, field: Index) -> Value:
        return self.start.item(field)

    def __setitem__(self, field: Index, value: Index) -> None:
        self.address(field).store(self.start.code.value(value, I64))

    def address(self, field: Index) -> Value:
        return self.start + field * I64.size

    def pointer(self, field: Index) -> Value:
        return self.start.item(field, POINTER)

    def read(self, field: Index) -> Value:
        """This and the following are atomic, and sequentially consistent."""
        return self.start.code.emit(I64, f"load atomic i64, {self.address(field)} seq_cst, align 8")

    def write(self, field: Index, value: Index) -> None:
        code = self.start.code
        stored = code.value(value, I64)
        code.emit(VOID, f"store atomic {stored}, {self.address(field)} seq_cst, align 8")

    def update(self, field: Index, operation: str, value: Index) -> Value:
        """Gives the old value."""
        code = self.start.code
        operands = f"{self.address(field)}, {code.value(value, I64)}"
        return code.emit(I64, f"atomicrmw {operation} {operands} seq_cst")

    def replace(self, field: Index, old: Value, new: Value) -> Value:
        """Writes `new` if the field holds `old`, and tells whether it did."""
        code = self.start.code
        pair = code.emit(I64, f"cmpxchg {self.address(field)}, {old}, {new} seq_cst seq_cst")
        return code.emit(I64, f"extractvalue {{i64, i1}} {pair.name}, 0").equals(old)
