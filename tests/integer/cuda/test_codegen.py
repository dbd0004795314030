import re

import pytest
from cuda.bindings import nvrtc

from popcnn.backends.cuda.driver import checked
from popcnn.integer.cuda.codegen import bundle, write_unit
from popcnn.integer.program.kernel import Call, Instruction, Kernel, Level, Op
from tests.integer import cases
from tests.integer.interpreter import Interpreter

FLOAT_TYPE = re.compile(r"\.(b?f16|t?f32|f64|e\dm\d)")


class Collecting(Interpreter):
    def __init__(self):
        super().__init__()
        self.bundles = {}

    def prepare(self, runs):
        for phase in (phase for run in runs for phase in run):
            self.bundles.update(bundle(phase, 132))
        return super().prepare(runs)


def to_ptx(kernels, architecture):
    """Through the bindings, since `cuda.core` asks the driver before it gives PTX."""
    program = checked(nvrtc.nvrtcCreateProgram(write_unit(kernels).encode(), b"step.cu", 0, [], []))
    checked(
        nvrtc.nvrtcCompileProgram(program, 2, [b"-std=c++17", f"-arch={architecture}".encode()])
    )
    ptx = bytearray(checked(nvrtc.nvrtcGetPTXSize(program)))
    checked(nvrtc.nvrtcGetPTX(program, ptx))
    return ptx.decode()


@pytest.mark.parametrize(
    ("name", "architecture", "options"),
    [("residual", "compute_90", {}), ("pooled", "compute_75", cases.EVERY_OPTION)],
)
def test_a_step_has_no_floating_point_arithmetic(name, architecture, options, monkeypatch):
    cases.on_machine(monkeypatch, machine := Collecting())
    cases.trainer(cases.NETWORKS[name](), "cpu", steps=2, **options).train()
    ptx = to_ptx([each.write(f"phase{i}") for i, each in enumerate(machine.bundles)], architecture)
    assert ptx.count(".entry") == len(machine.bundles)
    assert ".s32.s8.s8.s32" in ptx
    assert not FLOAT_TYPE.search(ptx)


def test_floating_point_arithmetic_would_be_found():
    kernel = 'extern "C" __global__ void halve(int* x) { *x = *x * 0.5f; }'
    assert FLOAT_TYPE.search(to_ptx([kernel], "compute_90"))


def test_a_phase_of_many_calls_is_cut_to_fit_a_launch():
    instructions = (
        Instruction(Op.LOAD, 32, Level.SCALAR, slot=0),
        Instruction(Op.STORE, 32, Level.SCALAR, (0,), slot=1),
    )
    kernel = Kernel(0, 0, ("int32", "int32"), instructions)
    bundles = list(bundle([Call(kernel, (2 * i, 2 * i + 1)) for i in range(5000)], 132))
    assert max(8 * len(addresses) for _, addresses in bundles) <= 32764
    assert [address for _, addresses in bundles for address in addresses] == list(range(10000))
    assert sum(each.blocks for each, _ in bundles) == 5000
