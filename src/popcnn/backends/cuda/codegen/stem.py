"""A stem at a large batch: float filters on pixels and a 3x3 max pool of stride 2, on wgmma.

The general kernel computes each sum 1.6 times, on pixels that were padded to four bytes. Here a
thread walks down two columns of sums. It carries the line that two pooled lines share, and takes
the third column from the quad on its left, so a warp's first quad only serves its second:

    quad        0     1     2    ...    7
    sums       . x   x x   x x         x x
    pooled       '----'                        kernels/stem.cuh runs it.
                       '----'

Filters are [group][step][term][column / 8][word][column][lane], as the instruction reads them. A
word is two fp16 weights, for two bytes of a row of the window, and a row is whole quads of words.
Columns are dealt as in binary.py; of a group of 16, a lane gets four.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from popcnn.backends.cuda.codegen.float_int8 import float_label
from popcnn.backends.cuda.codegen.layouts import Place
from popcnn.backends.cuda.codegen.source import Constants, instantiate, slides
from popcnn.backends.cuda.codegen.table import kernel_of
from popcnn.backends.cuda.codegen.target import Target
from popcnn.backends.rounding import divide_up, pad_last
from popcnn.graph.operations import MaxPool
from popcnn.graph.tensor import FLOAT32, UINT8, Array
from popcnn.plan.convolutions import Convolution
from popcnn.plan.stage import Plan, Stage
from popcnn.plan.summary import KernelChoice

_WARPGROUPS = 2  # a third would spill registers
_WARP_COLUMNS = 7  # pooled
_MOST_STEPS = 12  # that fit the registers
_STEP_VALUES = 16
_SETUP_CYCLES = 3000


@dataclass(frozen=True, eq=False)
class Stem:
    stages: range  # one
    stage: Stage
    conv: Convolution
    target: Target
    threads = 128 * _WARPGROUPS
    headers = ("float_int8", "stem")

    @property
    def on_chip(self) -> Mapping[str, Place]:
        return {}

    @property
    def width(self) -> int:
        return 32 if self.stage.domain.channels <= 32 else 64

    @cached_property
    def products(self) -> int:
        """Matrix instructions for a line of sums."""
        return _steps(self.conv) * _terms(self.target)

    @property
    def shared_bytes(self) -> int:
        return self.products * self.width * 32

    @property
    def _groups(self) -> int:
        return divide_up(self.stage.domain.channels, self.width)

    def emit(self, steps: Sequence[str], tensors: Mapping[str, Place], constants: Constants) -> str:
        sliding = windows(self.conv, tensors, self.width, self.target, constants)
        return instantiate("stem_conv", *steps, sliding, self.threads, self.width // 4)

    def grid(self, batch: int) -> int:
        return self._groups * max(self.target.multiprocessors // self._groups, 1)

    def cycles(self, batch: int) -> float:
        height, width = self.stage.pooled_extent
        lines = divide_up(batch * divide_up(width, _WARP_COLUMNS), 4) * height
        share = divide_up(lines * self._groups, self.grid(batch) * _WARPGROUPS)
        line_cycles = (self.products / 2 + 7) * self.width
        return _SETUP_CYCLES + (2 * share + 2) * _WARPGROUPS * line_cycles

    def choices(self) -> Iterator[KernelChoice]:
        yield KernelChoice(f"wgmma {float_label(self.target)} 64x{self.width}, sliding")


def find_stems(plan: Plan, target: Target) -> Iterator[Stem]:
    for at, stage in enumerate(plan.stages):
        if (conv := stage.conv) and _has_sliding_pool(stage) and can_slide(conv, _MOST_STEPS):
            yield Stem(range(at, at + 1), stage, conv, target)


def _has_sliding_pool(stage: Stage) -> bool:
    pool = stage.pool
    return (
        pool is not None
        and (pool.size, pool.stride, pool.pad_before) == ((3, 3), (2, 2), (1, 1))
        and stage.domain.extent == (2 * stage.pooled_extent[0], 2 * stage.pooled_extent[1])
        and all(isinstance(node.operation, MaxPool) for node in stage.pools)
        and not stage.loads
    )


def can_slide(conv: Convolution, most_steps: int) -> bool:
    window, pixels = conv.window, conv.source_type
    return (
        (kernel_of(conv).staged_as, conv.kernel.weights) == (UINT8, FLOAT32)
        and conv.is_plain
        and window.stride[0] <= window.size[0]
        and pixels.extent[1] * pixels.channels % 2 == window.stride[1] * pixels.channels % 2 == 0
        and _steps(conv) <= most_steps
    )


def windows(
    conv: Convolution, tensors: Mapping[str, Place], width: int, target: Target, into: Constants
) -> str:
    """Packs the filters in groups of `width`, and gives the C++ type that reads their windows."""
    filters = into.add(_pack(_filter_rows(conv), width, _terms(target)))
    axes = slides(conv.window)
    return instantiate("SlidingWindows", tensors[conv.source], *axes, _terms(target), filters)


def _terms(target: Target) -> int:
    return 1 if target.fp16 else 2


def _steps(conv: Convolution) -> int:
    return len(_filter_rows(conv)[0]) // _STEP_VALUES


def _filter_rows(conv: Convolution) -> Array:
    """Each filter as its window's bytes, in whole steps."""
    channels = conv.source_type.channels
    weights = kernel_of(conv).encode(conv)[..., :channels]
    rows = weights.reshape(*weights.shape[:2], -1)
    left = conv.window.pad_before[1] * channels % 2  # a window starts on an even byte
    rows = pad_last(np.pad(rows, [(0, 0), (0, 0), (left, 0)]), 8)
    return pad_last(rows.reshape(len(rows), -1), _STEP_VALUES)


def _pack(rows: Array, width: int, terms: int) -> Array:
    rows = np.pad(rows, [(0, -len(rows) % width), (0, 0)])
    by_lane = rows.reshape(-1, 4, min(width, 32) // 8, 2, rows.shape[1])
    columns = by_lane.swapaxes(1, 2).reshape(rows.shape)
    high = columns.astype(np.float16)
    both = np.stack([high, (columns - high).astype(np.float16)][:terms])
    by_word = both.reshape(terms, -1, width // 8, 8, rows.shape[1] // _STEP_VALUES, 2, 8)
    return by_word.transpose(1, 4, 0, 2, 5, 3, 6)
