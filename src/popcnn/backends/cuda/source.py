"""Assembles one translation unit: the headers, a struct for each step, and the kernels."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources

from popcnn.backends.cuda.steps import Step
from popcnn.backends.cuda.target import Path, Target
from popcnn.backends.cuda.tiles import DepthwiseTile, NumberTile, Tile

HEADERS = (
    "ptx",
    "values",
    "layouts",
    "epilogue",
    "pools",
    "geometry",
    "barriers",
    "warp_sums",
    "warp_product",
    "warpgroup_product",
    "number_windows",
    "number_sums",
    "number_product",
    "depthwise",
    "elementwise",
    "routines",
)
NETWORK_KERNEL = "network"

Numbered = tuple[int, Step, Tile]


def prelude(target: Target, slots: int, headers: Sequence[str]) -> str:
    """The headers are pasted in, so that the source alone keys the cache and a dump compiles."""
    folder = resources.files(__package__) / "kernels"
    settings = f"constexpr int POINTERS = {slots}, PATH_NUMBER = {list(Path).index(target.path)};\n"
    return "\n".join([settings, *((folder / f"{name}.cuh").read_text() for name in headers)])


def step_kernel_name(index: int) -> str:
    return f"step{index}"


def step_kernels(steps: Sequence[Numbered]) -> str:
    return _structs(steps) + "\n".join(
        _kernel(step_kernel_name(i), _resident(tile), ["KernelBoundary barrier;", _run(tile, i)])
        for i, _, tile in steps
    )


def network_kernel(steps: Sequence[Numbered]) -> str:
    runs = "\n  barrier.arrive();\n  ".join(_run(tile, i) for i, _, tile in steps)
    lines = ["GridBarrier barrier(call);", runs, "barrier.wait();"]
    return _structs(steps) + _kernel(NETWORK_KERNEL, steps[0][2].threads, lines)


def _resident(tile: Tile) -> int:
    """The threads among which a multiprocessor's registers must go round."""
    return tile.threads * (tile.blocks_each if isinstance(tile, NumberTile | DepthwiseTile) else 1)


def _structs(steps: Sequence[Numbered]) -> str:
    return "".join(f"\nstruct Step{i} {{\n{step.body}\n}};\n" for i, step, _ in steps)


def _run(tile: Tile, index: int) -> str:
    return f"{tile.spell(f'Step{index}')}(call, barrier);"


def _kernel(name: str, threads: int, lines: Sequence[str]) -> str:
    body = "".join(f"  {line}\n" for line in lines)
    return f"KERNEL({name}, {threads}) {{\n{body}}}\n"
