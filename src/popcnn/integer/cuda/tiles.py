"""How a kernel's work is dealt to blocks. kernels/tiles.cuh and products.cuh draw the layouts."""

from __future__ import annotations

import math
from dataclasses import dataclass

from popcnn.backends.rounding import divide_up, round_up
from popcnn.integer.numbers import MAX_TERMS
from popcnn.integer.program.kernel import Kernel, Product, padded

THREADS = 256
WARPS = THREADS // 32
_MOST_ELEMENTS = 32  # of a thread
_LONG_KERNEL = 100  # instructions for each element, past which a thread has one row
_BLOCK_COST = 6  # of starting a block and of its totals, in elements of each thread
_WEIGHT_BLOCKS = 1  # on each multiprocessor: the other product of its phase needs room too


@dataclass(frozen=True)
class Tile:
    width: int
    rows: int
    blocks: int


@dataclass(frozen=True)
class WeightTile:
    tall: int
    wide: int
    share: int
    blocks: int

    @property
    def shared_bytes(self) -> int:
        return 4 * (16 * self.tall * self.wide) * 33


def choose_tile(kernel: Kernel, multiprocessors: int) -> Tile:
    """The one that leaves the busiest multiprocessor the least work."""
    is_long = sum(not each.is_uniform for each in kernel.instructions) > _LONG_KERNEL
    width = 4 if kernel.channels % 32 or is_long else 8
    least = 2 if kernel.product else 1  # a tensor core has 16 pixels
    tiles = [
        Tile(
            width, rows, divide_up(kernel.pixels, WARPS * 8 * rows) * kernel.channels // (4 * width)
        )
        for rows in range(least, (least if is_long else _MOST_ELEMENTS // width) + 1, least)
    ]
    return min(
        tiles,
        key=lambda tile: (
            divide_up(tile.blocks, multiprocessors) * (tile.rows * width + _BLOCK_COST)
        ),
    )


def choose_weight_tile(product: Product, multiprocessors: int) -> WeightTile:
    filters = padded(product.out_channels)
    groups = divide_up(math.prod(product.window) * padded(product.in_channels), 32)
    tall, wide = (1, 4 if groups > 2 else 2) if filters % 32 else (2, 2 if groups > 1 else 1)
    tiles = filters // (16 * tall) * divide_up(groups, wide)
    pixels = product.images * math.prod(product.output_size)
    shares = max(_WEIGHT_BLOCKS * multiprocessors // tiles, 1)
    share = min(round_up(divide_up(pixels, shares), THREADS), MAX_TERMS // THREADS * THREADS)
    return WeightTile(tall, wide, share, tiles * divide_up(pixels, share))
