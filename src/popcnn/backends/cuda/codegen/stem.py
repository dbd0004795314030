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
Columns are dealt as in binary.py.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from popcnn.backends.cuda.codegen.placement import Placement
from popcnn.backends.cuda.codegen.source import Constants, instantiate, slides
from popcnn.backends.cuda.codegen.table import kernel_of
from popcnn.backends.cuda.codegen.target import Path, Target
from popcnn.backends.rounding import divide_up, pad_last
from popcnn.graph.operations import MaxPool
from popcnn.graph.tensor import FLOAT32, UINT8, Array
from popcnn.plan.stage import Plan, Stage
from popcnn.plan.summary import KernelChoice

_WARPGROUPS = 2  # a third would spill registers
_WARP_COLUMNS = 7  # pooled
_MOST_STEPS = 12  # that fit the registers
_SETUP_CYCLES = 3000


@dataclass(frozen=True, eq=False)
class Stem:
    stages: range  # one
    stage: Stage
    target: Target
    windows: str  # their C++ type
    width: int
    products: int  # matrix instructions for a line of sums
    threads = 128 * _WARPGROUPS
    headers = ("float_int8", "stem")

    @property
    def shared_bytes(self) -> int:
        return self.products * self.width * 32

    @property
    def _groups(self) -> int:
        return divide_up(self.stage.domain.channels, self.width)

    def emit(self, steps: Sequence[str]) -> str:
        return instantiate("stem_conv", *steps, self.windows, self.threads, self.width // 4)

    def grid(self, batch: int) -> int:
        return self._groups * max(self.target.multiprocessors // self._groups, 1)

    def cycles(self, batch: int) -> float:
        height, width = self.stage.pooled_extent
        lines = divide_up(batch * divide_up(width, _WARP_COLUMNS), 4) * height
        share = divide_up(lines * self._groups, self.grid(batch) * _WARPGROUPS)
        line_cycles = (self.products / 2 + 7) * self.width
        return _SETUP_CYCLES + (2 * share + 2) * _WARPGROUPS * line_cycles

    def choices(self) -> Iterator[KernelChoice]:
        yield KernelChoice(
            f"wgmma {'f16' if self.target.fp16 else 'f16x2'} 64x{self.width}, sliding"
        )


def find_stems(
    plan: Plan, placement: Placement, constants: Constants, target: Target
) -> Iterator[Stem]:
    for at, stage in enumerate(plan.stages):
        if target.path is not Path.WGMMA or not (conv := stage.conv) or not _is_stem(stage):
            continue
        channels, width = conv.source_type.channels, 32 if stage.domain.channels <= 32 else 64
        weights = kernel_of(conv).encode(conv)[..., :channels]
        rows = weights.reshape(*weights.shape[:2], -1)
        left = conv.window.pad_before[1] * channels % 2  # a window starts on an even byte
        rows = pad_last(np.pad(rows, [(0, -len(rows) % width), (0, 0), (left, 0)]), 8)
        filters = _pack(pad_last(rows.reshape(len(rows), -1), 16), width, 1 if target.fp16 else 2)
        _, steps, terms, *_ = filters.shape
        if steps <= _MOST_STEPS:
            pixels, axes = placement.tensors[conv.source], slides(conv.window)
            windows = instantiate("SlidingWindows", pixels, *axes, terms, constants.add(filters))
            yield Stem(range(at, at + 1), stage, target, windows, width, steps * terms)


def _is_stem(stage: Stage) -> bool:
    conv, pool = stage.conv, stage.pool
    if not (conv and pool and (kernel_of(conv).staged_as, conv.kernel.weights) == (UINT8, FLOAT32)):
        return False
    window, pixels = conv.window, conv.source_type
    return (
        (pool.size, pool.stride, pool.pad_before) == ((3, 3), (2, 2), (1, 1))
        and stage.domain.extent == (2 * stage.pooled_extent[0], 2 * stage.pooled_extent[1])
        and all(isinstance(node.operation, MaxPool) for node in stage.pools)
        and not stage.loads
        and conv.is_plain
        and window.stride[0] <= window.size[0]
        and pixels.extent[1] * pixels.channels % 2 == window.stride[1] * pixels.channels % 2 == 0
    )


def _pack(rows: Array, width: int, terms: int) -> Array:
    columns = rows.reshape(-1, 4, 4, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
    high = columns.astype(np.float16)
    both = np.stack([high, (columns - high).astype(np.float16)][:terms])
    by_word = both.reshape(terms, -1, width // 8, 8, rows.shape[1] // 16, 2, 8)
    return by_word.transpose(1, 4, 0, 2, 5, 3, 6)
