"""CPUs that the host need not be, each with the instruction that its int8 products should take."""

import pytest

from popcnn.backends.cpu.target import INSTRUCTION_SETS, Target


def _case(path, cpu, feature, instruction, register):
    isa, machine = INSTRUCTION_SETS[path], "aarch64" if path == "neon" else "x86_64"
    target = Target(isa, f"{machine}-unknown-linux-gnu", cpu, isa.needs | {feature})
    return pytest.param(target, instruction, register, id=cpu)


each_int8_cpu = pytest.mark.parametrize(
    ("target", "instruction", "register"),
    [
        _case("avx512", "cascadelake", "avx512vnni", "vpdpbusd", "zmm"),
        _case("avx512", "skylake-avx512", "avx512bw", "vpmaddwd", "zmm"),
        _case("avx2", "alderlake", "avxvnni", "vpdpbusd", "ymm"),
        _case("neon", "cortex-a76", "dotprod", "sdot", ".4s"),
    ],
)
