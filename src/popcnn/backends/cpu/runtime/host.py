"""This machine's CPU: its instruction set, and the threads that run on it."""

from __future__ import annotations

import ctypes
import os
import sys
from dataclasses import replace

import llvmlite.binding as llvm

from popcnn.backends import cores
from popcnn.backends.cpu.runtime.thread_pool import ThreadPool
from popcnn.backends.cpu.target import INSTRUCTION_SETS, Target
from popcnn.errors import DeviceError

_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


class Processor:
    """A code path, and the threads that run it."""

    def __init__(self, threads: int | None = None, bf16: bool = False) -> None:
        target = host_target()
        if target.isa.has_tiles and target.is_native and sys.platform == "linux":
            _request_tile_registers()
        self.target = replace(target, uses_bf16=bf16 and target.has_bf16)
        self._wanted = threads or cores.default_threads()
        # Threads beyond the cores could only take turns, and wait for each other.
        self.threads = min(self._wanted, cores.allowed_cores())
        self.pool = ThreadPool(self.threads, self.target) if self.threads > 1 else None

    @property
    def description(self) -> str:
        threads = f"{self.threads} thread{'s' if self.threads > 1 else ''}"
        if self._wanted > self.threads:
            threads += f", one a core, of the {self._wanted} asked for"
        return f"cpu ({self.target.description}, {threads})"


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


def _request_tile_registers() -> None:
    """Linux kills a process that uses them without asking. Its threads and forks need not ask."""
    request = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    if ctypes.CDLL(None, use_errno=True).syscall(*request):
        raise DeviceError(
            f"POPCNN_ISA is 'amx', but Linux refused this process the AMX registers "
            f"({os.strerror(ctypes.get_errno())}). They need Linux 5.16 or later, and signal "
            f"stacks large enough to hold them. Unset POPCNN_ISA to use AVX-512"
        )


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
