"""Which stages run image by image and which on many at once, and where their tensors live.

    image 0   conv -> conv -> conv --.
    image 1   conv -> conv -> conv --+--> dense -> dense     a round of images
    image 2   conv -> conv -> conv --'
              '------ head ------'        '--- tail ---'

The head's buffers hold one image and belong to a thread, so they stay in its cache. The tail's
hold a round, so that a dense layer reads its weights once for many images.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from popcnn.backends.cpu import memory
from popcnn.backends.cpu.ir import F32
from popcnn.backends.cpu.kernels.convolution import kernel_of
from popcnn.backends.cpu.memory import Layout, Owner, Place, Placement, caller_layout
from popcnn.graph.tensor import FLOAT32
from popcnn.graph.window import Window
from popcnn.plan.buffers import find_overwrites, halo, share_buffers
from popcnn.plan.stage import Plan, Stage, Store

GROUP = 16  # images that a tail stage multiplies at once

_LEAST_CHAINED_PIXELS = 1024  # or there would be too few tiles for the threads
_MOST_CHAINED_STEPS = 4  # of the depthwise stage's epilogue


@dataclass(frozen=True)
class Schedule(Placement):
    head: tuple[int, ...]  # numbers of stages
    tail: tuple[int, ...]
    chained: frozenset[int]  # stages that run inside the next one's kernel
    touched: Sequence[Sequence[str]]  # by stage, the tensors that its kernel reads or stores

    @property
    def order(self) -> tuple[int, ...]:
        return self.head + self.tail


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
    chained = _chained_stages(plan)
    in_tiles = {name for number in chained for name in stored[number]}
    for number in chained:
        touched[number + 1] += touched[number]
    in_tail = {name for number in tail for name in touched[number]}
    layouts = {name: _layout(plan, name) for names in stored for name in names}
    # The next image's head runs before the tail does, so what the tail reads is never shared.
    private = {name: layout for name, layout in layouts.items() if name not in in_tail | in_tiles}
    # Float and uint8 tensors are large, so any two may share: fewer buffers stay in cache better.
    large = {n for n, x in plan.types.items() if x.format == FLOAT32 or x.format.is_unsigned}
    sizes = {name: None if name in large else x.size for name, x in private.items()}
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
    return Schedule(tensors, outputs, tuple(head), tuple(tail), chained, touched)


def _layout(plan: Plan, name: str) -> Layout:
    """A tensor has a halo for the padding of the kernels that read it in place."""
    tensor, readers = plan.types[name], plan.convs_of(name)
    in_place = [conv for conv in readers if kernel_of(conv).reads_in_place]
    layout = memory.inner_layout(tensor, *halo(in_place))
    # Other kernels copy whole rows, which must have no gaps.
    return memory.staggered(layout) if in_place and in_place == readers else layout


def _chained_stages(plan: Plan) -> frozenset[int]:
    """The large depthwise stages that run inside the 1x1 convolution after them.

    That convolution computes each tile of its input just before it multiplies it, so the map
    between the two never leaves the cache.
    """
    readers = Counter(name for stage in plan.stages for name in stage.reads)
    return frozenset(
        number
        for number, (first, second) in enumerate(pairwise(plan.stages))
        if _is_large_depthwise(first)
        and (conv := second.conv) is not None
        and kernel_of(conv).reads_in_place
        and (conv.window, conv.groups) == (Window((1, 1)), 1)
        and first.stores == (Store(conv.source),)
        and readers[conv.source] == 1
    )


def _is_large_depthwise(stage: Stage) -> bool:
    return (
        (conv := stage.conv) is not None
        and conv.is_depthwise
        and kernel_of(conv).reads_in_place
        and conv.source_type.size * F32.size >= memory.UNCACHED_BYTES
        and math.prod(stage.domain.extent) >= _LEAST_CHAINED_PIXELS
        and len(stage.epilogue) <= _MOST_CHAINED_STEPS
        and not (stage.pools or stage.loads)
    )
