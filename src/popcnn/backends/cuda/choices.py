"""What the summary says of a stage's kernel."""

from __future__ import annotations

from popcnn.backends.cuda.target import Path, Target
from popcnn.backends.cuda.tiles import DepthwiseTile, NumberTile, ThreadTile, Tile, WarpgroupTile
from popcnn.graph.tensor import BINARY, FLOAT32, UINT8
from popcnn.plan.summary import KernelChoice

_OPERANDS = {BINARY: "b1", UINT8: "u8", FLOAT32: "bf16x3"}
_STORED = {1: "u8", 2: "f16", 4: "f32"}
_NUMBERS = {1: "u8", 2: "f16", 4: "f16x2"}


def describe(tile: Tile, target: Target, small_tiles_forced: bool) -> KernelChoice:
    if isinstance(tile, ThreadTile):
        return KernelChoice(tile.work.function)
    if isinstance(tile, DepthwiseTile):
        return KernelChoice(f"depthwise {_STORED[tile.work.value_bytes]}")
    if isinstance(tile, NumberTile):
        instruction = f"{'wgmma' if tile.on_wgmma else 'mma'} {_NUMBERS[tile.work.slices]}"
        zeros = 1 - tile.work.useful_share
        reason = f"its groups are narrower than a tile: {zeros:.0%} of its work is on zeros"
        reason = reason if zeros > 0.3 else ""
        if target.path is Path.POPC:
            reason = "without tensor cores, matrix instructions are slow"
        return KernelChoice(f"{instruction} {tile.rows}x{tile.width}", reason)
    kind = tile.work.operand
    if isinstance(tile, WarpgroupTile):
        return KernelChoice(f"wgmma {_OPERANDS[kind]} 64x{tile.width}")
    shape = f"{_OPERANDS[kind]} {tile.rows}x{tile.width}"
    if target.path is Path.POPC:
        return KernelChoice(f"popc {shape}", "this path has no tensor cores")
    if kind == FLOAT32 and (target.path is Path.XOR or target.capability < 80):
        return KernelChoice(f"fma {shape}", "Turing's tensor cores lack bfloat16")
    instruction = target.path.value if kind == BINARY and target.path != Path.WGMMA else "mma"
    reason = ""
    if small_tiles_forced:
        reason = "POPCNN_CUDA_SCHEDULE asks for small tiles"
    elif target.path is Path.WGMMA:
        reason = "not on wgmma: its filters exceed shared memory, or its epilogue the registers"
    return KernelChoice(f"{instruction} {shape}", reason)
