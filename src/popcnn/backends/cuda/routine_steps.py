"""Describes a rearrangement, a softmax or a decoding of boxes to kernels/routines.cuh."""

from __future__ import annotations

from dataclasses import asdict

from popcnn.backends.cuda.constants import Constants, constant
from popcnn.backends.cuda.layouts import instantiate
from popcnn.backends.cuda.placement import Placement
from popcnn.backends.cuda.work import ThreadWork, Work
from popcnn.backends.rounding import round_up
from popcnn.graph.operations import DecodeBoxes, Rearrange
from popcnn.plan.stage import Stage


def describe_routine(
    stage: Stage, work: Work, placement: Placement, constants: Constants
) -> tuple[list[str], ThreadWork]:
    """The lines of its struct, and its work."""
    assert stage.routine is not None
    puts = (f"{placement.spell_destination(s)}::put(call, at, value);" for s in stage.stores)
    lines = [
        f"  using From = {placement.tensors[stage.routine.operands[0]]};",
        "  template <class Number>",
        f"  static INLINE void put(const Call& call, Site at, Number value) {{ {' '.join(puts)} }}",
    ]
    match stage.routine.operation:
        case Rearrange(_, lengths, strides, offset):
            axes = zip(lengths[::-1], strides[::-1], strict=True)
            runs = ", ".join(f"{instantiate('Run', *axis)}()" for axis in axes)
            source = f"{offset} + source_number(number, {runs})"
            lines.append(f"  static INLINE u32 source_of(u32 number) {{ return {source}; }}")
            function, items, shared = "rearrange", round_up(work.channels, 4) * work.pixels, 1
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
