"""The tiles for float and int8 filters, and their rough cycles on one multiprocessor."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from popcnn.backends.cuda.target import REGISTERS, Path, Target
from popcnn.backends.cuda.tiles import DepthwiseTile, NumberTile
from popcnn.backends.cuda.work import DepthwiseWork, NumberWork
from popcnn.backends.rounding import divide_up, even_share

_CHUNK_BYTES = 2**16
_FILLS_A_GPU = 2**19  # values


def product_tile(work: NumberWork, target: Target, batch: int, threads: int | None) -> NumberTile:
    """The best tile for a batch; `threads` is given where all steps must have the same."""

    def cycles(tile: NumberTile) -> float:
        return product_cycles(tile, batch, min(tile.grid(batch, target), target.multiprocessors))

    fitting = (tile for tile in candidates(work, target) if threads in (None, tile.threads))
    return min(fitting, key=cycles)


def candidates(work: NumberWork, target: Target) -> Iterator[NumberTile]:
    widths = [w for w in (32, 64, 128) if w == 32 or (w <= work.band and w < 2 * work.channels)]
    depths = (1, 2, 4, 8) if work.unit < 8 else (1, 2, 4)
    shapes = [
        (teams, rows, split, False)
        for teams, rows, split in itertools.product((1, 2, 3, 4, 8, 16), (16, 32), (1, 2, 4, 8))
        if 4 <= teams * split <= 16
        and split <= work.steps
        and not (work.shares_columns and rows > 16)
    ]
    if target.path is Path.WGMMA:
        shapes += [(4 * warpgroups, 16, 1, True) for warpgroups in (1, 2, 3, 4, 6)]
        shapes += [(4, 16, split, True) for split in (2, 3, 4) if split <= work.steps]
    for width, (teams, rows, split, on_wgmma) in itertools.product(widths, shapes):
        for depth in {even_share(divide_up(work.steps, split), most) for most in depths}:
            tile = NumberTile(work, width, teams, rows, split, depth, 0, on_wgmma)
            smallest = (width, rows, depth) == (32, 16, 1) and tile.threads <= 256
            if smallest or _registers(tile) <= min(REGISTERS // tile.threads, 255):
                yield from _with_chunk(tile, target)


def _with_chunk(tile: NumberTile, target: Target) -> Iterator[NumberTile]:
    room, each_pass = target.shared_bytes - tile.scratch_bytes, tile.split * tile.depth
    if tile.passes * each_pass * tile.step_bytes <= room:
        yield replace(tile, chunk=tile.passes * each_pass)
    elif (most := min(room // 2, _CHUNK_BYTES) // (each_pass * tile.step_bytes)) > 0:
        yield replace(tile, chunk=even_share(tile.passes, most) * each_pass)


def _registers(tile: NumberTile) -> int:
    work, rows = tile.work, tile.warp_rows // 8
    sums = rows * tile.width // 4 * (2 if work.value_bytes == 4 else 1)
    windows = (
        rows * tile.depth * 2 * (work.value_bytes + max(work.value_bytes, min(work.slices, 2)))
    )
    windows += 2 * tile.depth if work.unit == 4 else 0  # each lane's offsets
    return sums + windows + rows * tile.width * work.held_bytes // 16 + 24 + 6 * rows


def product_cycles(tile: NumberTile, batch: int, blocks: int) -> float:
    """The constants were fitted to the times of some 1,500 tiles on an H100."""
    work, warps, splits_floats = tile.work, tile.threads // 32, tile.work.value_bytes == 4
    steps, sums = tile.passes * tile.depth, tile.warp_rows * tile.width / 32
    # Of one warp, for one tile: products of 16 rows by 8 channels, then other instructions.
    products = work.instructions * steps * sums / 4
    each_gather = 20 + (15 if work.unit == 1 else 0) + (60 if splits_floats else 0)
    others = steps * tile.warp_rows / 8 * each_gather + 19 * sums + 45
    others += tile.passes * (35 + (2.5 * sums if splits_floats else 0))
    others += 0 if tile.on_wgmma else products / 2
    tensor = products * (1 if tile.on_wgmma else 1.55)
    streamed = 2 * work.steps * tile.step_bytes if tile.streams else 0
    loads = (tile.rows * work.steps * 32 * work.value_bytes + streamed) / 40
    alone = 570 * tile.passes + 0.85 * others + 4 * tensor + 20 * (tile.split - 1)
    rounds = divide_up(tile.tiles(batch) * tile.groups, blocks) * work.taps
    busy = rounds * _overlapped(warps * tensor, warps * others / 3.7, loads, alone)
    memory = batch * work.traffic_bytes / blocks / 16 if batch > 1 else 0
    # A block that leaves room for the previous kernel's fetches its filters while that one runs.
    starts_early = rounds == work.taps and _registers(tile) * tile.threads <= REGISTERS * 2 // 3
    filters = tile.chunk * tile.step_bytes / (150 if starts_early else 50)
    return 400 + filters + _overlapped(busy, memory)


def _overlapped(*cycles: float) -> float:
    """A little more than the longest: they never overlap perfectly."""
    return float(sum(each**3 for each in cycles) ** (1 / 3))


def depthwise_tile(work: DepthwiseWork, threads: int | None, throughput: bool) -> DepthwiseTile:
    """`threads` is given where all steps must have the same."""
    window, height = work.window, work.extent[0]
    shares_rows = work.taps == 1 and not work.pools_its_source
    shares_rows = shares_rows and window.dilation[0] == 1 and window.stride[0] < window.size[0]
    if threads:
        return DepthwiseTile(work, threads, strip=1)
    if throughput and shares_rows and window.stride[0] == 1:
        return DepthwiseTile(work, 128, even_share(height, 4), each=2, blocks_each=4)
    if throughput:
        return DepthwiseTile(work, 128, 2 if shares_rows else 1)
    if shares_rows and window.stride[0] == 1 and work.pixels * work.channels > _FILLS_A_GPU:
        return DepthwiseTile(work, 128, strip=3, blocks_each=4)
    return DepthwiseTile(work, 64, strip=1, blocks_each=8)


def depthwise_cycles(tile: DepthwiseTile, batch: int, blocks: int) -> float:
    work, window = tile.work, tile.work.window
    loads = ((tile.strip - 1) * window.stride[0] + window.size[0]) * window.size[1]
    alone = work.taps * (15 * loads + window.taps * (8 * tile.strip + 4) + 60 * tile.strip)
    warps = divide_up(tile.items(batch) * divide_up(work.channels, 32), 32 * blocks)
    return 600 + 3 * alone + warps * alone / 3
