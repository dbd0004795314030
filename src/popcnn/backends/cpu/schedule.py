"""Which stages run image by image and which on many at once, and where their tensors live.

    image 0   conv -> conv -> conv --.
    image 1   conv -> conv -> conv --+--> dense -> dense     a round of images
    image 2   conv -> conv -> conv --'
              '------ head ------'        '--- tail ---'

The head's buffers hold one image and belong to a thread, so they stay in its cache. The tail's
hold a round, so that a dense layer reads its weights once for many images.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from popcnn.backends.cpu.chaining import chained_stages
from popcnn.backends.cpu.layouts import Layout, caller_layout, inner_layout, staggered
from popcnn.graph.tensor import BINARY, FLOAT32, UINT8
from popcnn.plan.buffers import find_overwrites, halo, share_buffers
from popcnn.plan.stage import Plan, Store

GROUP = 16  # images that a tail stage multiplies at once


class Owner(Enum):
    CALLER = auto()
    THREAD = auto()
    ROUND = auto()
    TILE = auto()  # the result of a chained stage, of which one tile is in scratch at a time


@dataclass(frozen=True)
class Place:
    """A buffer, or one of the caller's arrays: inputs, then outputs."""

    owner: Owner
    number: int
    layout: Layout


@dataclass(frozen=True)
class Schedule:
    head: tuple[int, ...]  # numbers of stages
    tail: tuple[int, ...]
    chained: frozenset[int]  # stages that run inside the next one's kernel
    tensors: Mapping[str, Place]  # the inputs, and what stages leave for each other
    outputs: tuple[Place, ...]

    @property
    def order(self) -> tuple[int, ...]:
        return self.head + self.tail

    @property
    def arrays(self) -> list[Place]:
        return [*(p for p in self.tensors.values() if p.owner is Owner.CALLER), *self.outputs]

    def place_of(self, store: Store) -> Place:
        return self.tensors[store.name] if store.output is None else self.outputs[store.output]


def make_schedule(plan: Plan) -> Schedule:
    head: list[int] = []
    tail: list[int] = []
    read_by_head: set[str] = set()
    for number, stage in reversed(list(enumerate(plan.stages))):
        names = (store.name for store in stage.stores)
        if stage.domain.extent == (1, 1) and read_by_head.isdisjoint(names):
            tail.insert(0, number)
        else:
            head.insert(0, number)
            read_by_head.update(stage.reads)

    stored = [[store.name for store in s.stores if store.output is None] for s in plan.stages]
    touched = [[*stage.reads, *names] for stage, names in zip(plan.stages, stored, strict=True)]
    chained = chained_stages(plan)
    in_tiles = {name for number in chained for name in stored[number]}
    for number in chained:
        touched[number + 1] += touched[number]
    in_tail = {name for number in tail for name in touched[number]}
    layouts = {name: _layout(plan, name) for names in stored for name in names}
    # The next image's head runs before the tail does, so what the tail reads is never shared.
    private = {name: layout for name, layout in layouts.items() if name not in in_tail | in_tiles}
    # Floats and bytes are large, so any two share: the fewer buffers, the more stays in cache.
    large = (FLOAT32, UINT8)
    sizes = {n: None if plan.types[n].format in large else x.size for n, x in private.items()}
    overwrites = find_overwrites([plan.stages[number] for number in head], private)
    steps = [[overwrites.get(name, name) for name in touched[number]] for number in head]
    buffers = share_buffers(steps, sizes)
    buffers |= {name: buffers[first] for name, first in overwrites.items()}

    tensors = {
        name: Place(Owner.CALLER, number, caller_layout(plan.types[name], plan.is_pixels(name)))
        for number, name in enumerate(plan.inputs)
    }
    for number, (name, layout) in enumerate(layouts.items()):
        other = Owner.TILE if name in in_tiles else Owner.ROUND
        where = (Owner.THREAD, buffers[name]) if name in private else (other, number)
        tensors[name] = Place(*where, layout)
    outputs = tuple(
        Place(Owner.CALLER, number, caller_layout(plan.types[name]))
        for number, name in enumerate(plan.outputs, len(plan.inputs))
    )
    return Schedule(tuple(head), tuple(tail), chained, tensors, outputs)


def _layout(plan: Plan, name: str) -> Layout:
    """Float32 products read their input where it lies, so it has their padding around it."""
    tensor, readers = plan.types[name], plan.convs_of(name)
    in_place = [
        p
        for p in readers
        if p is not None and p.kernel.weights != BINARY and tensor.format == FLOAT32
    ]
    layout = inner_layout(tensor, *halo(in_place))
    # Other products copy whole rows.
    return staggered(layout) if in_place and in_place == readers else layout
