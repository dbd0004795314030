"""All that a program needs in order to run, as plain data, and its entry in the cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from popcnn.backends import cache
from popcnn.backends.cpu import memory
from popcnn.backends.cpu.codegen import compiler
from popcnn.backends.cpu.memory import Owner, Place
from popcnn.backends.cpu.target import Target
from popcnn.graph.graph import Graph
from popcnn.graph.tensor import Array


class Buffer(NamedTuple):
    size: int  # for one image
    holds_round: bool  # or else each thread has its own, for one image


class Step(NamedTuple):
    tiles: int
    blocks: int
    nanoseconds: int
    operands: Sequence[int]  # numbers among the buffers, and then the constants


@dataclass(frozen=True, eq=False)
class Executable:
    objects: Sequence[bytes]
    constants: Sequence[Array]
    buffers: Sequence[Buffer]
    steps: Sequence[Step]  # the stages, in running order
    scratch_size: int
    arrays: int  # how many the caller gives: inputs and outputs

    @classmethod
    def of(cls, code: compiler.ProgramCode) -> Executable:
        sizes: dict[tuple[Owner, int], int] = {}
        for place in code.schedule.tensors.values():
            if place.owner in (Owner.THREAD, Owner.ROUND):
                buffer = place.owner, place.number
                sizes[buffer] = max(sizes.get(buffer, 0), place.layout.size)
        numbers = {buffer: number for number, buffer in enumerate(sizes)}
        constants: list[Array] = []
        seen: dict[int, int] = {}

        def number_of(operand: Array | Place) -> int:
            if isinstance(operand, Place):
                return numbers[operand.owner, operand.number]
            if id(operand) not in seen:  # some are shared by stages
                seen[id(operand)] = len(numbers) + len(constants)
                constants.append(operand)
            return seen[id(operand)]

        steps = [
            Step(stage.tiles, stage.blocks, stage.nanoseconds, list(map(number_of, stage.operands)))
            for stage in (code.stages[number] for number in code.schedule.order)
        ]
        buffers = [Buffer(size, owner is Owner.ROUND) for (owner, _), size in sizes.items()]
        scratch_size = max(stage.scratch_size for stage in code.stages)
        return cls(code.objects, constants, buffers, steps, scratch_size, len(code.schedule.arrays))


def cached_executable(
    graph: Graph, target: Target, threads: int, generate: Callable[[], Executable]
) -> Executable:
    """`generate` is called only if the cache lacks what it would give for these arguments."""
    key = cache.versioned_key(graph, target, threads, compiler.settings(target))
    if key is None or cache.dump_folder():
        return generate()
    if entry := cache.read_data(key, memory.allocate):
        return _decode(*entry)
    executable = generate()
    cache.write_data(key, *_encode(executable))
    return executable


def _encode(x: Executable) -> tuple[object, list[bytes | memoryview]]:
    constants = [array.reshape(-1).view(np.uint8).data for array in x.constants]
    return [len(x.objects), x.buffers, x.steps, x.scratch_size, x.arrays], [*x.objects, *constants]


def _decode(header: Any, pieces: Sequence[memoryview]) -> Executable:
    objects, buffers, steps, scratch_size, arrays = header
    return Executable(
        [bytes(piece) for piece in pieces[:objects]],
        [np.frombuffer(piece, np.uint8) for piece in pieces[objects:]],
        [Buffer(*buffer) for buffer in buffers],
        [Step(*step) for step in steps],
        scratch_size,
        arrays,
    )
