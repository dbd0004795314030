"""A GPU, as the trainer's machine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from popcnn.backends.cuda.codegen.launch_plan import Launch
from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.runtime.gpu import Gpu, open_gpu
from popcnn.backends.cuda.runtime.launching import Arguments, KernelChain, Kernels
from popcnn.backends.forking import compiling
from popcnn.graph.tensor import Array
from popcnn.integer.cuda.codegen import THREADS, Bundle, bundle, write_unit
from popcnn.integer.program.kernel import Phase

_UNIT_BUNDLES = 3  # to a translation unit, so that a step compiles on all cores


class GpuMemory:
    def __init__(self, gpu: Gpu, stream: Any, size: int) -> None:
        self._gpu, self._stream = gpu, stream
        with gpu:
            self.address = gpu.allocate(self, size)

    def write(self, offset: int, content: Array) -> None:
        dense = np.ascontiguousarray(content)
        self._copy(cuda.cuMemcpyHtoDAsync, self.address + offset, dense.ctypes.data, dense.nbytes)

    def read(self, offset: int, size: int) -> Array:
        content = np.empty(size, np.uint8)
        self._copy(cuda.cuMemcpyDtoHAsync, content.ctypes.data, self.address + offset, size)
        return content

    def totals(self, offset: int, count: int) -> Any:
        view = {"shape": (count,), "typestr": "<i8", "data": (self.address + offset, False)}
        return SimpleNamespace(__cuda_array_interface__=view | {"version": 2}, owner=self)

    def _copy(self, copy: Callable[..., Any], to: int, source: int, size: int) -> None:
        with self._gpu:
            checked(copy(to, source, size, self._stream))
            checked(cuda.cuStreamSynchronize(self._stream))


class CudaMachine:
    def __init__(self, index: int) -> None:
        self._gpu = open_gpu(index)
        self._target = self._gpu.target()
        with self._gpu:
            self._stream = self._gpu.new_stream(self)
        self.stream: int | None = int(self._stream)
        self.description = f"cuda:{index} ({self._gpu.name}, int8 tensor cores)"
        self._kernels = Kernels(self._gpu, self._target, {})
        self._launches: dict[Bundle, Launch] = {}

    def allocate(self, size: int) -> GpuMemory:
        return GpuMemory(self._gpu, self._stream, size)

    @compiling()
    def prepare(self, runs: Sequence[Sequence[Phase]]) -> list[Callable[[], None]]:
        count = self._target.multiprocessors
        bundled = [[each for phase in run for each in bundle(phase, count)] for run in runs]
        wanted = dict.fromkeys(each for run in bundled for each, _ in run)
        self._compile([each for each in wanted if each not in self._launches])
        with self._gpu:
            chains = [self._chain(run) for run in bundled]
        return [functools.partial(self._start, chain) for chain in chains]

    def _chain(self, run: list[tuple[Bundle, list[int]]]) -> KernelChain:
        launches = [(self._launches[each], Arguments(addresses)) for each, addresses in run]
        return KernelChain(self._kernels, launches)

    def _start(self, chain: KernelChain) -> None:
        with self._gpu:
            chain.start(self._stream)

    def _compile(self, bundles: list[Bundle]) -> None:
        sources, launches, first_unit = {}, {}, len(self._launches)
        for start in range(0, len(bundles), _UNIT_BUNDLES):
            named = {f"phase{i}": each for i, each in enumerate(bundles[start:][:_UNIT_BUNDLES])}
            unit = first_unit + start
            sources["step", unit] = write_unit([each.write(name) for name, each in named.items()])
            for name, each in named.items():
                shape = each.blocks, THREADS, each.shared_bytes
                launches[each] = Launch("step", name, *shape, unit=unit)
        self._kernels.add(sources)
        self._launches |= launches
