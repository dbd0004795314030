"""The NEON path as real AArch64 code, under qemu-user.

Everything that the kernels touch is laid out in one file, which the emulated program maps.
"""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import popcnn
from popcnn.backends.cpu import memory
from popcnn.backends.cpu.codegen.compiler import assembly, generate, plan_for
from popcnn.backends.cpu.codegen.driver import Call
from popcnn.backends.cpu.codegen.threads import write_pool
from popcnn.backends.cpu.runtime.executable import Executable
from popcnn.backends.cpu.runtime.program import Workspace
from popcnn.backends.cpu.target import INSTRUCTION_SETS, Target
from popcnn.backends.rounding import round_up
from popcnn.runtime.model import network_of
from tests.support import (
    EXACT_CASES,
    FLOAT_CASES,
    HAND_MADE,
    assert_close_to_reference,
    assert_matches_reference,
    random_graph,
    random_sbnn,
    six_network,
)

# A Raspberry Pi 3's core: the least that a 64-bit Arm has.
ARM = Target(
    INSTRUCTION_SETS["neon"], "aarch64-unknown-linux-gnu", "cortex-a53", frozenset({"neon"})
)
# A Raspberry Pi 5's, which has dot products.
ARM_WITH_DOT = replace(ARM, cpu="cortex-a76", features=ARM.features | {"dotprod"})
QEMU, ASSEMBLER, LINKER = "qemu-aarch64", "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld"
ARENA, SIZE = 0x20_0000_0000, 2**28


class Emulator:
    """A back end whose programs run under QEMU."""

    description = "qemu"

    def __init__(self, folder):
        self.folder, self.used, self.target = folder, 0, ARM
        self.arena = np.memmap(folder / "arena", np.uint8, "w+", shape=SIZE).view(np.ndarray)

    def allocate(self, size):
        start, self.used = self.used, round_up(self.used + size, memory.ALIGNMENT)
        return self.arena[start : start + size]

    def address(self, array):
        return array.ctypes.data - self.arena.ctypes.data + ARENA

    def compile(self, graph):
        return EmulatedProgram(self, generate(plan_for(graph, self.target), self.target))

    def execute(self, objects, call, batch):
        files = [self.folder / f"kernels{number}.o" for number in range(len(objects))]
        for file, code in zip(files, objects, strict=True):
            file.write_bytes(code)
        symbols = {"ARENA": ARENA, "SIZE": SIZE, "CALL": call, "BATCH": batch}
        defined = [f"--defsym={name}={value}" for name, value in symbols.items()]
        with (self.folder / "arena").open("r+b") as arena:
            for command in (
                [ASSEMBLER, *defined, Path(__file__).with_name("start.s"), "-o", "start.o"],
                [LINKER, "start.o", *files, "-o", "program"],
                [QEMU, "-cpu", self.target.cpu, "program"],
            ):
                subprocess.run(command, cwd=self.folder, stdin=arena, check=True, timeout=300)


class EmulatedProgram:
    def __init__(self, emulator, code):
        self.plan, self._emulator, self._code = code.plan, emulator, code

    def run(self, inputs, outputs):
        workspace = Workspace(Executable.of(self._code), threads=1, entry=0)
        copies = [memory.aligned_copy(array) for array in (*inputs, *outputs)]
        for field, copy in enumerate(copies, Call.ARRAYS):
            cell = memory.aligned_copy(np.array([memory.address(copy)], np.uint64))
            workspace.call[field] = memory.address(cell)
        self._emulator.execute(self._code.objects, workspace.address, len(inputs[0]))
        for output, copy in zip(outputs, copies[len(inputs) :], strict=True):
            output[...] = copy


@pytest.fixture
def emulate(tmp_path, monkeypatch):
    if missing := [tool for tool in (QEMU, ASSEMBLER, LINKER) if not shutil.which(tool)]:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"no {', '.join(missing)}: install qemu-user and binutils-aarch64-linux-gnu")
    emulator = Emulator(tmp_path)
    monkeypatch.setattr(memory, "allocate", emulator.allocate)
    monkeypatch.setattr(memory, "address", emulator.address)

    def engine(model, target=ARM):
        emulator.target = target
        return popcnn.Engine(network_of(model), emulator)

    return engine


CASES = {
    **{f"sbnn{seed}": lambda seed=seed: random_sbnn(seed) for seed in range(200, 203)},
    **{f"graph{seed}": lambda seed=seed: random_graph(seed) for seed in range(200, 202)},
    **{name: HAND_MADE[name] for name in ("no_product", "sums_past_16_bits", "dense_on_pixels")},
}


@pytest.mark.parametrize("name", CASES)
def test_every_layer(name, emulate):
    case = CASES[name]()
    inputs = case.inputs(batch=7)[-(list(CASES).index(name) % 2)]  # floats and pixels in turn
    assert_matches_reference(emulate(case.model), case.model, inputs)


@pytest.mark.parametrize("target", [ARM, ARM_WITH_DOT], ids=lambda target: target.cpu)
@pytest.mark.parametrize("name", ["int8_convolutions", "int8_sums_that_would_saturate_in_pairs"])
def test_int8(name, target, emulate):
    case = EXACT_CASES[name]()
    assert_matches_reference(emulate(case.model, target), case.model, case.inputs()[-1])


@pytest.mark.parametrize("name", ["depthwise_blocks", "detector_heads", "powers_and_logarithms"])
def test_float32(name, emulate):
    case = FLOAT_CASES[name]()
    assert_close_to_reference(emulate(case.model), case.model, case.inputs()[-1])


def test_recorded_logits(emulate, tmp_path_factory):
    network = six_network("cifar10-resnet14", tmp_path_factory)
    engine = emulate(network.model)
    np.testing.assert_array_equal(engine(network.pixels[:1]), network.logits[:1])
    np.testing.assert_array_equal(engine(network.floats[:1]), network.logits[:1])


@pytest.mark.parametrize("triple", [ARM.triple, "arm64-apple-darwin"])
def test_the_thread_pool_compiles_to_plain_atomics(triple):
    target = Target(ARM.isa, triple, ARM.cpu, ARM.features)
    text = assembly(str(write_pool(target)), target)
    assert "ldaxr" in text
    assert "__aarch64" not in text  # the loader links no library
