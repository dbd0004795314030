"""CUDA C++ to a cubin, through NVRTC. It needs no GPU."""

from __future__ import annotations

import io

from cuda.bindings import nvrtc
from cuda.core import Program, ProgramOptions

from popcnn.backends.cache import compile_cached
from popcnn.backends.cuda.target import Target


def compile_cubin(source: str, target: Target) -> bytes:
    # No contraction into fused multiply-adds: epilogues round as NumPy does.
    flags = {"arch": target.architecture, "std": "c++17", "fma": False}

    def compile_source() -> bytes:
        program = Program(source, "c++", ProgramOptions(**flags))
        return bytes(program.compile("cubin", logs=io.StringIO()).code)

    return compile_cached(
        source, ".cu", [repr(nvrtc.nvrtcVersion()[1:]), repr(flags)], compile_source
    )
