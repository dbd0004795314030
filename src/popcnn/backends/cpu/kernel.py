"""One stage's function: its code, and what the driver and the summary need to know of it."""

from __future__ import annotations

from dataclasses import dataclass

from popcnn.backends.cpu.access import Access
from popcnn.backends.cpu.boxes import BoxDecoder
from popcnn.backends.cpu.ir import Function
from popcnn.backends.cpu.products.arithmetic import InnerLoop
from popcnn.backends.cpu.products.depthwise import ChannelProducts
from popcnn.backends.cpu.schedule import GROUP, Place, Schedule
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.stage_writer import StageWriter
from popcnn.backends.cpu.target import Target
from popcnn.graph.operations import DecodeBoxes
from popcnn.graph.tensor import BINARY, FLOAT32, INT8, UINT8, Array
from popcnn.plan.stage import Plan, Stage
from popcnn.plan.summary import KernelChoice

# Rough rates, only to tell whether a stage is worth sharing among threads.
_MACS_A_NANOSECOND = {(BINARY, BINARY): 512, (UINT8, BINARY): 128, (UINT8, INT8): 64}
_VALUES_A_NANOSECOND = 8
_ROUTINE_VALUES_A_NANOSECOND = 1


@dataclass(frozen=True, eq=False)
class Kernel:
    inner_loop: InnerLoop | None
    choice: KernelChoice
    code: Function
    operands: list[Array | Place]
    scratch_size: int
    tiles: int
    blocks: int
    nanoseconds: int  # for one image, roughly


def write_kernel(
    plan: Plan,
    schedule: Schedule,
    number: int,
    target: Target,
    threads: int = 1,
) -> Kernel:
    stage, scope = plan.stages[number], Scope(target, threads)
    access = Access(scope, plan, schedule, stage)
    inner_loop: InnerLoop | None = None
    reasons = []
    if stage.standalone and isinstance(head := stage.standalone.operation, DecodeBoxes):
        decoder = BoxDecoder(scope, access, stage.standalone, head)
        decoder.write()
        name, tiles, blocks = "boxes", decoder.rows, 1
    elif number in schedule.chained:
        inner_loop = ChannelProducts(target)
        name, tiles, blocks = f"{inner_loop.name}, chained", 1, 1
        reasons = _slow_path(target)
    else:
        group = GROUP if number in schedule.tail else 1
        writer = StageWriter(scope, stage, access, group)
        if number - 1 in schedule.chained:
            before = plan.stages[number - 1]
            writer.chain(before, Access(scope, plan, schedule, before))
        tiles, blocks = writer.tiling.count, writer.write()
        name = (
            type(stage.standalone.operation).__name__.lower() if stage.standalone else "elementwise"
        )
        if writer.multiplier is not None:
            inner_loop, name = writer.multiplier.inner_loop, writer.multiplier.inner_loop.name
            reasons = [*_slow_path(target), *writer.multiplier.handicaps]
        if access.meets_planes:
            reasons.append("it reads or writes an NCHW array value by value")
    return Kernel(
        inner_loop=inner_loop,
        choice=KernelChoice(f"{target.isa.name} {name}", "; ".join(reasons)),
        code=scope.code,
        operands=scope.operands,
        scratch_size=scope.scratch_size,
        tiles=tiles,
        blocks=blocks,
        nanoseconds=_nanoseconds(stage),
    )


def _slow_path(target: Target) -> list[str]:
    reasons = []
    if not target.is_native:
        reasons.append(f"this CPU lacks {target.isa.name}, so its vectors are emulated")
    if target.isa.name == "generic":
        reasons.append("portable code: the tuned kernels are for AVX2, AVX-512 and NEON")
    return reasons


def _nanoseconds(stage: Stage) -> int:
    formats = (
        (stage.conv.kernel.input, stage.conv.kernel.weights) if stage.conv else (FLOAT32, FLOAT32)
    )
    conv = stage.macs // _MACS_A_NANOSECOND.get(formats, 32)
    rate = _ROUTINE_VALUES_A_NANOSECOND if stage.standalone else _VALUES_A_NANOSECOND
    return conv + stage.domain.size // rate
