"""From IR to object code, through the disk cache, and from object code into this process."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from popcnn.backends import forking
from popcnn.backends.cache import compile_cached
from popcnn.backends.cpu.ir import Module
from popcnn.backends.cpu.target import Target

# Kernels are written in their final shape, so they need only their variables put in registers.
# A full -O3 takes twice as long and gives no faster code.
_PASSES = ("sroa", "simplify_cfg")
_CODE_GENERATION_LEVEL = 2
# Nothing interrupts LLVM, so it gets a third of a second's work at a time.
_UNIT_LENGTH = 200_000

forking.hold_across_forks(llvm.ffi.lib._lock)  # which dropping a library takes too
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


class Library:
    """A module's code, loaded. Its functions are valid for as long as it lives."""

    @forking.compiling()
    def __init__(self, module: Module, target: Target) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
        for source in module.units(_UNIT_LENGTH):
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(_cached(source, target)))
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


def object_code(source: str, target: Target) -> bytes:
    with _optimized(source, target) as (machine, module):
        return bytes(machine.emit_object(module))


def assembly(source: str, target: Target) -> str:
    """The same code for people to read, such as that of a file that `POPCNN_DUMP` kept."""
    with _optimized(source, target) as (machine, module):
        return str(machine.emit_assembly(module))


def _cached(source: str, target: Target) -> bytes:
    versions = [llvmlite.__version__, str(llvm.llvm_version_info)]
    flags = [*_PASSES, str(_CODE_GENERATION_LEVEL)]
    settings = [*versions, *flags, target.triple, target.cpu, target.llvm_features]
    return compile_cached(source, ".ll", settings, lambda: object_code(source, target))


@contextmanager
def _optimized(source: str, target: Target) -> Iterator[tuple[Any, Any]]:
    machine = _machine(target)
    # A context of its own, so that LLVM's memory goes back when the module does.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        for name in _PASSES:
            getattr(passes, f"add_{name}_pass")()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        yield machine, module


def _machine(target: Target) -> Any:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.llvm_features, opt=_CODE_GENERATION_LEVEL, jit=True
    )
