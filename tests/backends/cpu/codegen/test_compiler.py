"""Code is generated for any target, whatever the host is."""

import io
import os
import subprocess
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

import popcnn
from popcnn.backends import cache, cores
from popcnn.backends.cpu.codegen.compiler import generate, plan_for
from popcnn.backends.cpu.runtime import host, loader
from popcnn.backends.cpu.target import INSTRUCTION_SETS, Target
from popcnn.runtime.model import network_of


def target_of(path, machine, cpu):
    isa = INSTRUCTION_SETS[path]
    return Target(isa, f"{machine}-unknown-linux-gnu", cpu, isa.needs)


class NoEnvironment(dict):
    def __getitem__(self, name, *default):
        pytest.fail(f"it read the variable {name}")

    get = __contains__ = __getitem__


@pytest.mark.parametrize(
    ("target", "machine", "kernel"),
    [
        (target_of("neon", "aarch64", "cortex-a53"), "AArch64", "neon popcount"),
        (target_of("avx2", "x86_64", "haswell"), "x64", "avx2 lookup"),
        (target_of("avx512", "x86_64", "skylake-avx512"), "x64", "avx512 lookup"),
    ],
    ids=["neon", "avx2", "avx512"],
)
def test_generating_needs_no_host_cache_or_loader(target, machine, kernel, monkeypatch):
    b, random = popcnn.Builder(), np.random.default_rng(0)
    x = b.sign(b.binary_conv(b.sign(b.input((8, 5, 5))), random.normal(size=(9, 8, 3, 3))))
    weights = random.normal(size=(7, 81)).astype(np.float32)
    graph = network_of(b.build(b.dense(x, weights))).graph
    with monkeypatch.context() as patch:
        for module, names in (
            (llvm, ["get_host_cpu_features", "get_host_cpu_name", "get_process_triple"]),
            (llvm, ["get_default_triple", "create_mcjit_compiler"]),
            (host, ["host_target"]),
            (cores, ["allowed_cores", "default_threads"]),
            (cache, ["compile_cached", "cache_folder"]),
            (loader, ["Library", "compile_cached"]),
        ):
            for name in names:
                patch.setattr(module, name, lambda *_, name=name: pytest.fail(f"it called {name}"))
        patch.setattr(os, "environ", NoEnvironment())
        code = generate(plan_for(graph, target), target, threads=4)

    files = [ELFFile(io.BytesIO(content)) for content in code.objects]
    assert {file.get_machine_arch() for file in files} == {machine}
    symbols = (s for file in files for s in file.get_section_by_name(".symtab").iter_symbols())
    defined = {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
    assert {"run", *(stage.symbol for stage in code.stages)} <= defined
    assert code.stages[1].choice.kernel == kernel
    constants = [x for x in code.stages[-1].operands if isinstance(x, np.ndarray)]
    assert any(np.isin(weights, packed).all() for packed in constants)


def test_generating_imports_nothing_of_the_runtime():
    script = "import sys, popcnn.backends.cpu.codegen.compiler; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "popcnn.backends.cpu.kernels.table" in modules
    assert not [name for name in modules if name.startswith("popcnn.backends.cpu.runtime")]
