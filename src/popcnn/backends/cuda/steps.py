"""Describes each stage to the kernel templates, as a C++ struct of constants and an epilogue."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from popcnn.backends.cuda import spelling
from popcnn.backends.cuda.constants import Constants
from popcnn.backends.cuda.epilogue import write_epilogue
from popcnn.backends.cuda.layouts import OPERANDS, Haloed
from popcnn.backends.cuda.placement import Place, Placement
from popcnn.backends.cuda.product_steps import describe_product
from popcnn.backends.cuda.routine_steps import describe_routine
from popcnn.backends.cuda.work import NumberWork, ThreadWork, Work
from popcnn.backends.rounding import divide_up, round_up
from popcnn.graph.tensor import UINT8
from popcnn.plan.convolutions import Convolution
from popcnn.plan.stage import Plan, Stage


@dataclass(frozen=True)
class Step:
    """A stage, or the copy that stages its pixels or floats. One barrier parts it from the next."""

    stage: int
    body: str  # of its struct
    work: Work
    caller_slots: tuple[int, ...]  # of the inputs and outputs that it touches


def make_steps(
    plan: Plan, placement: Placement, constants: Constants, halves: bool
) -> Iterator[Step]:
    written_backwards: dict[int, bool] = {}
    for index, stage in enumerate(plan.stages):
        if stage.conv and stage in placement.staged:
            yield _staging(index, stage.conv, placement.staged[stage], placement)
        # A stage starts where the writer of its largest input ended: that part is still in L2.
        largest = max(placement.reads(stage), key=lambda place: place.layout.image_bytes)
        backwards = bool(stage.conv) and not written_backwards.get(largest.slot)
        written_backwards.update({placement.destination(s).slot: backwards for s in stage.stores})
        lines, work = _describe(plan, stage, placement, constants, halves)
        domain = spelling.domain(stage.domain, stage.pool or spelling.NO_POOL)
        if isinstance(work, NumberWork) and (taps := _own_taps(stage)):
            domain = f"SharingColumns<{domain}>"
            work = replace(work, taps=taps, shares_columns=True)
        head = [
            f"  using Domain = {domain};",
            f"  static constexpr bool BACKWARDS = {int(backwards)};",
        ]
        yield Step(
            index, "\n".join(head + lines), work, placement.caller_slots(placement.touched(stage))
        )


def _own_taps(stage: Stage) -> int:
    """If a pool's windows start on their neighbours' last column, the taps without it; else 0."""
    pool = stage.pool
    if pool is None or (pool.size[1] - pool.stride[1], pool.pad_before[1]) != (1, 1):
        return 0
    last_start = (stage.pooled_extent[1] - 1) * pool.stride[1]
    has_own_column = last_start < stage.domain.extent[1]
    return min(pool.size[0], stage.domain.extent[0]) * pool.stride[1] if has_own_column else 0


def _staging(index: int, conv: Convolution, staged: Place, placement: Placement) -> Step:
    tensor, source = conv.source_type, placement.tensors[conv.source]
    assert isinstance(staged.layout, Haloed)
    lines = [
        f"  static constexpr Operand KIND = Operand::{OPERANDS[staged.layout.format]};",
        f"  using Domain = {spelling.domain(tensor)};",
        f"  using From = {source};",
        f"  using To = {staged};",
    ]
    pixels = tensor.size // tensor.channels
    in_fours = staged.layout.format == UINT8 and tensor.channels <= 4 and tensor.extent[1] % 4 == 0
    work = ThreadWork(
        channels=tensor.channels,
        extent=tensor.extent,
        traffic_bytes=source.layout.image_bytes + staged.layout.image_bytes,
        function="stage_images" if in_fours else "stage_input",
        items=pixels // 4 if in_fours else pixels * staged.layout.pixel_words,
    )
    return Step(index, "\n".join(lines), work, placement.caller_slots([source]))


def _describe(
    plan: Plan, stage: Stage, placement: Placement, constants: Constants, halves: bool
) -> tuple[list[str], Work]:
    rows, columns = map(min, (stage.pool or spelling.NO_POOL).size, stage.domain.extent)
    work = Work(
        channels=stage.domain.channels,
        extent=stage.pooled_extent,
        taps=rows * columns,
        traffic_bytes=sum(place.layout.image_bytes for place in placement.touched(stage)),
    )
    if stage.standalone:
        return describe_routine(stage, plan.types[stage.loads[0]], work, placement, constants)
    lines, rescaling = [], None
    if stage.conv:
        step = describe_product(stage.conv, placement.source_of(stage), work, constants, halves)
        lines.append(f"  using Product = {step.cuda_type};")
        lines.append(f"  using Borders = {spelling.borders(stage.conv)};")
        work, rescaling = step.work, step.rescaling
    else:
        octets = divide_up(work.channels, 8)
        items = work.pixels * (octets if octets < 4 else round_up(octets, 4))
        work = ThreadWork(
            **asdict(work), function="elementwise", items=items, shared_values=work.taps
        )
    epilogue = write_epilogue(plan, stage, placement, constants, rescaling)
    work = replace(work, held_bytes=epilogue.held_bytes, table_bytes=epilogue.table_bytes)
    return [*lines, epilogue.source], work
