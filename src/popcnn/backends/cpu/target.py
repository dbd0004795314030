"""The instruction sets, and the choice among them for this CPU."""

from __future__ import annotations

import ctypes
import os
import sys
from dataclasses import dataclass

import llvmlite.binding as llvm

from popcnn.errors import DeviceError


@dataclass(frozen=True)
class InstructionSet:
    name: str
    vector_bytes: int
    registers: int
    needs: frozenset[str] = frozenset()  # LLVM's names for CPU features
    excludes: str = ""  # a feature that this path leaves unused, with all that builds on it
    has_lookup: bool = False  # whether table lookup can beat its popcount


# The first that a CPU has is its default.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        InstructionSet(
            "avx512", 64, 32, frozenset({"avx512f", "avx512bw", "avx512vl"}), has_lookup=True
        ),
        InstructionSet("avx2", 32, 16, frozenset({"avx2", "fma"}), "avx512f", has_lookup=True),
        InstructionSet("neon", 16, 32, frozenset({"neon"})),
        InstructionSet("generic", 16, 16, excludes="avx"),
    )
}


@dataclass(frozen=True)
class Target:
    """A code path, and the CPU that its IR is lowered for. That CPU may lack the path."""

    isa: InstructionSet
    triple: str
    cpu: str
    features: frozenset[str]
    absent: frozenset[str] = frozenset()  # a virtual machine can hide what `cpu` implies

    @property
    def is_native(self) -> bool:
        return self.isa.needs <= self.features

    @property
    def counts_words(self) -> bool:
        """Whether to count bits in 32-bit lanes. Elsewhere it is faster in bytes."""
        return self.isa.name == "avx512" and (
            "avx512vpopcntdq" in self.features or not self.is_native
        )

    @property
    def llvm_features(self) -> str:
        excluded = self.features & {self.isa.excludes}
        flags = [f"+{name}" for name in sorted(self.features)]
        return ",".join(flags + [f"-{name}" for name in sorted(self.absent | excluded)])

    @property
    def description(self) -> str:
        lowered = "" if self.is_native else ", lowered for a CPU that lacks it"
        return f"{self.cpu}, {self.isa.name}{lowered}"


def host_target() -> Target:
    """This CPU with its best path, or with the one that `POPCNN_ISA` names."""
    triple = llvm.get_process_triple()
    if sys.maxsize < 2**32 or sys.byteorder != "little":
        raise DeviceError(
            f"the CPU kernels need a 64-bit, little-endian Python, and this one is for {triple}. "
            f"Install one, or use the device reference"
        )
    try:
        flags = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot read them on every system
        flags = {}
    if triple.startswith(("aarch64", "arm64")):
        flags |= {"neon": True, "dotprod": _has_arm_dot_product()}
    features = frozenset(name for name, present in flags.items() if present)

    wanted = os.environ.get("POPCNN_ISA", "").strip().lower()
    if wanted and wanted not in INSTRUCTION_SETS:
        raise DeviceError(f"POPCNN_ISA is {wanted!r}. Use one of {', '.join(INSTRUCTION_SETS)}")
    best = next(isa for isa in INSTRUCTION_SETS.values() if isa.needs <= features)
    isa = INSTRUCTION_SETS.get(wanted, best)
    return Target(isa, triple, llvm.get_host_cpu_name(), features, frozenset(flags) - features)


def _has_arm_dot_product() -> bool:
    """LLVM's list of the host's features leaves it out, so the operating system is asked."""
    if sys.platform == "darwin":
        return True  # every Arm Mac has it
    if sys.platform == "win32":
        pf_arm_v82_dp_instructions_available = 43
        kernel = ctypes.CDLL("kernel32")
        return bool(kernel.IsProcessorFeaturePresent(pf_arm_v82_dp_instructions_available))
    at_hwcap, hwcap_asimddp = 16, 1 << 20
    return sys.platform == "linux" and bool(ctypes.CDLL(None).getauxval(at_hwcap) & hwcap_asimddp)
