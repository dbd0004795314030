"""A thin vocabulary for writing LLVM IR: typed values with operators, loops and variables.

It writes text directly. The text is the kernel cache's key, so every start pays for writing it,
and `llvmlite.ir`'s object tree is several times slower to build and print.
"""

from popcnn.backends.cpu.ir.functions import Function, Module, Variable
from popcnn.backends.cpu.ir.types import (
    F32,
    F64,
    I1,
    I8,
    I16,
    I32,
    I64,
    POINTER,
    VOID,
    Type,
    integer,
)
from popcnn.backends.cpu.ir.values import Index, Value, concatenate, maximum, minimum

__all__ = [
    "F32",
    "F64",
    "I1",
    "I8",
    "I16",
    "I32",
    "I64",
    "POINTER",
    "VOID",
    "Function",
    "Index",
    "Module",
    "Type",
    "Value",
    "Variable",
    "concatenate",
    "integer",
    "maximum",
    "minimum",
]
