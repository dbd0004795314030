"""Gives each tensor of a plan a layout, and a slot in the kernels' table of pointers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from popcnn.backends.cuda.layouts import (
    CallerArray,
    Haloed,
    ImageWords,
    Layout,
    Planes,
    instantiate,
)
from popcnn.backends.cuda.number_filters import reads_whole_pixels
from popcnn.backends.cuda.segments import Key, Segment, Traffic, find_segments
from popcnn.backends.cuda.target import Target
from popcnn.graph.tensor import BINARY, FLOAT32, UINT8
from popcnn.plan.buffers import find_overwrites, share_buffers
from popcnn.plan.stage import Plan, Stage, Store

FIRST_BUFFER_SLOT = 2  # after the constants and the grid barrier


@dataclass(frozen=True)
class Place:
    layout: Layout
    slot: int

    def __str__(self) -> str:
        return self.layout.spell(self.slot)


@dataclass(frozen=True)
class Placement:
    tensors: Mapping[str, Place]
    staged: Mapping[Stage, Place]  # the haloed copy of the pixels or floats that a product reads
    outputs: tuple[Place, ...]
    buffer_bytes: tuple[int, ...]  # for one image, in the order of their slots
    caller_bytes: tuple[int, ...]  # likewise: the inputs, then the outputs
    segments: Mapping[Segment, Sequence[Place]]  # each with the places that hold its whole batch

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

    def spell_destination(self, store: Store) -> str:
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
        if ImageWords.can_serve(stage.conv):
            return Place(ImageWords(tensor.channels, tensor.extent), place.slot)
        return self.staged.get(stage, place)


def place_tensors(plan: Plan, target: Target) -> Placement:
    layouts = _layouts(plan, target.halves)
    overwrites = find_overwrites(plan.stages, _replaceable(plan, layouts))
    traffic = [_traffic(plan, stage, layouts, overwrites) for stage in plan.stages]
    segments = find_segments(plan.stages, traffic, target)
    touched = [[*each.reads, *each.writes] for each in traffic]
    whole_batch = [_hold_across(segment, touched) for segment in segments]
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
    )


def _layouts(plan: Plan, halves: bool) -> dict[Key, Layout]:
    layouts: dict[Key, Layout] = {}
    for stage in plan.stages:
        conv = stage.conv
        if (
            conv is not None
            and conv.kernel.weights == BINARY
            and conv.kernel.input != BINARY
            and not ImageWords.can_serve(conv)
        ):
            layouts[stage] = Haloed.serving(conv.kernel.input, conv.source_type, [conv])
        elif conv and reads_whole_pixels(conv):
            layouts[stage] = Haloed.serving(UINT8, conv.source_type, [conv])
        stored = [store.name for store in stage.stores if store.output is None]
        layouts.update({name: _layout(plan, name, halves) for name in stored})
    return layouts


def _traffic(
    plan: Plan, stage: Stage, layouts: Mapping[Key, Layout], overwrites: Mapping[str, str]
) -> Traffic:
    def sizes(names: Iterable[str]) -> dict[Key, int]:
        return {
            overwrites.get(name, name): layouts.get(name, CallerArray(plan.types[name])).image_bytes
            for name in names
        }

    reads = sizes(stage.reads)
    if stage in layouts:
        reads[stage] = layouts[stage].image_bytes
    return Traffic(reads, sizes(store.name for store in stage.stores if store.output is None))


def _hold_across(segment: Segment, touched: list[list[Key]]) -> list[Key]:
    """Keeps the buffers of what enters or leaves a segment from its other tensors, and lists them.

    These hold the whole batch. The others start again at image 0 for each slice.
    """
    start, stop = segment.stages.start, segment.stages.stop
    outside = {key for keys in touched[:start] + touched[stop:] for key in keys}
    crossing = [*dict.fromkeys(k for keys in touched[start:stop] for k in keys if k in outside)]
    touched[start] += crossing
    touched[stop - 1] += crossing
    return crossing


def _replaceable(plan: Plan, layouts: Mapping[Key, Layout]) -> dict[str, Layout]:
    """A pool may visit a pixel twice, at the edge or in a team, and must find it unchanged."""
    revisited = {
        name
        for stage in plan.stages
        if stage.pool and (any(stage.pool.pad_before + stage.pool.pad_after) or not stage.conv)
        for name in stage.loads
    }
    return {
        name: layout
        for name, layout in layouts.items()
        if isinstance(name, str) and isinstance(layout, Planes) and name not in revisited
    }


def _layout(plan: Plan, name: str, halves: bool) -> Layout:
    tensor = plan.types[name]
    if tensor.format == BINARY:
        return Haloed.serving(BINARY, tensor, plan.convs_of(name))
    dtype = np.dtype(np.float16) if halves and tensor.format == FLOAT32 else tensor.narrowest_dtype
    return Planes(dtype, tensor.channels, tensor.extent)
