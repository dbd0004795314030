"""Describes each stage to the kernel templates, as a C++ struct of types and constants."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from popcnn.backends.cuda.codegen.epilogue import Epilogue
from popcnn.backends.cuda.codegen.indexing import describe_indexing
from popcnn.backends.cuda.codegen.layouts import OPERANDS, Haloed, Place
from popcnn.backends.cuda.codegen.placement import Placement
from popcnn.backends.cuda.codegen.source import Constants, constant, instantiate, slides
from popcnn.backends.cuda.codegen.table import kernel_of
from popcnn.backends.cuda.codegen.target import Target
from popcnn.backends.cuda.codegen.tiles import WIDEST_TILE, Shape, ThreadWork, Work
from popcnn.backends.rounding import divide_up, round_up
from popcnn.graph.operations import (
    DecodeBoxes,
    Gather,
    Rearrange,
    Resample,
    Scatter,
    Suppress,
    TopK,
)
from popcnn.graph.tensor import UINT8, TensorType
from popcnn.graph.window import Window
from popcnn.plan.convolutions import Convolution
from popcnn.plan.raw_sums import border_classes
from popcnn.plan.stage import Plan, Stage

_NO_POOL = Window((1, 1))


@dataclass(frozen=True)
class Step:
    """A stage, or the copy that stages its pixels or floats. A barrier follows each step."""

    stage: int
    members: list[str]  # of its struct
    work: Work
    caller_slots: tuple[int, ...]  # of the inputs and outputs that it touches


def make_steps(
    plan: Plan, placement: Placement, constants: Constants, target: Target
) -> Iterator[Step]:
    written_backwards: dict[int, bool] = {}
    for index, stage in enumerate(plan.stages):
        if stage.conv and stage in placement.staged:
            yield _staging(index, stage.conv, placement.staged[stage], placement, target)
        # A stage starts where the writer of its largest input ended: that part is still in L2.
        largest = max(placement.reads(stage), key=lambda place: place.layout.image_bytes)
        backwards = bool(stage.conv) and not written_backwards.get(largest.slot)
        written_backwards.update({placement.destination(s).slot: backwards for s in stage.stores})

        shape = _shape(stage, placement, target)
        domain = _domain(stage.domain, stage.pool or _NO_POOL)
        if stage.standalone:
            members, work = _data_movement(plan, stage, shape, placement, constants)
        else:
            members, work = _main_loop(stage, shape, placement, constants)
            epilogue = Epilogue(plan, stage, placement, constants)
            members.append(epilogue.source())
            work = replace(work, held_bytes=epilogue.held_bytes, table_bytes=epilogue.table_bytes)
        members = [
            f"using Domain = {f'SharingColumns<{domain}>' if shape.shares_columns else domain};",
            f"static constexpr bool BACKWARDS = {int(backwards)};",
            f"static constexpr bool STORES_PLANES = {int(shape.stores_planes)};",
            *members,
        ]
        yield Step(index, members, work, placement.caller_slots(placement.touched(stage)))


def _shape(stage: Stage, placement: Placement, target: Target) -> Shape:
    rows, columns = map(min, (stage.pool or _NO_POOL).size, stage.domain.extent)
    own_taps = _own_taps(stage) if stage.conv and kernel_of(stage.conv).shares_columns else 0
    groups = stage.conv.groups if stage.conv else 1
    band = max(math.gcd(stage.domain.channels // groups, WIDEST_TILE), 32)
    return Shape(
        target=target,
        channels=stage.domain.channels,
        extent=stage.pooled_extent,
        band=band if groups > 1 else WIDEST_TILE,
        taps=own_taps or rows * columns,
        shares_columns=own_taps > 0,
        stores_planes=any(map(placement.stores_planes, stage.stores)),
        traffic_bytes=sum(place.layout.image_bytes for place in placement.touched(stage)),
    )


def _own_taps(stage: Stage) -> int:
    """If a pool's windows start on their neighbours' last column, the taps without it; else 0."""
    pool = stage.pool
    if pool is None or (pool.size[1] - pool.stride[1], pool.pad_before[1]) != (1, 1):
        return 0
    last_start = (stage.pooled_extent[1] - 1) * pool.stride[1]
    has_own_column = last_start < stage.domain.extent[1]
    return min(pool.size[0], stage.domain.extent[0]) * pool.stride[1] if has_own_column else 0


def _domain(tensor: TensorType, pool: Window = _NO_POOL) -> str:
    axes = zip(tensor.extent, pool.output_extent(tensor.extent), slides(pool), strict=True)
    return instantiate("::Domain", tensor.channels, *(instantiate("Axis", *axis) for axis in axes))


def _main_loop(
    stage: Stage, shape: Shape, placement: Placement, constants: Constants
) -> tuple[list[str], Work]:
    """What runs an epilogue: the stage's convolution, or else a loop over its values."""
    if (conv := stage.conv) is None:
        octets = divide_up(shape.channels, 8)
        items = shape.pixels * (octets if octets < 4 else round_up(octets, 4))
        return [], ThreadWork(
            **vars(shape), function="elementwise", items=items, shared_values=shape.taps
        )
    kernel, source = kernel_of(conv), placement.source_of(stage)
    cuda_type, work = kernel.describe(conv, kernel.encode(conv), source, shape, constants)
    axes = [(axis.first_inner, axis.last_inner, axis.count) for axis in border_classes(conv)]
    borders = instantiate("::Borders", *(instantiate("Classes", *axis) for axis in axes))
    return [f"using Conv = {cuda_type};", f"using Borders = {borders};"], work


