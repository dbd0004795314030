"""Which tensors may share memory, and how much border each needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from popcnn.graph.window import Pair
from popcnn.plan.convolutions import Convolution
from popcnn.plan.stage import Stage

Key = TypeVar("Key", bound=Hashable)


def halo(convs: Iterable[Convolution]) -> tuple[Pair, Pair]:
    """The padding before and after a map that serves all these readers."""
    sides = [(*conv.window.pad_before, *conv.window.pad_after) for conv in convs]
    top, left, bottom, right = map(max, zip((0, 0, 0, 0), *sides, strict=True))
    return (top, left), (bottom, right)


def share_buffers(
    steps: Sequence[Iterable[Key]], layouts: Mapping[Key, Hashable]
) -> dict[Key, int]:
    """A buffer number for each tensor in `layouts`, given the tensors that each step touches.

    Only tensors of equal layouts share, so a halo that was filled once stays as it is.
    """
    touched = [[key for key in dict.fromkeys(step) if key in layouts] for step in steps]
    last_use = {key: index for index, keys in enumerate(touched) for key in keys}
    buffers: dict[Key, int] = {}
    free: defaultdict[Hashable, list[int]] = defaultdict(list)
    count = 0
    for index, keys in enumerate(touched):
        for key in keys:
            if key in buffers:
                continue
            if free[layouts[key]]:
                buffers[key] = free[layouts[key]].pop()
            else:
                buffers[key], count = count, count + 1
        for key in keys:
            if last_use[key] == index:
                free[layouts[key]].append(buffers[key])
    return buffers


def find_overwrites(stages: Sequence[Stage], layouts: Mapping[str, Hashable]) -> dict[str, str]:
    """Tensors that take the place of one that their epilogue is the last to read.

    Each maps to the first of its line. A chain of shortcuts then needs half as much cache.
    """
    last_reader = {name: stage for stage in stages for name in stage.reads}
    overwrites: dict[str, str] = {}
    for stage in stages:
        if stage.conv and not stage.conv.kernel.sums_once:
            continue
        source = stage.conv.source if stage.conv else None
        spent = [n for n in stage.loads if n in layouts and last_reader[n] is stage and n != source]
        for node in stage.epilogue:
            if fitting := [name for name in spent if layouts[name] == layouts.get(node.name)]:
                spent.remove(fitting[0])
                overwrites[node.name] = overwrites.get(fitting[0], fitting[0])
    return overwrites
