"""One stage's function: gather a tile, then multiply it and run the epilogue, block by block."""

from __future__ import annotations

import math
from dataclasses import dataclass

from popcnn.backends.cpu.epilogue import Epilogue
from popcnn.backends.cpu.ir import Function, Index, minimum
from popcnn.backends.cpu.products.arithmetic import InnerLoop
from popcnn.backends.cpu.products.choice import LookupRule, choose_multiplier
from popcnn.backends.cpu.schedule import GROUP, Place, Schedule
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.target import Target
from popcnn.backends.cpu.tiling import choose_tiling
from popcnn.graph.tensor import Array, Kind
from popcnn.plan.stage import Plan, Stage
from popcnn.plan.summary import KernelChoice

# For a stage with no product.
_BLOCK = 64
_TILE_PIXELS = 256

# Rough rates, only to tell whether a stage is worth sharing among threads.
_MACS_A_NANOSECOND = {Kind.BITS: 512, Kind.PIXELS: 128, Kind.FLOAT: 32}
_VALUES_A_NANOSECOND = 8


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
    use_lookup: LookupRule,
    threads: int = 1,
) -> Kernel:
    stage, scope = plan.stages[number], Scope(target, threads)
    group = GROUP if number in schedule.tail else 1
    images = scope.images if group > 1 else 1
    multiplier = None
    if stage.product is None:
        tiling, block = choose_tiling(stage, group, _TILE_PIXELS, math.prod), _BLOCK
    else:
        source = schedule.tensors[stage.product.source]
        multiplier = choose_multiplier(scope, stage, source, group, use_lookup)
        tiling, block = multiplier.tiling, multiplier.block
        multiplier.gather(images)
    epilogue = Epilogue(scope, plan, schedule, stage, tiling, multiplier)

    def write_block(index: Index, channels: int) -> None:
        if multiplier is not None:
            multiplier.multiply(images, index, channels)
        epilogue.write(images, index * block, channels)

    whole, rest = divmod(stage.domain.channels, block)
    if whole:
        with scope.code.loop(scope.first_block, minimum(scope.end_block, whole)) as index:
            write_block(index, block)
    if rest:
        with scope.code.when(scope.end_block > whole):
            write_block(whole, rest)
    inner_loop = multiplier.inner_loop if multiplier else None
    name = inner_loop.name if inner_loop else "elementwise"
    return Kernel(
        inner_loop=inner_loop,
        choice=KernelChoice(f"{target.isa.name} {name}", _why_slow(stage, schedule, target)),
        code=scope.code,
        operands=scope.operands,
        scratch_size=scope.scratch_size,
        tiles=tiling.count,
        blocks=whole + bool(rest),
        nanoseconds=_nanoseconds(stage),
    )


def _why_slow(stage: Stage, schedule: Schedule, target: Target) -> str:
    reasons = []
    if stage.product and not target.is_native:
        reasons.append(f"this CPU lacks {target.isa.name}, so its vectors are emulated")
    if stage.product and target.isa.name == "generic":
        reasons.append("portable code: the tuned kernels are for AVX2, AVX-512 and NEON")
    places = [
        *(schedule.tensors[name] for name in stage.loads),
        *map(schedule.place_of, stage.stores),
    ]
    if any(place.layout.planes > 1 for place in places):
        reasons.append("it reads or writes an NCHW array value by value")
    return "; ".join(reasons)


def _nanoseconds(stage: Stage) -> int:
    product = stage.macs // _MACS_A_NANOSECOND[stage.product.precision] if stage.product else 0
    return product + stage.domain.size // _VALUES_A_NANOSECOND
