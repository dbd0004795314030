"""The CUDA back end, as the engine sees it."""

from __future__ import annotations

import functools
from dataclasses import replace

from popcnn.backends.cuda.codegen.launch_plan import plan_for_gpu
from popcnn.backends.cuda.runtime.gpu import open_gpu
from popcnn.backends.cuda.runtime.gpu_arrays import GpuCalls
from popcnn.backends.cuda.runtime.images import CudaImages
from popcnn.backends.cuda.runtime.program import CudaProgram
from popcnn.backends.forking import compiling
from popcnn.backends.interface import Request
from popcnn.graph.graph import Graph


class CudaBackend:
    request: Request

    def __init__(self, index: int, fp16: bool = False) -> None:
        self.gpu = open_gpu(index)
        self._target = replace(self.gpu.target(), fp16=fp16)
        self.call_on_gpu = GpuCalls(index).call
        self.for_images = functools.partial(CudaImages, self._target)
        path = self._target.path.value + (", fp16" if fp16 else "")
        self.description = f"cuda:{index} ({self.gpu.name}, {path})"

    @compiling()
    def compile(self, graph: Graph) -> CudaProgram:
        return CudaProgram(self.gpu, self._target, plan_for_gpu(graph))
