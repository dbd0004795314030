"""LLVM's scalar and vector types."""

from __future__ import annotations

import functools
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
POINTER = Type("ptr", 64)
VOID = Type("void", 0)
