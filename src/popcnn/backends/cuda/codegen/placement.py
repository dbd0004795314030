"""Gives each tensor of a plan a layout, and a slot in the kernels' table of pointers.

It also finds segments: runs of stages that take a large batch a few images at a time, so that
their maps stay in L2.

    images 0-31     stem -> block -> block --.
    images 32-63    stem -> block -> block --+--> the later stages, on the whole batch
                    '------ a segment -----'
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from popcnn.backends.cuda.codegen.chains import Chain, find_chains
from popcnn.backends.cuda.codegen.indexing import find_positions
from popcnn.backends.cuda.codegen.layouts import (
    CallerArray,
    Haloed,
    ImageWords,
    Layout,
    Place,
    Planes,
)
from popcnn.backends.cuda.codegen.separable_stem import SeparableStem, find_separable_stems
from popcnn.backends.cuda.codegen.source import instantiate
from popcnn.backends.cuda.codegen.stem import Stem, find_stems
from popcnn.backends.cuda.codegen.table import kernel_of
from popcnn.backends.cuda.codegen.target import MEMORY_BYTES_PER_CYCLE, Path, Target
from popcnn.graph.tensor import BINARY
from popcnn.plan.buffers import find_overwrites, share_buffers
from popcnn.plan.stage import Plan, Stage, Store

Key = str | Stage  # a tensor, or the staged copy that a stage reads
Merged = Chain | Stem | SeparableStem  # one kernel in place of several steps, at a large batch

FIRST_BUFFER_SLOT = 2  # after the constants and the grid barrier
# For segments. Times are cycles of one multiprocessor for one image, on an H100.
LAUNCH_CYCLES = 11_000  # that a stage loses on every multiprocessor, as it starts and as it ends
_USABLE_SHARE = 0.75  # of the cache
_SAVED_SHARE = 0.45  # of the time that bytes take, when they come from the cache
_FEW_CHANNELS = 8  # a convolution on fewer gathers its windows in small pieces
_VALUES_PER_CYCLE = 8  # through an epilogue
_MOST_STAGES = 32


@dataclass(frozen=True)
class Segment:
    stages: range
    images: int  # at a time


@dataclass(frozen=True)
class Placement:
    tensors: Mapping[str, Place]
    staged: Mapping[Stage, Place]  # the haloed copy of the pixels or floats that a stage reads
    outputs: tuple[Place, ...]
    buffer_bytes: tuple[int, ...]  # for one image, in the order of their slots
    caller_bytes: tuple[int, ...]  # likewise: the inputs, then the outputs
    segments: Mapping[Segment, Sequence[Place]]  # each with the places that hold its whole batch
    merged: Sequence[Merged]

    @property
    def first_caller_slot(self) -> int:
        return FIRST_BUFFER_SLOT + len(self.buffer_bytes)

    @property
    def slots(self) -> int:
        return self.first_caller_slot + len(self.caller_bytes)

    def caller_slots(self, places: Iterable[Place]) -> tuple[int, ...]:
        return tuple(place.slot for place in places if place.slot >= self.first_caller_slot)

    def destination(self, store: Store) -> Place:
        return self.tensors[store.name] if store.output is None else self.outputs[store.output]

    def stores_planes(self, store: Store) -> bool:
        """Whether it writes a whole value of a few bits as bit planes."""
        layout = self.destination(store).layout
        return isinstance(layout, Haloed) and layout.level_bits > 0 and not store.part

    def emit_destination(self, store: Store) -> str:
        whole, part = self.destination(store), store.part
        if part is None:
            return str(whole)
        return instantiate("PartOf", whole, part.first, part.count, part.offset, *part.repeat)

    def touched(self, stage: Stage) -> list[Place]:
        return self.reads(stage) + [self.destination(store) for store in stage.stores]

    def reads(self, stage: Stage) -> list[Place]:
        loads = [self.tensors[name] for name in stage.loads]
        return [*loads, self.source_of(stage)] if stage.conv else loads

    def source_of(self, stage: Stage) -> Place:
        assert stage.conv is not None
        place, tensor = self.tensors[stage.conv.source], stage.conv.source_type
        if kernel_of(stage.conv).reads_image_words:
            return Place(ImageWords(tensor.channels, tensor.extent), place.slot)
        return self.staged.get(stage, place)


def place_tensors(plan: Plan, target: Target) -> Placement:
    layouts = _layouts(plan, target)
    overwrites = find_overwrites(plan.stages, _replaceable(plan, layouts))
    traffic = [_traffic(plan, stage, layouts, overwrites) for stage in plan.stages]
    segments = _find_segments(traffic, target)
    touched = [[*each.reads, *each.writes] for each in traffic]
    whole_batch = [_hold_across(segment.stages, touched) for segment in segments]
    merged: list[Merged] = []
    if target.path is Path.WGMMA:
        merged += find_stems(plan, target)
        merged += find_separable_stems(plan, target)
        merged += find_chains(plan, layouts, overwrites, target)
    for kernel in merged:  # its stages run at once
        keys = [key for at in kernel.stages for key in touched[at]]
        touched[kernel.stages[0]] += keys
        touched[kernel.stages[-1]] += keys
    # Planes have no halo to keep, so any two may share.
    kinds = {key: Planes if isinstance(form, Planes) else form for key, form in layouts.items()}
    buffers = share_buffers(touched, kinds)
    buffers |= {name: buffers[first] for name, first in overwrites.items()}
    places = {key: Place(layouts[key], FIRST_BUFFER_SLOT + n) for key, n in buffers.items()}
    smallest_first = sorted(places.values(), key=lambda place: place.layout.image_bytes)
    sizes = {place.slot: place.layout.image_bytes for place in smallest_first}
    callers = [
        Place(CallerArray(plan.types[name], plan.is_pixels(name)), slot)
        for slot, name in enumerate(plan.inputs + plan.outputs, FIRST_BUFFER_SLOT + len(sizes))
    ]
    tensors = {key: place for key, place in places.items() if isinstance(key, str)}
    return Placement(
        tensors=tensors | dict(zip(plan.inputs, callers, strict=False)),
        staged={key: place for key, place in places.items() if isinstance(key, Stage)},
        outputs=tuple(callers[len(plan.inputs) :]),
        buffer_bytes=tuple(sizes[slot] for slot in sorted(sizes)),
        caller_bytes=tuple(place.layout.image_bytes for place in callers),
        segments={
            segment: [*callers, *(places[key] for key in keys if key in places)]
            for segment, keys in zip(segments, whole_batch, strict=True)
        },
        merged=merged,
    )


def _layouts(plan: Plan, target: Target) -> dict[Key, Layout]:
    layouts: dict[Key, Layout] = {}
    positions = find_positions(plan)
    for stage in plan.stages:
        conv = stage.conv
        in_place = conv and conv.source in plan.inputs and kernel_of(conv).reads_in_place(conv)
        if conv and not in_place and (format := kernel_of(conv).staged_as):
            layouts[stage] = Haloed.serving(format, conv.source_type, [conv])
        for name in (store.name for store in stage.stores if store.output is None):
            tensor, readers = plan.types[name], plan.convs_of(name)
            if tensor.format == BINARY or any(reader.kernel.is_few_bit for reader in readers):
                layouts[name] = Haloed.serving(BINARY, tensor, readers)
            else:
                dtype = tensor.narrowest_dtype
                dtype = dtype if name in positions else target.stored(dtype)
                layouts[name] = Planes(dtype, tensor.channels, tensor.extent)
    return layouts


def _replaceable(plan: Plan, layouts: Mapping[Key, Layout]) -> dict[str, Layout]:
    """A pool may visit a pixel twice, at the edge or in a team, and must find it unchanged."""
    revisited = {
        name
        for stage in plan.stages
        if stage.pool and (stage.pool.is_padded or not stage.conv)
        for name in stage.loads
    }
    return {
        name: layout
        for name, layout in layouts.items()
        if isinstance(name, str) and isinstance(layout, Planes) and name not in revisited
    }


@dataclass(frozen=True)
class _Traffic:
    """The bytes of one image that a stage moves, by the buffer that holds them."""

    reads: Mapping[Key, int]
    writes: Mapping[Key, int]
    waiting: float  # the cycles by which they outlast the stage's arithmetic


def _traffic(
    plan: Plan, stage: Stage, layouts: Mapping[Key, Layout], overwrites: Mapping[str, str]
) -> _Traffic:
    def sizes(names: Iterable[str]) -> dict[Key, int]:
        return {
            overwrites.get(name, name): layouts.get(name, CallerArray(plan.types[name])).image_bytes
            for name in names
        }

    reads = sizes(stage.reads)
    if stage in layouts:
        reads[stage] = layouts[stage].image_bytes
    writes = sizes(store.name for store in stage.stores if store.output is None)
    memory = (sum(reads.values()) + sum(writes.values())) / MEMORY_BYTES_PER_CYCLE
    return _Traffic(reads, writes, max(memory - _busy_cycles(stage), 0))


def _find_segments(traffic: Sequence[_Traffic], target: Target) -> list[Segment]:
    """The segments that save the most time together."""
    best: list[tuple[float, list[Segment]]] = [(0, [])]
    for stop in range(1, len(traffic) + 1):
        options, footprint = [best[-1]], 1
        for start in reversed(range(max(stop - _MOST_STAGES, 0), stop)):
            held = {**traffic[start].reads, **traffic[start].writes}
            footprint = max(footprint, sum(held.values()))
            if not (images := int(target.cache_bytes * _USABLE_SHARE / footprint)):
                break
            saved = _saved_cycles(traffic[start:stop])
            saved -= (stop - start) * LAUNCH_CYCLES * target.multiprocessors / images
            earlier, segments = best[start]
            options.append((earlier + saved, [*segments, Segment(range(start, stop), images)]))
        best.append(max(options, key=lambda option: option[0]))
    return best[-1][1]


def _saved_cycles(traffic: Sequence[_Traffic]) -> float:
    """What one stage writes and another reads is cached, and helps a stage that waits for it."""
    last_read = {key: at for at, each in enumerate(traffic) for key in each.reads}
    written: set[Key] = set()
    saved = 0.0
    for at, each in enumerate(traffic):
        cached = sum(size for key, size in each.reads.items() if key in written)
        cached += sum(size for key, size in each.writes.items() if last_read.get(key, 0) > at)
        saved += min(_SAVED_SHARE * cached / MEMORY_BYTES_PER_CYCLE, each.waiting)
        written.update(each.writes)
    return saved


def _busy_cycles(stage: Stage) -> float:
    epilogue = stage.domain.size / _VALUES_PER_CYCLE
    if stage.conv is None:
        return epilogue
    macs = stage.macs * max(_FEW_CHANNELS / stage.conv.source_type.channels, 1)
    return max(macs / kernel_of(stage.conv).macs_per_cycle, epilogue)


def _hold_across(stages: range, touched: list[list[Key]]) -> list[Key]:
    """Keeps the buffers of what enters or leaves a segment from its other tensors, and lists them.

    These hold the whole batch. The others start again at image 0 for each slice.
    """
    start, stop = stages.start, stages.stop
    outside = {key for keys in touched[:start] + touched[stop:] for key in keys}
    crossing = [*dict.fromkeys(k for keys in touched[start:stop] for k in keys if k in outside)]
    touched[start] += crossing
    touched[stop - 1] += crossing
    return crossing
