import re

import numpy as np
import pytest

from popcnn.backends.cpu.ir import Module
from popcnn.backends.cpu.runtime.host import host_target
from popcnn.backends.cpu.target import INSTRUCTION_SETS
from popcnn.errors import DeviceError
from popcnn.integer.cpu import tasks
from popcnn.integer.cpu.machine import CpuMachine, write_task
from popcnn.integer.lowering.context import Mode
from popcnn.integer.program.kernel import Call, Instruction, Kernel, Level, Op
from tests.integer import cases


@pytest.mark.parametrize(
    ("name", "threads", "options"),
    [("residual", 2, {}), ("pooled", 3, cases.EVERY_OPTION), ("flat", 1, {}), ("forked", 2, {})],
)
def test_awkward_networks_match_the_reference(name, threads, options):
    cases.assert_matches_reference(cases.NETWORKS[name](), "cpu", threads, **options)


def test_a_random_network_matches_the_reference_on_each_path(isa):
    seed = list(INSTRUCTION_SETS).index(isa) + 2
    options = cases.random_options(seed)
    cases.assert_matches_reference(cases.random_network(seed), "cpu", seed % 3 + 1, **options)


@pytest.fixture(scope="module")
def kernels_of_a_step():
    runner = cases.trainer(cases.residual(), "cpu", exponents="lagging")._runner
    return {use.kernel for mode in Mode for phase in runner.arena(mode)._program for use in phase}


def test_a_step_has_no_floating_point(kernels_of_a_step, isa):
    module = Module()
    for kernel in kernels_of_a_step:
        write_task(kernel, module, host_target(), threads=2)
    tasks.write_driver(module)
    words = set(re.findall(r"[a-z]\w*", str(module)))
    assert {"mul", "udiv", "ashr"} <= words
    # An instruction on floats must name their type.
    assert not words & {"half", "bfloat", "float", "double", "fp128", "x86_fp80", "ppc_fp128"}


def test_offsets_pass_32_bits():
    machine, pixel = CpuMachine(1), 2**28 + 1
    source, result = machine.allocate(16 * pixel + 16), machine.allocate(16)
    source.write(16 * pixel, np.arange(16, dtype=np.int8))
    instructions = (
        Instruction(Op.CONSTANT, 32, Level.SCALAR, number=pixel),
        Instruction(Op.LOAD_PIXEL, 32, Level.ELEMENT, (0,), slot=0),
        Instruction(Op.STORE, 32, Level.ELEMENT, (1,), slot=1),
    )
    call = Call(Kernel(1, 16, ("int8", "int8"), instructions), (source.address, result.address))
    machine.prepare([[[call]]])[0]()
    np.testing.assert_array_equal(result.read(0, 16), np.arange(16))


@pytest.mark.parametrize("size", [2**60, 2**70])
def test_too_little_memory_is_an_error_with_a_remedy(size):
    with pytest.raises(DeviceError, match=r"GiB of memory.*smaller batch"):
        CpuMachine(1).allocate(size)
