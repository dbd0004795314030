"""One stage's function: gather a tile, then multiply it and run the epilogue, block by block."""

from __future__ import annotations

import math
from dataclasses import dataclass

from popcnn.backends.cpu import routines
from popcnn.backends.cpu.access import Access
from popcnn.backends.cpu.boxes import BoxDecoder
from popcnn.backends.cpu.epilogue import Epilogue, Source
from popcnn.backends.cpu.ir import Function, Index, minimum
from popcnn.backends.cpu.products.arithmetic import InnerLoop
from popcnn.backends.cpu.products.base import Multiplier
from popcnn.backends.cpu.products.choice import LookupRule, number_multiplier, sign_multiplier
from popcnn.backends.cpu.products.sign_sums import SignSums
from popcnn.backends.cpu.schedule import GROUP, Place, Schedule
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.cpu.target import Target
from popcnn.backends.cpu.tiling import Tiling, choose_tiling
from popcnn.graph.operations import DecodeBoxes, Rearrange
from popcnn.graph.tensor import Array, Kind
from popcnn.plan.products import NumberProduct
from popcnn.plan.stage import Plan, Stage
from popcnn.plan.summary import KernelChoice

# For a stage with no product.
_BLOCK = 64
_TILE_PIXELS = 256

# An epilogue that runs on registers is written once for each of them, so it must be short.
_MOST_UNROLLED_STEPS = 8

# Rough rates, only to tell whether a stage is worth sharing among threads.
_MACS_A_NANOSECOND = {Kind.BITS: 512, Kind.PIXELS: 128, Kind.BYTES: 64, Kind.FLOAT: 32}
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
    use_lookup: LookupRule,
    threads: int = 1,
) -> Kernel:
    stage, scope = plan.stages[number], Scope(target, threads)
    access = Access(scope, plan, schedule, stage)
    inner_loop, reasons = None, []
    if stage.routine and isinstance(head := stage.routine.operation, DecodeBoxes):
        decoder = BoxDecoder(scope, access, stage.routine, head)
        decoder.write()
        name, tiles, blocks = "boxes", decoder.rows, 1
    else:
        writer = _Writer(scope, stage, access, GROUP if number in schedule.tail else 1, use_lookup)
        tiles, blocks = writer.tiling.count, writer.write()
        name = type(stage.routine.operation).__name__.lower() if stage.routine else "elementwise"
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


class _Writer:
    """Joins the epilogue to its source: a product, a routine, or nothing but memory."""

    def __init__(
        self, scope: Scope, stage: Stage, access: Access, group: int, use_lookup: LookupRule
    ) -> None:
        self._scope, self._stage, self._epilogue = scope, stage, Epilogue(scope, stage, access)
        self._images = scope.images if group > 1 else 1
        self._access = access
        self._source: Source
        self.multiplier: Multiplier | None = None
        self.tiling: Tiling
        product = stage.product
        if product is None:
            self.tiling = choose_tiling(stage, group, _TILE_PIXELS, math.prod)
            self._source = self._routine(access)
            return
        place = access.place(product.source)
        if isinstance(product, NumberProduct):
            is_short = len(stage.epilogue) + len(stage.stores) <= _MOST_UNROLLED_STEPS
            fused = self._epilogue if is_short and access.is_plain and not stage.pools else None
            numbers = number_multiplier(scope, stage, product, place, group, fused)
            self.multiplier, self._source = numbers, numbers.sums
        else:
            signs = sign_multiplier(scope, stage, product, place, group, use_lookup)
            self.multiplier, self._source = signs, SignSums(scope, stage, product, signs)
        self.tiling = self.multiplier.tiling
        self.multiplier.gather(self._images)

    def write(self) -> int:
        """Writes the loop over blocks of channels, and gives their number."""
        scope, block = self._scope, self.multiplier.block if self.multiplier else _BLOCK
        with scope.code.when(scope.first_block.equals(0)):
            self._access.clear_frames(self._images, self.tiling.count)
        whole, rest = divmod(self._stage.domain.channels, block)
        if whole:
            with scope.code.loop(scope.first_block, minimum(scope.end_block, whole)) as index:
                self._write_block(index if whole > 1 else 0, block, block)
        if rest:
            with scope.code.when(scope.end_block > whole):
                self._write_block(whole, block, rest)
        return whole + bool(rest)

    def _write_block(self, index: Index, block: int, channels: int) -> None:
        if self.multiplier is not None:
            self.multiplier.multiply(self._images, index, channels)
        if self.multiplier is None or not self.multiplier.finishes:
            self._epilogue.write(self.tiling, self._source, self._images, index * block, channels)

    def _routine(self, access: Access) -> Source:
        node = self._stage.routine
        if node is None:
            return lambda pixel, word: {}
        if isinstance(node.operation, Rearrange):
            return routines.rearranged(self._scope, access, node, node.operation)
        return routines.softmax(self._scope, access, node, self.tiling, self._images)


def _slow_path(target: Target) -> list[str]:
    reasons = []
    if not target.is_native:
        reasons.append(f"this CPU lacks {target.isa.name}, so its vectors are emulated")
    if target.isa.name == "generic":
        reasons.append("portable code: the tuned kernels are for AVX2, AVX-512 and NEON")
    return reasons


def _nanoseconds(stage: Stage) -> int:
    product = stage.macs // _MACS_A_NANOSECOND[stage.product.precision] if stage.product else 0
    rate = _ROUTINE_VALUES_A_NANOSECOND if stage.routine else _VALUES_A_NANOSECOND
    return product + stage.domain.size // rate