def _staging(
    index: int, conv: Convolution, staged: Place, placement: Placement, target: Target
) -> Step:
    tensor, source = conv.source_type, placement.tensors[conv.source]
    assert isinstance(staged.layout, Haloed)
    members = [
        f"static constexpr Operand KIND = Operand::{OPERANDS[staged.layout.format].name};",
        f"using Domain = {_domain(tensor)};",
        f"using From = {source};",
        f"using To = {staged};",
    ]
    pixels = tensor.size // tensor.channels
    in_fours = staged.layout.format == UINT8 and tensor.channels <= 4 and tensor.extent[1] % 4 == 0
    work = ThreadWork(
        target=target,
        channels=tensor.channels,
        extent=tensor.extent,
        traffic_bytes=source.layout.image_bytes + staged.layout.image_bytes,
        function="stage_images" if in_fours else "stage_input",
        items=pixels // 4 if in_fours else pixels * staged.layout.pixel_words,
    )
    return Step(index, members, work, placement.caller_slots([source]))


def _data_movement(
    plan: Plan, stage: Stage, shape: Shape, placement: Placement, constants: Constants
) -> tuple[list[str], Work]:
    """A stage that reads its operand in an order of its own, and has no epilogue."""
    assert stage.standalone is not None
    name = stage.standalone.operands[0]
    operand = plan.types[name]
    puts = (f"{placement.emit_destination(s)}::put(call, at, value);" for s in stage.stores)
    members = [
        f"using From = {placement.tensors[name]};",
        "template <class Number>",
        f"static INLINE void put(const Call& call, Site at, Number value) {{ {' '.join(puts)} }}",
    ]
    function, items, shared = "rearrange", round_up(shape.channels, 4) * shape.pixels, 1
    match stage.standalone.operation:
        case Rearrange(_, lengths, strides, offset):
            runs = [instantiate("Run", *axis) for axis in zip(lengths, strides, strict=True)]
            members.append(f"using Picker = {instantiate('Rearranged', offset, *runs[::-1])};")
        case Resample(axis, positions, weights, fill):
            sizes = (operand.shape[axis], len(positions), math.prod(operand.shape[axis + 1 :]))
            tables = constants.add(positions), 0 if weights is None else constants.add(weights)
            picker = instantiate("Resampled", *sizes, positions.shape[1], *tables, constant(fill))
            members.append(f"using Picker = {picker};")
        case TopK(_, gives_indices):
            members.append(f"static constexpr bool GIVES_INDICES = {int(gives_indices)};")
            function, items, shared = "top_k", shape.pixels, operand.channels
        case DecodeBoxes(anchors, class_scores, scale_xy, squared):
            members += [
                f"static constexpr u32 ANCHORS = {constants.add(anchors)};",
                f"static constexpr auto CLASS_SCORES = ClassScores::{class_scores.upper()};",
                f"static constexpr bool SQUARED = {int(squared)};",
                f"using ScaleXY = {constant(scale_xy)};",
            ]
            boxes, fields = shape.extent
            function, items, shared = "decode_boxes", shape.channels * boxes, fields
        case Gather() | Scatter() | Suppress():
            more, work = describe_indexing(plan, stage.standalone, shape, placement.tensors)
            return members + more, work
        case _:
            function, items, shared = "softmax", shape.pixels, shape.channels
    work = ThreadWork(**vars(shape), function=function, items=items, shared_values=shared)
    return members, work
