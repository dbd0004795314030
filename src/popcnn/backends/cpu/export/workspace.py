"""Where an exported model's tensors and scratch lie in its one workspace.

offset ^   +---------+
       |   | scratch +---------+
       |   +---------+ scratch |
       |   | b                 +---------+      Each block has its place from the first
       |   +---------+---------+ scratch |      step that touches it to the last.
       |   | a       | c                 |
       +---+---------+-------------------+-->  step
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from popcnn.backends.cpu.codegen.schedule import Schedule
from popcnn.backends.cpu.memory import ALIGNMENT, Owner, Place
from popcnn.backends.rounding import round_up
from popcnn.plan.stage import Plan

_ATTEMPTS = 16


@dataclass(eq=False)
class Block:
    size: int
    first: int  # step
    last: int
    offset: int = 0  # set by `place_blocks`

    @property
    def end(self) -> int:
        return self.offset + round_up(self.size, ALIGNMENT)


def tensor_blocks(schedule: Schedule) -> list[Mapping[Place, Block]]:
    """For each step, the blocks of the tensors that it touches."""
    touched = [schedule.touched[number] for number in schedule.order]
    last_step = {name: step for step, names in enumerate(touched) for name in names}

    # The schedule gives a buffer to two tensors at once only if one is to overwrite the other.
    current: dict[tuple[Owner, int], Block] = {}
    steps: list[Mapping[Place, Block]] = []
    for step, names in enumerate(touched):
        blocks = {}
        for name in names:
            if (place := schedule.tensors[name]).owner in (Owner.THREAD, Owner.ROUND):
                buffer = place.owner, place.number
                if buffer not in current or current[buffer].last < step:
                    current[buffer] = Block(0, step, step)
                block = blocks[place] = current[buffer]
                block.size = max(block.size, place.layout.size)
                block.last = max(block.last, last_step[name])
        steps.append(blocks)
    return steps


def input_block(plan: Plan, schedule: Schedule) -> Block:
    """For a copy of the first input, which lives until its last reader has run."""
    name = next(iter(plan.inputs))
    last = max(
        step + (number in schedule.chained)
        for step, number in enumerate(schedule.order)
        if name in plan.stages[number].reads
    )
    return Block(schedule.arrays[0].layout.size, 0, last)


def output_blocks(plan: Plan, schedule: Schedule, last: int) -> list[Block]:
    """For outputs that the caller does not hold. Each lives from its first store to step `last`."""
    stages = [plan.stages[number] for number in schedule.order]
    first = {x.output: step for step, stage in [*enumerate(stages)][::-1] for x in stage.stores}
    return [Block(x.layout.size, first[number], last) for number, x in enumerate(schedule.outputs)]


def place_blocks(blocks: Iterable[Block]) -> int:
    """Sets their offsets, and gives the workspace's size.

    The largest go first. A block that ends above what the fullest step needs then goes earlier.
    """
    urgency = {block: block.size for block in blocks}
    totals: Counter[int] = Counter()
    for block in urgency:
        totals.update(dict.fromkeys(range(block.first, block.last + 1), block.end - block.offset))
    least, tried = max(totals.values()), {}
    for _ in range(_ATTEMPTS):
        order = sorted(urgency, key=lambda block: -urgency[block])
        tried[_place_in_order(order)] = order
        if least in tried:
            break
        urgency |= {block: urgency[block] + block.size for block in order if block.end > least}
    return _place_in_order(tried[min(tried)])


def _place_in_order(blocks: Iterable[Block]) -> int:
    """Each at the lowest offset that is free for its steps."""
    placed: list[Block] = []
    for block in blocks:
        rivals = (x for x in placed if x.first <= block.last and block.first <= x.last)
        block.offset = 0
        for rival in sorted(rivals, key=lambda rival: rival.offset):
            if rival.offset >= block.end:
                break
            block.offset = max(block.offset, rival.end)
        placed.append(block)
    return max(block.end for block in placed)
