"""Describes a stage that is a routine to kernels/routines.cuh."""

from __future__ import annotations

import math
from dataclasses import asdict

from popcnn.backends.cuda.constants import Constants, constant
from popcnn.backends.cuda.layouts import instantiate
from popcnn.backends.cuda.placement import Placement
from popcnn.backends.cuda.work import ThreadWork, Work
from popcnn.backends.rounding import round_up
from popcnn.graph.operations import DecodeBoxes, Rearrange, Resample, TopK
from popcnn.graph.tensor import TensorType
from popcnn.plan.stage import Stage


def describe_routine(
    stage: Stage, operand: TensorType, work: Work, placement: Placement, constants: Constants
) -> tuple[list[str], ThreadWork]:
    """The lines of its struct, and its work."""
    assert stage.standalone is not None
    puts = (f"{placement.spell_destination(s)}::put(call, at, value);" for s in stage.stores)
    lines = [
        f"  using From = {placement.tensors[stage.standalone.operands[0]]};",
        "  template <class Number>",
        f"  static INLINE void put(const Call& call, Site at, Number value) {{ {' '.join(puts)} }}",
    ]
    function, items, shared = "rearrange", round_up(work.channels, 4) * work.pixels, 1
    match stage.standalone.operation:
        case Rearrange(_, lengths, strides, offset):
            runs = (instantiate("Run", *axis) for axis in zip(lengths, strides, strict=True))
            lines.append(f"  using Picker = {instantiate('Rearranged', offset, *[*runs][::-1])};")
        case Resample(axis, positions, weights, fill):
            shape = (operand.shape[axis], len(positions), math.prod(operand.shape[axis + 1 :]))
            tables = constants.add(positions), 0 if weights is None else constants.add(weights)
            picker = instantiate("Resampled", *shape, positions.shape[1], *tables, constant(fill))
            lines.append(f"  using Picker = {picker};")
        case TopK(_, numbers):
            lines.append(f"  static constexpr bool NUMBERS = {int(numbers)};")
            function, items, shared = "top_k", work.pixels, operand.channels
        case DecodeBoxes(anchors, class_scores, scale_xy, squared):
            lines += [
                f"  static constexpr u32 ANCHORS = {constants.add(anchors)};",
                f"  static constexpr auto CLASS_SCORES = ClassScores::{class_scores.upper()};",
                f"  static constexpr bool SQUARED = {int(squared)};",
                f"  using ScaleXY = {constant(scale_xy)};",
            ]
            function, items, shared = "decode_boxes", work.channels * work.extent[0], work.extent[1]
        case _:
            function, items, shared = "softmax", work.pixels, work.channels
    return lines, ThreadWork(**asdict(work), function=function, items=items, shared_values=shared)
