"""CUDA C++ to a cubin, through NVRTC. It needs no GPU."""

from __future__ import annotations

import io
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from cuda.bindings import nvrtc
from cuda.core import Program, ProgramOptions

from popcnn.backends.cache import compile_cached
from popcnn.backends.cores import default_threads
from popcnn.backends.cuda.codegen.target import Target

Key = TypeVar("Key")


def compile_cubins(sources: Mapping[Key, str], target: Target) -> dict[Key, bytes]:
    """On all cores: NVRTC releases the GIL. Ctrl-C does not wait for the sources that remain."""
    pool = ThreadPoolExecutor(default_threads())
    try:
        jobs = {key: pool.submit(compile_cubin, source, target) for key, source in sources.items()}
        return {key: job.result() for key, job in jobs.items()}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def compile_cubin(source: str, target: Target) -> bytes:
    # No contraction into fused multiply-adds: epilogues round as NumPy does.
    flags = {"arch": target.architecture, "std": "c++17", "fma": False}

    def compile_source() -> bytes:
        program = Program(source, "c++", ProgramOptions(**flags))
        return bytes(program.compile("cubin", logs=io.StringIO()).code)

    return compile_cached(
        source, ".cu", [repr(nvrtc.nvrtcVersion()[1:]), repr(flags)], compile_source
    )
