"""Describes the steps of kernels/indexing.cuh, and finds the tensors that fp16 would spoil."""

from __future__ import annotations

import math
from collections.abc import Mapping

from popcnn.backends.cuda.codegen.layouts import Place
from popcnn.backends.cuda.codegen.source import constant
from popcnn.backends.cuda.codegen.tiles import Shape, ThreadWork, Work
from popcnn.backends.rounding import divide_up, round_up
from popcnn.graph.graph import Node
from popcnn.graph.operations import Gather, Scatter, Suppress, TopK
from popcnn.plan.stage import Plan, Stage

_LEAST_SPAN, _MOST_SPANS = 1024, 256  # of a scatter: each span reads all its channel's positions
_WHOLE_WARP = 512  # so many shared values make any schedule's team a warp


def describe_indexing(
    plan: Plan, node: Node, shape: Shape, tensors: Mapping[str, Place]
) -> tuple[list[str], Work]:
    """The members of its struct, beside `From` and `put`."""
    later = zip(("Second", "Third"), node.operands[1:], strict=False)
    members = [f"using {role} = {tensors[name]};" for role, name in later]
    items, shared = round_up(shape.channels, 4) * shape.pixels, 1
    if not isinstance(node.operation, Gather):
        members.append(f"using Own = {tensors[node.name]};")
        items, shared = (
            shape.channels,
            max(math.prod(plan.types[node.operands[1]].extent), _WHOLE_WARP),
        )
    match node.operation:
        case Scatter(reduction):
            span = max(divide_up(shape.pixels, _MOST_SPANS), _LEAST_SPAN)
            members.append(f"static constexpr u32 SPAN = {span};")
            members.append(f"static constexpr auto REDUCTION = Reduction::{reduction.upper()};")
            items *= divide_up(shape.pixels, span)
        case Suppress(_, overlap):
            members.append(f"using Overlap = {constant(overlap)};")
    function = type(node.operation).__name__.lower()
    return members, ThreadWork(**vars(shape), function=function, items=items, shared_values=shared)


def find_positions(plan: Plan) -> set[str]:
    """The tensors that hold positions, follow from them or lead to them.

    They stay float32 unless a convolution reads them, since fp16 counts only to 2,048.
    """
    found: set[str] = set()
    for stage in plan.stages:
        operation = stage.standalone and stage.standalone.operation
        ranks = isinstance(operation, TopK) and operation.numbers
        if ranks or isinstance(operation, Suppress | Scatter) or found.intersection(stage.loads):
            found |= _stored(stage)
    leading: set[str] = set()
    for stage in reversed(plan.stages):
        if leading & _stored(stage):
            leading.update(stage.loads)
        if (node := stage.standalone) and isinstance(node.operation, Gather | Scatter):
            leading.update(node.operands[1:])
    return (found | leading) - {stage.conv.source for stage in plan.stages if stage.conv}


def _stored(stage: Stage) -> set[str]:
    return {store.name for store in stage.stores}
