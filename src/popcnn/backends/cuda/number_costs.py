"""The tiles for float and int8 filters, and their rough cycles on one multiprocessor."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from popcnn.backends.cuda.target import Path, Target
from popcnn.backends.cuda.tiles import DepthwiseTile, NumberTile
from popcnn.backends.cuda.work import DepthwiseWork, NumberWork
from popcnn.backends.rounding import divide_up, even_share

_REGISTERS = 65536
_CHUNK_BYTES = 2**16


def product_tile(work: NumberWork, target: Target, batch: int, threads: int | None) -> NumberTile:
    """The best tile for a batch; `threads` is given where all steps must have the same."""

    def cycles(tile: NumberTile) -> float:
        return product_cycles(tile, batch, min(tile.grid(batch, target), target.multiprocessors))

    fitting = (tile for tile in candidates(work, target) if threads in (None, tile.threads))
    return min(fitting, key=cycles)


def candidates(work: NumberWork, target: Target) -> Iterator[NumberTile]:
    widths = [w for w in (32, 64, 128) if w == 32 or (w <= work.band and w < 2 * work.channels)]
    shapes = [
        (teams, rows, split, False)
        for teams, rows, split in itertools.product((1, 2, 3, 4, 8, 16), (16, 32), (1, 2, 4, 8))
        if 4 <= teams * split <= 16 and (split <= work.steps)
    ]
    if target.path is Path.WGMMA:
        shapes += [(4 * warpgroups, 16, 1, True) for warpgroups in (1, 2, 3, 4, 6)]
    for width, (teams, rows, split, on_wgmma) in itertools.product(widths, shapes):
        for depth in {even_share(divide_up(work.steps, split), most) for most in (1, 2, 4)}:
            tile = NumberTile(work, width, teams, rows, split, depth, 0, on_wgmma)
            smallest = (width, rows, depth) == (32, 16, 1) and tile.threads <= 256
            if smallest or _registers(tile) <= min(_REGISTERS // tile.threads, 255):
                yield from _with_chunk(tile, target)


def _with_chunk(tile: NumberTile, target: Target) -> Iterator[NumberTile]:
    room, each_pass = target.shared_bytes - tile.scratch_bytes, tile.split * tile.depth
    if tile.passes * each_pass * tile.step_bytes <= room:
        yield replace(tile, chunk=tile.passes * each_pass)
    elif most := min(room // 2, _CHUNK_BYTES) // (each_pass * tile.step_bytes):
        if most > 0:
            yield replace(tile, chunk=even_share(tile.passes, most) * each_pass)


def _registers(tile: NumberTile) -> int:
    work, rows = tile.work, tile.warp_rows // 8
    sums = rows * tile.width // 4 * (2 if work.value_bytes == 4 else 1)
    windows = 2 * rows * tile.depth * 2 * work.value_bytes
    return sums + windows + rows * tile.width * work.held_bytes // 16 + 24 + 6 * rows


def product_cycles(tile: NumberTile, batch: int, blocks: int) -> float:
    work, warps = tile.work, tile.threads // 32
    steps, values = tile.passes * tile.depth, tile.warp_rows * tile.width / 32
    instructions = {1: 1, 2: 2, 4: 6}[work.value_bytes] * steps * values / 4
    tensor = warps * instructions * (1 if tile.on_wgmma else 1.55)
    each_step = (
        tile.warp_rows / 8 * (15 + (80 if work.unit == 1 else 0) + 45 * (work.value_bytes == 4))
    )
    alone = steps * each_step + tile.passes * (30 + values) + 8 * values + 150
    alone += 0 if tile.on_wgmma else 1.5 * instructions
    filter_bytes = work.steps * tile.step_bytes
    loads = (tile.rows * work.steps * 32 * work.value_bytes + tile.streams * filter_bytes) / 40
    serial = max(tile.passes * 500, 2 * alone + 4 * tensor / warps)
    rounds = divide_up(tile.tiles(batch) * tile.groups, blocks) * work.taps
    return 800 + tile.shared_bytes / 100 + rounds * max(tensor, warps * alone / 3, loads, serial)


def depthwise_tile(work: DepthwiseWork, threads: int, for_throughput: bool) -> DepthwiseTile:
    window = work.window
    shares_rows = work.taps == 1 and window.dilation[0] == 1 and window.stride[0] < window.size[0]
    if not (for_throughput and shares_rows):
        return DepthwiseTile(work, threads, 1)
    return DepthwiseTile(
        work, threads, even_share(work.extent[0], 4 if window.stride[0] == 1 else 2)
    )


def depthwise_cycles(tile: DepthwiseTile, batch: int, blocks: int) -> float:
    work, window = tile.work, tile.work.window
    loads = ((tile.strip - 1) * window.stride[0] + window.size[0]) * window.size[1]
    alone = work.taps * (15 * loads + window.taps * (8 * tile.strip + 4) + 60 * tile.strip)
    warps = divide_up(tile.items(batch) * divide_up(work.channels, 32), 32 * blocks)
    return 600 + 3 * alone + warps * alone / 3
