"""Chooses tiles when a plan is compiled, and among them when a batch arrives.

Times are rough cycles of one multiprocessor. Only their order matters.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from popcnn.backends.cuda import number_costs
from popcnn.backends.cuda.target import MEMORY_BYTES_PER_CYCLE, REGISTERS, Path, Target
from popcnn.backends.cuda.tiles import (
    DepthwiseTile,
    NumberTile,
    ThreadTile,
    Tile,
    WarpgroupTile,
    WarpTile,
)
from popcnn.backends.cuda.work import SignWork, ThreadWork
from popcnn.backends.rounding import divide_up, even_share
from popcnn.graph.tensor import UINT8

_LOAD_LATENCY = 500
_WARPGROUP_SETUP = 1700
_CACHE_BYTES_PER_CYCLE = 40  # from L2 to one multiprocessor
# What parts one step from the next, as measured on an H100.
_GRID_BARRIER = 2000
_OVERLAPPED_KERNELS = 1300
_SEPARATE_KERNELS = 3000


def throughput_tile(work: SignWork, target: Target) -> Tile:
    return _warpgroup_tile(work, target) or _wide_warp_tile(work)


def latency_tile(work: SignWork, target: Target, threads: int) -> WarpTile:
    """The smallest tile, with a long window shared among warps that would otherwise idle."""
    candidates = [
        WarpTile(work, threads, 16, 32, split, even_share(divide_up(work.blocks, split), 3))
        for split in (1, 2, 4, 8)
        if split <= work.blocks
    ]
    return min(candidates, key=lambda tile: _warp_cycles(tile, 1, target.multiprocessors))


def thread_tile(work: ThreadWork, threads: int, for_throughput: bool) -> ThreadTile:
    """A team is as large as leaves each member a few values, or the GPU enough threads."""
    each_member = 16 if for_throughput and work.items >= 4096 else 9 if work.taps > 1 else 2
    team = min(2 ** (divide_up(work.shared_values, each_member) - 1).bit_length(), 32)
    return ThreadTile(work, threads, 4 if for_throughput and work.shared_values == 1 else 1, team)


def kernel_cycles(tile: Tile, batch: int, target: Target) -> float:
    boundary = _OVERLAPPED_KERNELS if target.overlaps_kernels else _SEPARATE_KERNELS
    blocks = min(tile.grid(batch, target), target.multiprocessors)
    return boundary + _cycles(tile, batch, blocks)


def single_launch_cycles(tile: Tile, batch: int, target: Target) -> float:
    return _GRID_BARRIER + _cycles(tile, batch, target.multiprocessors)


def _warpgroup_tile(work: SignWork, target: Target) -> WarpgroupTile | None:
    if target.path is not Path.WGMMA:
        return None
    candidates = []
    # Over a very long window, the compiler runs out of registers for the deeper batches of loads.
    depths = (5, 3, 2) if work.blocks <= 10 else (3, 2)
    for width, most in itertools.product((128, 64, 32), depths):
        tile = WarpgroupTile(work, width, 1, even_share(work.blocks, most))
        # Windows and tables take turns in the same registers; addresses take about 32.
        passing = max(8 * tile.depth, width * work.table_bytes // 16)
        registers = tile.columns // 2 + passing + width * work.held_bytes // 8 + 32
        registers += work.steps if work.operand == UINT8 else 0  # each lane's offsets
        most_that_pay = 4 if work.held_bytes else 6 if work.blocks == 1 else 5
        warpgroups = min(REGISTERS // 128 // registers, most_that_pay)
        if warpgroups >= 3 and width <= work.band and tile.shared_bytes <= target.shared_bytes:
            candidates.append(replace(tile, warpgroups=warpgroups))

    def busy(tile: WarpgroupTile) -> float:
        return tile.groups * _issue_cycles(tile) * work.pixels * work.taps / 64

    # A stage that waits on memory gains more from many warps than from a wide tile.
    memory = work.traffic_bytes / MEMORY_BYTES_PER_CYCLE
    if waiting := [tile for tile in candidates if tile.width > 32 and 1.5 * busy(tile) < memory]:
        best = max(waiting, key=lambda tile: tile.warpgroups)
        # Four-byte shortcuts fill the memory system with two warpgroups; more only disorder it.
        floods = work.held_bytes == 4 and work.taps == 1 and 2.5 * busy(best) < memory
        return replace(best, warpgroups=2) if floods else best
    return min(candidates, key=busy, default=None)


def _wide_warp_tile(work: SignWork) -> WarpTile:
    width = 32 if min(work.channels, work.band) <= 32 or work.held_bytes > 4 else 64
    depth = min(work.blocks, 2)
    return WarpTile(work, 384 if depth == 1 else 256, rows=32, width=width, split=1, depth=depth)


def _cycles(tile: Tile, batch: int, blocks: int) -> float:
    memory = batch * tile.work.traffic_bytes / blocks / MEMORY_BYTES_PER_CYCLE
    match tile:
        case WarpgroupTile():
            tiles = divide_up(tile.tiles(batch) * tile.groups, blocks) * tile.work.taps
            alone = divide_up(tile.work.blocks, tile.depth) * _LOAD_LATENCY + _issue_cycles(tile)
            busy = max(tiles * _issue_cycles(tile), divide_up(tiles, tile.warpgroups) * alone)
            return _WARPGROUP_SETUP + tile.shared_bytes / _CACHE_BYTES_PER_CYCLE + max(busy, memory)
        case WarpTile():
            return max(_warp_cycles(tile, batch, blocks), memory)
        case NumberTile():
            return max(number_costs.product_cycles(tile, batch, blocks), memory)
        case DepthwiseTile():
            return max(number_costs.depthwise_cycles(tile, batch, blocks), memory)
        case ThreadTile():
            items = divide_up(batch * tile.work.items * tile.team, blocks * tile.threads)
            rounds = divide_up(tile.work.shared_values, tile.team)
            return max(rounds * (_LOAD_LATENCY + 100 * max(items, tile.each)), memory)


def _issue_cycles(tile: WarpgroupTile) -> float:
    """For one tile, when other warpgroups hide its waits: its product, epilogue and addresses."""
    return tile.work.steps * max(tile.columns / 2, 40) + 1.5 * tile.width + 100


def _warp_cycles(tile: WarpTile, batch: int, blocks: int) -> float:
    work = tile.work
    tasks = divide_up(tile.tasks(batch), blocks)
    passes = divide_up(divide_up(work.blocks, tile.split), tile.depth)
    alone = passes * _LOAD_LATENCY + 300 + (100 + 20 * tile.split if tile.split > 1 else 0)
    loads = work.blocks * (tile.rows + tile.width)  # 64 bytes each, at 64 bytes a cycle
    issue = (100 * tile.split + tile.rows * tile.width / 4) / 2
    return work.taps * (divide_up(tasks, tile.teams) * alone + tasks * (loads + issue))
