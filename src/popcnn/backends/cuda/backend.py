"""The CUDA back end, as the engine sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

from popcnn.backends.cuda.blueprint import Blueprint
from popcnn.backends.cuda.executor import Executor
from popcnn.backends.cuda.gpu import Gpu, open_gpu
from popcnn.backends.cuda.gpu_arrays import call_on_gpu
from popcnn.backends.cuda.host_arrays import HostPipeline
from popcnn.backends.cuda.profiling import profile_stages
from popcnn.backends.cuda.target import Target
from popcnn.backends.interface import Variant
from popcnn.graph.graph import Graph
from popcnn.graph.signature import Signature
from popcnn.graph.tensor import Array
from popcnn.passes import optimize
from popcnn.plan.fusion import make_plan
from popcnn.plan.profile import StageTime
from popcnn.plan.stage import Plan


class CudaBackend:
    def __init__(self, index: int) -> None:
        self.gpu = open_gpu(index)
        self._target = self.gpu.target()
        self.description = f"cuda:{index} ({self.gpu.name}, {self._target.path.value})"

    def compile(self, graph: Graph) -> CudaProgram:
        return CudaProgram(self.gpu, self._target, make_plan(optimize(graph)))

    def call_on_gpu(
        self,
        select: Callable[[bool], Variant],
        inputs: Sequence[Any],
        out: Sequence[Any] | None,
        stream: Any,
    ) -> Sequence[Any]:
        def compiled(pixels: bool) -> tuple[Signature, Executor]:
            variant = select(pixels)
            return variant.signature, cast(CudaProgram, variant.program).executor

        return call_on_gpu(self.gpu.index, compiled, inputs, out, stream)


class CudaProgram:
    def __init__(self, gpu: Gpu, target: Target, plan: Plan) -> None:
        self.plan = plan
        self.executor = Executor(gpu, Blueprint(plan, target))
        self.choices = self.executor.blueprint.choices()
        self._host = HostPipeline(self.executor)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self._host.run(inputs, outputs)

    def profile(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[StageTime]:
        return profile_stages(self.executor, self.plan, inputs)
