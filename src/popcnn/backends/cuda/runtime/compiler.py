"""CUDA C++ to a cubin, through NVRTC. It needs no GPU."""

from __future__ import annotations

import io
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from cuda.bindings import nvrtc
from cuda.core import Program, ProgramOptions

from popcnn.backends.cache import compile_cached
from popcnn.backends.cores import default_threads
from popcnn.backends.cuda.codegen.target import Target


def compile_cubins(sources: Iterable[str], target: Target) -> list[bytes]:
    """On all cores: NVRTC releases the GIL. Ctrl-C does not wait for the sources that remain.

    The last sources start first, since a network's late stages and merged kernels take longest.
    """
    pool = ThreadPoolExecutor(default_threads())
    try:
        jobs = [pool.submit(compile_cubin, source, target) for source in [*sources][::-1]]
        return [job.result() for job in reversed(jobs)]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def compile_cubin(source: str, target: Target) -> bytes:
    # No contraction into fused multiply-adds: epilogues round as NumPy does.
    flags = {"arch": target.architecture, "std": "c++17", "fma": False}
    # Neither changes the code: one skips unused declarations, the other a cache beside popcnn's.
    quicker = {"minimal": True, "no_cache": True}

    def compile_source() -> bytes:
        program = Program(source, "c++", ProgramOptions(**flags, **quicker))
        return bytes(program.compile("cubin", logs=io.StringIO()).code)

    return compile_cached(
        source, ".cu", [repr(nvrtc.nvrtcVersion()[1:]), repr(flags)], compile_source
    )
