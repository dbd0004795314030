"""Times each stage alone, and the bare matrix instruction that bounds it."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Sequence

from cuda.bindings import driver as cuda

from popcnn.backends.cuda.blueprint import Family, Launch
from popcnn.backends.cuda.compiler import compile_cubin
from popcnn.backends.cuda.driver import checked
from popcnn.backends.cuda.executor import Executor, Workspace
from popcnn.backends.cuda.gpu import Gpu
from popcnn.backends.cuda.launching import Arguments, GraphLaunch, Kernels
from popcnn.backends.cuda.layouts import BITS_PER_CHANNEL, OPERANDS
from popcnn.backends.cuda.source import HEADERS, prelude
from popcnn.backends.cuda.target import Target
from popcnn.backends.cuda.work import NumberWork, SignWork, Work
from popcnn.errors import InputError
from popcnn.graph.tensor import FLOAT32, UINT8, Array, Format
from popcnn.plan.stage import Plan
from popcnn.plan.summary import StageTime

_REPEATS = 10
# As in kernels/ceiling.cuh.
_CEILING_THREADS, _CEILING_ROUNDS, _CEILING_TILE = 384, 1024, 32 * 64
_STEP_BITS = 256


def profile_stages(executor: Executor, plan: Plan, inputs: Sequence[Array]) -> list[StageTime]:
    """Each stage as a kernel of its own. A batch that runs in slices is timed on its first."""
    gpu, blueprint = executor.gpu, executor.blueprint
    if blueprint.families == [Family.SINGLE]:
        raise InputError("a single launch has no stages to time. Unset POPCNN_CUDA_SCHEDULE")
    batch = min(len(inputs[0]), executor.slice)
    seconds = [0.0] * len(plan.stages)
    with gpu:
        workspace = Workspace(executor, batch)
        sizes = [size * batch for size in blueprint.placement.caller_bytes]
        contents = [bytearray(x[:batch].data) for x in inputs] + [None] * len(plan.outputs)
        pointers = [gpu.allocate(workspace, *pair) for pair in zip(sizes, contents, strict=True)]
        arguments = Arguments(workspace.pointers, pointers, batch)
        launches = blueprint.step_launches(batch, range(len(blueprint.steps)))
        for step, launch in zip(blueprint.steps, launches, strict=True):
            seconds[step.stage] += time_launch(executor.kernels, launch, arguments)
        ceilings = _ceilings(gpu, blueprint.target)
    scale = len(inputs[0]) / batch
    works = {step.stage: step.work for step in blueprint.steps}
    return [
        StageTime(time * scale, _ceiling_of(works[stage], ceilings))
        for stage, time in enumerate(seconds)
    ]


def _ceiling_of(work: Work, ceilings: dict[Format, float]) -> float | None:
    if isinstance(work, SignWork):
        return ceilings[work.operand]
    if isinstance(work, NumberWork):  # the ceiling for floats is that of six instructions a step
        return ceilings[UINT8] if work.slices == 1 else ceilings[FLOAT32] * 6 / work.instructions
    return None


def time_launch(kernels: Kernels, launch: Launch, arguments: Arguments) -> float:
    """Median seconds, from a graph of repeats, so that the host's time stays out."""
    graph = GraphLaunch(kernels, [launch] * _REPEATS, arguments)
    stream = kernels.gpu.new_stream(graph)
    events = [
        kernels.gpu.own(graph, checked(cuda.cuEventCreate(0)), cuda.cuEventDestroy)
        for _ in range(8)
    ]
    for event in events:
        graph.enqueue(arguments.callers, stream)
        checked(cuda.cuEventRecord(event, stream))
    checked(cuda.cuStreamSynchronize(stream))
    times = [float(checked(time)) for time in map(cuda.cuEventElapsedTime, events, events[1:])]
    return statistics.median(times) / 1000 / _REPEATS


def ceiling_source(target: Target) -> str:
    return prelude(target, 1, (*HEADERS, "ceiling"))


@functools.cache
def _ceilings(gpu: Gpu, target: Target) -> dict[Format, float]:
    kernels = Kernels(gpu, {("", 0): compile_cubin(ceiling_source(target), target)}, overlap=False)
    warps = target.multiprocessors * _CEILING_THREADS // 32
    ceilings = {}
    for kind, bits in BITS_PER_CHANNEL.items():
        launch = Launch(
            "", f"ceiling_{OPERANDS[kind]}", target.multiprocessors, _CEILING_THREADS, 8192
        )
        macs = warps * _CEILING_ROUNDS * _CEILING_TILE * _STEP_BITS / bits
        ceilings[kind] = macs / time_launch(kernels, launch, Arguments([0], [], batch=0))
    return ceilings
