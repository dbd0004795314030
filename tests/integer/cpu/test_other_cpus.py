"""Code for CPUs that the host is not: compiled for Intel's, and run under QEMU for Arm's."""

import subprocess

import pytest

from popcnn.backends.cpu import memory
from popcnn.backends.cpu.codegen import compiler
from popcnn.backends.cpu.ir import Module
from popcnn.backends.cpu.runtime import host, loader
from popcnn.integer.cpu.machine import write_task
from tests.backends.cpu.codegen.test_arm import ARM, ARM_WITH_DOT, emulate
from tests.integer.cpu import kernels
from tests.support.int8_cpus import each_int8_cpu

__all__ = ["emulate"]


class EmulatedLibrary:
    def __init__(self, module, target):
        self._emulator = memory.allocate.__self__
        self._emulator.target, self._code = target, [compiler.object_code(str(module), target)]
        self._emulator.execute(self._code, 1, 0)  # runs no phase, but links the program
        command = ["aarch64-linux-gnu-nm", "--portability", self._emulator.folder / "program"]
        lines = subprocess.check_output(command, text=True).splitlines()
        self._addresses = {name: int(value, 16) for name, _, value, *_ in map(str.split, lines)}

    def address(self, name):
        return self._addresses[name]

    def function(self, name, arguments):
        return lambda jobs, count, pool: self._emulator.execute(self._code, jobs, count)


@pytest.mark.usefixtures("emulate")
@pytest.mark.parametrize("target", [ARM, ARM_WITH_DOT], ids=lambda target: target.cpu)
def test_kernels_on_arm(target, monkeypatch):
    monkeypatch.setattr(host, "host_target", lambda: target)
    monkeypatch.setattr(loader, "load", EmulatedLibrary)
    products = [case for seed in range(4) for case in kernels.random_products(seed)]
    others = [kernels.random_instructions(seed) for seed in range(2)]
    kernels.assert_match_the_interpreter(products + others, threads=1)


@each_int8_cpu
def test_each_direction_takes_each_cpus_own_instruction(target, instruction, register):
    for kernel, _ in kernels.random_products(1):
        module = Module()
        write_task(kernel, module, target, threads=2)
        lines = compiler.assembly(str(module), target).splitlines()
        assert any(instruction in line and register in line for line in lines)
