"""The CUDA back end, as the engine sees it."""

from __future__ import annotations

import functools
from dataclasses import replace

from popcnn.backends.cuda.blueprint import plan_for_gpu
from popcnn.backends.cuda.gpu import open_gpu
from popcnn.backends.cuda.gpu_arrays import GpuCalls
from popcnn.backends.cuda.images import CudaImages
from popcnn.backends.cuda.program import CudaProgram
from popcnn.backends.forking import compiling
from popcnn.backends.interface import Request
from popcnn.graph.graph import Graph


class CudaBackend:
    request: Request

    def __init__(self, index: int, halves: bool = False) -> None:
        self.gpu = open_gpu(index)
        self._target = replace(self.gpu.target(), halves=halves)
        self.call_on_gpu = GpuCalls(index).call
        self.for_images = functools.partial(CudaImages, self._target)
        path = self._target.path.value + (", fp16" if halves else "")
        self.description = f"cuda:{index} ({self.gpu.name}, {path})"

    @compiling()
    def compile(self, graph: Graph) -> CudaProgram:
        return CudaProgram(self.gpu, self._target, plan_for_gpu(graph))
