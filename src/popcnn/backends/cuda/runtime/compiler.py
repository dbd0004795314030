"""CUDA C++ to a cubin, through NVRTC. It needs no GPU."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from cuda.bindings import nvrtc

from popcnn.backends.cache import compile_cached
from popcnn.backends.cores import default_threads
from popcnn.backends.cuda.codegen.target import Target
from popcnn.backends.cuda.driver import checked
from popcnn.errors import DeviceError

# Neither changes the code: one skips unused declarations, the other a cache beside popcnn's.
_QUICKER = ["-minimal", "-no-cache"]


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
    flags = [f"-arch={target.architecture}", "-std=c++17", "-fmad=false"]
    settings = [repr(nvrtc.nvrtcVersion()[1:]), *flags]
    return compile_cached(source, ".cu", settings, lambda: _run_nvrtc(source, flags + _QUICKER))


def _run_nvrtc(source: str, flags: list[str]) -> bytes:
    """Through the bindings, since `cuda.core` takes a fifth of a warm start to import."""
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"popcnn.cu", 0, [], []))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), [x.encode() for x in flags])[0]:
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError(f"NVRTC could not compile a kernel:\n{log[:-1].decode()}")
        code = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
