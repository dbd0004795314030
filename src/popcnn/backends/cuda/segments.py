"""Runs of stages that take a large batch a few images at a time, so that their maps stay in L2.

    images 0-31     stem -> block -> block --.
    images 32-63    stem -> block -> block --+--> the later stages, on the whole batch
                    '------ a segment -----'

Times are cycles of one multiprocessor for one image, with an H100's constants.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from popcnn.backends.cuda.target import MEMORY_BYTES_PER_CYCLE, Target
from popcnn.graph.tensor import BINARY, FLOAT32, UINT8
from popcnn.plan.stage import Stage

Key = str | Stage  # a tensor, or the staged copy that a stage reads

_USABLE_SHARE = 0.75  # of the cache
_SAVED_SHARE = 0.45  # of the time that bytes take, when they come from the cache
_LAUNCH_CYCLES = 11_000  # that a stage loses on every multiprocessor, as it starts and as it ends
_MACS_PER_CYCLE = {BINARY: 12_000, UINT8: 2000, FLOAT32: 300}
_FEW_CHANNELS = 8  # a product on fewer gathers its windows in small pieces
_VALUES_PER_CYCLE = 8  # through an epilogue
_MOST_STAGES = 32


@dataclass(frozen=True)
class Segment:
    stages: range
    images: int  # at a time


@dataclass(frozen=True)
class Traffic:
    """The bytes of one image that a stage moves, by the buffer that holds them."""

    reads: Mapping[Key, int]
    writes: Mapping[Key, int]


def find_segments(
    stages: Sequence[Stage], traffic: Sequence[Traffic], target: Target
) -> list[Segment]:
    """The segments that save the most time together."""
    best: list[tuple[float, list[Segment]]] = [(0, [])]
    for stop in range(1, len(stages) + 1):
        options, footprint = [best[-1]], 1
        for start in reversed(range(max(stop - _MOST_STAGES, 0), stop)):
            held = {**traffic[start].reads, **traffic[start].writes}
            footprint = max(footprint, sum(held.values()))
            if not (images := int(target.cache_bytes * _USABLE_SHARE / footprint)):
                break
            saved = _saved_cycles(stages[start:stop], traffic[start:stop])
            saved -= (stop - start) * _LAUNCH_CYCLES * target.multiprocessors / images
            earlier, segments = best[start]
            options.append((earlier + saved, [*segments, Segment(range(start, stop), images)]))
        best.append(max(options, key=lambda option: option[0]))
    return best[-1][1]


def _saved_cycles(stages: Sequence[Stage], traffic: Sequence[Traffic]) -> float:
    """What one stage writes and another reads is cached, and helps a stage that waits for it."""
    last_read = {key: at for at, each in enumerate(traffic) for key in each.reads}
    written: set[Key] = set()
    saved = 0.0
    for at, (stage, each) in enumerate(zip(stages, traffic, strict=True)):
        cached = sum(size for key, size in each.reads.items() if key in written)
        cached += sum(size for key, size in each.writes.items() if last_read.get(key, 0) > at)
        memory = (sum(each.reads.values()) + sum(each.writes.values())) / MEMORY_BYTES_PER_CYCLE
        saved += max(
            min(_SAVED_SHARE * cached / MEMORY_BYTES_PER_CYCLE, memory - _busy_cycles(stage)), 0
        )
        written.update(each.writes)
    return saved


def _busy_cycles(stage: Stage) -> float:
    epilogue = stage.domain.size / _VALUES_PER_CYCLE
    if stage.conv is None:
        return epilogue
    macs = stage.macs * max(_FEW_CHANNELS / stage.conv.source_type.channels, 1)
    return max(macs / _MACS_PER_CYCLE[stage.conv.kernel.input], epilogue)
