"""A plan compiled for a GPU."""

from __future__ import annotations

from collections.abc import Sequence

from popcnn.backends.cuda.blueprint import Blueprint
from popcnn.backends.cuda.executor import Executor
from popcnn.backends.cuda.gpu import Gpu
from popcnn.backends.cuda.host_arrays import HostPipeline
from popcnn.backends.cuda.profiling import profile_stages
from popcnn.backends.cuda.target import Target
from popcnn.graph.tensor import Array
from popcnn.plan.stage import Plan
from popcnn.plan.summary import StageTime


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
