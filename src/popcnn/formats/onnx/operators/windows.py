"""The windows of convolutions and pools of any rank, from their attributes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats.onnx.budget import require_table_size
from popcnn.formats.onnx.operators import Call
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.tensor import Array
from popcnn.graph.window import Window


@dataclass(frozen=True)
class Sweep:
    """How a window slides along one axis of `length` values."""

    length: int
    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        return (self.length + self.before + self.after - self.span) // self.stride + 1

    def places(self) -> Array:
        """(count, size): where each tap of each window lies, even in the padding."""
        require_table_size(self.count * self.size)
        starts = np.arange(self.count) * self.stride - self.before
        return starts[:, None] + np.arange(self.size) * self.dilation

    def positions(self) -> Array:
        """The places, with `OUTSIDE` for those in the padding."""
        places = self.places()
        return np.where((places >= 0) & (places < self.length), places, OUTSIDE)


def declared_sweeps(call: Call, sizes: Sequence[int]) -> list[Sweep]:
    """With the attribute `pads`, whatever `auto_pad` says."""
    lengths, rank = call.value(0).shape[2:], len(sizes)
    strides = call.attribute("strides", None) or [1] * rank
    dilations = call.attribute("dilations", None) or [1] * rank
    pads = call.attribute("pads", None) or [0] * 2 * rank
    if not rank == len(lengths) == len(strides) == len(dilations) == len(pads) / 2 > 0:
        raise ModelError(
            f"its window {tuple(sizes)}, strides, dilations and pads do not suit an input of "
            f"shape {call.value(0).shape}"
        )
    if min(*sizes, *strides, *dilations) < 1 or min(pads) < 0:
        raise ModelError("its window, strides and dilations must be positive, and no pad negative")
    rows = zip(lengths, sizes, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [Sweep(*row) for row in rows]


def padding_rule(call: Call) -> str:
    if not call.attribute("auto_pad", ""):
        return "NOTSET"
    return call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def sweeps_of(call: Call, sizes: Sequence[int]) -> list[Sweep]:
    rule, sweeps = padding_rule(call), []
    for sweep in declared_sweeps(call, sizes):
        if rule != "NOTSET":
            last_start = (sweep.length - 1) // sweep.stride * sweep.stride
            total = 0 if rule == "VALID" else max(last_start + sweep.span - sweep.length, 0)
            before = total // 2 if rule == "SAME_UPPER" else total - total // 2
            sweep = replace(sweep, before=before, after=total - before)
        sweeps.append(sweep)
    return sweeps


def require_room(sweeps: Sequence[Sweep]) -> None:
    if min(sweep.count for sweep in sweeps) < 1:
        spans, lengths = zip(*((sweep.span, sweep.length) for sweep in sweeps), strict=True)
        raise ModelError(f"its window {spans} is larger than its input {lengths}. Use a larger one")


def window_of(down: Sweep, across: Sweep) -> Window:
    return Window(
        (down.size, across.size),
        (down.stride, across.stride),
        (down.before, across.before),
        (down.after, across.after),
        (down.dilation, across.dilation),
    )
