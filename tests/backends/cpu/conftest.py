import pytest

from popcnn.backends import cores
from popcnn.backends.cpu import memory
from popcnn.backends.cpu.codegen import driver
from popcnn.backends.cpu.runtime.program import CpuProgram
from popcnn.backends.cpu.target import INSTRUCTION_SETS
from tests.backends.cpu.guards import Guards


@pytest.fixture(autouse=True)
def enough_cores(monkeypatch):
    """So that three threads are three threads on a smaller machine too."""
    monkeypatch.setattr(cores, "allowed_cores", lambda: 8)


@pytest.fixture
def always_shared(monkeypatch):
    """Threads share even the stages that are too short to be worth it."""
    monkeypatch.setattr(driver, "SHARED_NANOSECONDS", 0)


@pytest.fixture(params=[name for name, isa in INSTRUCTION_SETS.items() if not isa.has_tiles])
def isa(request, monkeypatch):
    """Not `amx`, which is `avx512` but for the kernels that `test_amx.py` tries."""
    monkeypatch.setenv("POPCNN_ISA", request.param)
    return request.param


@pytest.fixture
def guards(monkeypatch):
    """Guards all that native code can reach: weights, tables, buffers, inputs and outputs."""
    guards, run = Guards(), CpuProgram.run

    def guarded_run(program, inputs, outputs):
        copies = [guards.copy(array) for array in outputs]
        run(program, [guards.copy(array) for array in inputs], copies)
        for output, copy in zip(outputs, copies, strict=True):
            output[...] = copy

    monkeypatch.setattr(memory, "allocate", guards.allocate)
    monkeypatch.setattr(CpuProgram, "run", guarded_run)
    yield guards
    guards.check()
