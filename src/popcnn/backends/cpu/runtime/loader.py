"""Object code through the disk cache, and into this process."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm

from popcnn.backends import forking
from popcnn.backends.cache import compile_cached
from popcnn.backends.cpu.codegen import compiler
from popcnn.backends.cpu.ir import Module
from popcnn.backends.cpu.target import Target

# llvmlite takes this lock for every call, also when a dropped library is freed on any thread. A
# child that was forked meanwhile would wait for it for ever, and llvmlite has no public way to
# hold it: its lock callbacks run only once the lock is taken.
LLVM_LOCK = llvm.ffi.lib._lock
forking.hold_across_forks(LLVM_LOCK)


class Library:
    """Object files, linked and loaded. Their functions are valid for as long as it lives."""

    @forking.compiling()
    def __init__(self, objects: Sequence[bytes], target: Target) -> None:
        machine = compiler.target_machine(target)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        for code in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        address: int = self._engine.get_function_address(name)
        assert address, name
        return address

    def function(self, name: str, arguments: int) -> Callable[..., None]:
        """A function of pointers and 64-bit counts. A call releases the GIL."""
        prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)
        function: Any = prototype(self.address(name))
        function.library = self
        return function  # type: ignore[no-any-return]


@forking.compiling()
def load(module: Module, target: Target) -> Library:
    units = module.units(compiler.UNIT_LENGTH)
    return Library([cached_object_code(unit, target) for unit in units], target)


def cached_object_code(source: str, target: Target) -> bytes:
    settings = compiler.settings(target)
    return compile_cached(source, ".ll", settings, lambda: compiler.object_code(source, target))


def address_of_function(function: Any) -> int:
    """Of one that `ctypes` found, for native code to call."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0
