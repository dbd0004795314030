"""CUDA C++ to a cubin, through NVRTC. It needs no GPU."""

from __future__ import annotations

from cuda.bindings import nvrtc
from cuda.core import Program, ProgramOptions

from popcnn.backends.cache import compile_cached
from popcnn.backends.cuda.target import Target


def compile_cubin(source: str, target: Target) -> bytes:
    # No contraction into fused multiply-adds: epilogues round as NumPy does.
    flags = {"arch": target.architecture, "std": "c++17", "fma": False, "split_compile": 0}

    def compile_source() -> bytes:
        return bytes(Program(source, "c++", ProgramOptions(**flags)).compile("cubin").code)

    return compile_cached(
        source, ".cu", [repr(nvrtc.nvrtcVersion()[1:]), repr(flags)], compile_source
    )
