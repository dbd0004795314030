"""Chooses tiles when a plan is compiled, and among them when a batch arrives.

Times are rough cycles of one multiprocessor. Only their order matters.
"""

from __future__ import annotations

from dataclasses import dataclass

from popcnn.backends.cuda.target import Path, Target
from popcnn.backends.cuda.tiles import ThreadTile, Tile, WarpgroupTile, WarpTile, Work, divide_up
from popcnn.graph.tensor import Kind

_REGISTERS = 65536
_LOAD_LATENCY = 600
_KERNEL_BOUNDARY = 3000
_GRID_BARRIER = 2000
_CLUSTER_BARRIER = 800
_CACHE_BYTES_PER_CYCLE = 40  # from L2 to one multiprocessor
_MEMORY_BYTES_PER_CYCLE = 11  # one multiprocessor's share


@dataclass(frozen=True)
class Team:
    """The blocks that run a whole network in one launch."""

    blocks: int
    threads: int
    is_cluster: bool


def teams(target: Target) -> list[Team]:
    return [Team(target.multiprocessors, 512, is_cluster=False)]


def product_tiles(work: Work, target: Target) -> list[Tile]:
    """The tiles for a stage that runs as its own kernel."""
    tiles: list[Tile] = [_warpgroup_tile(work, target) or _wide_warp_tile(work)]
    if (
        work.blocks >= 8 and work.pixels < 16
    ):  # too few rows to fill the GPU, unless a batch is huge
        split = min(8, 2 ** (work.blocks // 3).bit_length() // 2)
        tiles.append(WarpTile(work, 256, rows=32, width=64, split=split, depth=2))
    return tiles


def latency_tile(work: Work, team: Team) -> WarpTile:
    """The smallest tile, with a long window shared among warps that would otherwise idle."""
    candidates = []
    for split in (1, 2, 4, 8, 16):
        rounds = divide_up(work.blocks, split)
        depth = divide_up(rounds, divide_up(rounds, 3))
        if split <= min(work.blocks, team.threads // 32):
            candidates.append(WarpTile(work, team.threads, 16, 32, split, depth))
    return min(candidates, key=lambda tile: _warp_cycles(tile, 1, team.blocks))


def kernel_cycles(tile: Tile, batch: int, target: Target) -> float:
    return _KERNEL_BOUNDARY + _cycles(tile, batch, tile.grid(batch, target))


def single_launch_cycles(tiles: list[Tile], batch: int, team: Team) -> float:
    barrier = _CLUSTER_BARRIER if team.is_cluster else _GRID_BARRIER
    return sum(barrier + _cycles(tile, batch, team.blocks) for tile in tiles)


def _warpgroup_tile(work: Work, target: Target) -> WarpgroupTile | None:
    if target.path is not Path.WGMMA:
        return None
    depth = divide_up(work.blocks, divide_up(work.blocks, 3))
    candidates = []
    for width in (128, 64, 32):
        columns = width + (16 if work.operand is Kind.BITS else 0)
        registers = columns // 2 + 8 * depth + width * work.held_bytes // 8 + 32
        warpgroups = min(_REGISTERS // 128 // registers, 6)
        tile = WarpgroupTile(work, width, warpgroups, depth)
        if warpgroups >= 3 and tile.shared_bytes <= target.shared_bytes:
            candidates.append(tile)
    return min(candidates, key=lambda tile: tile.groups * _issue_cycles(tile), default=None)


def _wide_warp_tile(work: Work) -> WarpTile:
    width = 32 if work.channels <= 32 or work.held_bytes > 4 else 64
    return WarpTile(work, 384, rows=32, width=width, split=1, depth=1)


def _cycles(tile: Tile, batch: int, blocks: int) -> float:
    memory = batch * tile.work.traffic_bytes / blocks / _MEMORY_BYTES_PER_CYCLE
    match tile:
        case WarpgroupTile():
            tiles = divide_up(tile.tiles(batch) * tile.groups, blocks) * tile.work.taps
            alone = divide_up(tile.work.blocks, tile.depth) * _LOAD_LATENCY + _issue_cycles(tile)
            busy = max(tiles * _issue_cycles(tile), divide_up(tiles, tile.warpgroups) * alone)
            return _LOAD_LATENCY + tile.shared_bytes / _CACHE_BYTES_PER_CYCLE + max(busy, memory)
        case WarpTile():
            return max(_warp_cycles(tile, batch, blocks), memory)
        case ThreadTile():
            rounds = divide_up(batch * tile.items, blocks * tile.threads * tile.each)
            return max(rounds * tile.work.taps * _LOAD_LATENCY, memory)


def _issue_cycles(tile: WarpgroupTile) -> float:
    """For one tile, when other warpgroups hide its waits: its product, epilogue and addresses."""
    return tile.work.steps * max(tile.columns / 2, 40) + 1.5 * tile.width + 100


def _warp_cycles(tile: WarpTile, batch: int, blocks: int) -> float:
    work = tile.work
    tasks = divide_up(tile.tasks(batch), blocks)
    passes = divide_up(divide_up(work.blocks, tile.split), tile.depth)
    alone = passes * _LOAD_LATENCY + 300 + (100 + 20 * tile.split if tile.split > 1 else 0)
    loads = work.blocks * (tile.rows + tile.width) * 64 / 64
    issue = (100 * tile.split + tile.rows * tile.width / 4) / 2
    return work.taps * (divide_up(tasks, tile.teams) * alone + tasks * (loads + issue))
