"""Depthwise convolutions with float or int8 weights, as kernels/depthwise.cuh runs them.

Filters are [channel / 32][row][word][channel % 32]. A word is a float32, or four columns of int8.
If a row's last word has only one column, that stands in byte `channel % 4`.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from popcnn.backends.cuda.codegen.float_int8 import biased_sums
from popcnn.backends.cuda.codegen.layouts import Place, sliding_window
from popcnn.backends.cuda.codegen.source import Constants, Formula, instantiate
from popcnn.backends.cuda.codegen.tiles import THREADS, Schedule, Shape, Tile, Work
from popcnn.backends.rounding import divide_up, even_share, pad_last
from popcnn.graph.tensor import Array
from popcnn.graph.window import Window
from popcnn.plan.convolutions import Convolution
from popcnn.plan.summary import KernelChoice

_MAX_SIZE = 13  # a thread holds a column of the window in registers
_FILLS_A_GPU = 2**19  # values
_LABELS = {1: "u8", 2: "f16", 4: "f32"}  # by the bytes of a value


def accepts(conv: Convolution) -> bool:
    return conv.is_depthwise and max(conv.window.size) <= _MAX_SIZE


def takes_in_pool(conv: Convolution, pool: Window) -> bool:
    """Under a small pool of stride 1, the loads of neighbouring maxima mostly coincide."""
    return pool.taps <= 4 and conv.window.taps <= 9 and pool.stride == (1, 1)


def describe(
    conv: Convolution, weights: Array, source: Place, shape: Shape, constants: Constants
) -> tuple[str, Work]:
    words = weights[..., 0] if weights.dtype == np.float32 else _in_fours(weights[..., 0])
    taps = pad_last(words.reshape(len(words), -1).T, 32)
    planes = taps.reshape(len(taps), -1, 32).swapaxes(0, 1)
    window = sliding_window(conv, source, constants)
    return instantiate("DepthwiseConv", window, constants.add(planes)), DepthwiseWork(
        **vars(shape),
        value_bytes=shape.target.stored(conv.kernel.input.dtype).itemsize,
        window=conv.window,
        pools_its_source=conv.source_pool is not None,
    )


def _in_fours(filters: Array) -> Array:
    words = np.ascontiguousarray(pad_last(filters, 4)).view(np.uint32).copy()
    if filters.shape[-1] % 4 == 1:
        words[..., -1] <<= np.arange(len(words), dtype=np.uint32)[:, None] % 4 * 8
    return words


def float_sums(conv: Convolution) -> Formula:
    assert conv.bias is not None
    return biased_sums(np.ones_like(conv.bias), conv.bias)


@dataclass(frozen=True, kw_only=True)
class DepthwiseWork(Work):
    suits_single_launch = False

    value_bytes: int
    window: Window
    pools_its_source: bool

    @property
    def filter_words(self) -> int:
        rows, columns = self.window.size
        return rows * (divide_up(columns, 4) if self.value_bytes == 1 else columns)

    def choose_tile(self, schedule: Schedule) -> Tile:
        if schedule is Schedule.SINGLE:
            return DepthwiseTile(self, THREADS, strip=1)
        window = self.window
        overlaps = window.dilation[0] == 1 and window.stride[0] < window.size[0]
        shares_rows = overlaps and self.taps == 1
        shares_most = shares_rows and window.stride[0] == 1 and not self.pools_its_source
        if schedule is Schedule.THROUGHPUT and shares_rows and self.pools_its_source:
            return DepthwiseTile(self, 128, even_share(self.extent[0], 7))
        if schedule is Schedule.THROUGHPUT and shares_rows and self.value_bytes == 1:
            strip = even_share(self.extent[0], 7 if shares_most and window.size[0] <= 5 else 4)
            return DepthwiseTile(self, 128, strip, each=2, blocks_each=4)
        if schedule is Schedule.THROUGHPUT and shares_most:
            return DepthwiseTile(self, 128, even_share(self.extent[0], 4), each=2, blocks_each=4)
        if schedule is Schedule.THROUGHPUT:
            return DepthwiseTile(self, 128, strip=2 if shares_rows else 1)
        if shares_most and self.pixels * self.channels > _FILLS_A_GPU:
            return DepthwiseTile(self, 128, strip=3, blocks_each=4)
        return DepthwiseTile(self, 64, strip=1, blocks_each=8)


@dataclass(frozen=True)
class DepthwiseTile(Tile):
    """A thread takes eight channels of a column of `strip` pixels, and `each` such items."""

    work: DepthwiseWork
    strip: int
    each: int = 1
    blocks_each: int = 1  # for each multiprocessor

    @property
    def shared_bytes(self) -> int:
        return self.work.filter_words * 128

    @property
    def resident_threads(self) -> int:
        return self.threads * self.blocks_each

    def items(self, batch: int) -> int:
        """For one plane of channels."""
        (height, width), lanes = self.work.extent, min(divide_up(self.work.channels, 8), 4)
        return batch * divide_up(height, self.strip) * width * lanes

    def emit(self, step: str) -> str:
        return instantiate("depthwise_conv", step, self.threads, self.strip)

    def grid(self, batch: int) -> int:
        planes = divide_up(self.work.channels, 32)
        return planes * divide_up(self.items(batch), self.threads * self.each)

    def busy_cycles(self, batch: int, blocks: int) -> float:
        work, window = self.work, self.work.window
        loads = ((self.strip - 1) * window.stride[0] + window.size[0]) * window.size[1]
        alone = work.taps * (
            15 * loads + work.filter_words * (8 * self.strip + 4) + 60 * self.strip
        )
        warps = divide_up(self.items(batch) * divide_up(work.channels, 32), 32 * blocks)
        return 600 + 3 * alone + warps * alone / 3

    def choice(self, schedule: Schedule) -> KernelChoice:
        return KernelChoice(f"depthwise {_LABELS[self.work.value_bytes]}")
