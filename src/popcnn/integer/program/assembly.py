"""From recorded tasks to phases of kernels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from popcnn.integer.program.kernel import Instruction, Kernel, Level, Op, padded
from popcnn.integer.program.recorder import Recorder, Task
from popcnn.integer.program.values import Buffer, Region, Value


@dataclass(frozen=True, eq=False)
class Use:
    kernel: Kernel
    buffers: tuple[Buffer, ...]  # in its slots
    is_shared: bool  # whether its totals are one worker's part

    def totals(self, op: Op) -> list[Buffer]:
        """Those that it folds values into, by ADD_INTO or MAXIMUM_INTO."""
        if not self.kernel.instructions:
            return [self.buffers[2]] if op is Op.ADD_INTO else []
        return [self.buffers[each.slot] for each in self.kernel.instructions if each.op is op]


Program = list[list[Use]]


def assemble(recorder: Recorder) -> Program:
    """Leaves out what no OUTER buffer depends on. Tasks that none waits for go last."""
    needed, awaited = _trace_needs(recorder)
    tasks = [task for task in recorder.tasks if any(b in needed for b in _written(task))]
    last = max(task.phase for task in tasks)
    computed: dict[Value, _KernelWriter] = {}
    phases = []
    for phase in range(last + 1):
        members = [task for task in tasks if (task.phase if task in awaited else last) == phase]
        phases.append([_KernelWriter(task, needed, computed) for task in members])
        for writer in phases[-1]:
            computed.update(dict.fromkeys(writer.uniform_results(), writer))
    return [[writer.finish() for writer in phase] for phase in phases]


def _written(task: Task) -> list[Buffer]:
    return [*task.operands[2:], *(effect.buffer for effect in task.effects)]


def _trace_needs(recorder: Recorder) -> tuple[set[Buffer], set[Task]]:
    """The buffers that must be written, and the tasks that write one for another task."""
    needed = {buffer for buffer in recorder.writers if buffer.region is Region.OUTER}
    awaited = set()
    for task in sorted(recorder.tasks, key=lambda task: -task.phase):
        used = needed.intersection(_written(task))
        read = set(task.operands[:2] if used else ())
        for effect in reversed(task.effects):
            if effect.buffer in used or effect.buffer in read:
                read.update(load.buffer for load in effect.value.reads if load.buffer)
        for buffer in read:
            if (writer := recorder.writers.get(buffer)) and writer is not task:
                needed.add(buffer)
                awaited.add(writer)
    return needed, awaited


class _KernelWriter:
    """A uniform value that an earlier phase computed is stored there, and loaded here."""

    def __init__(
        self, task: Task, needed: set[Buffer], computed: dict[Value, _KernelWriter]
    ) -> None:
        self._task, self._computed = task, computed
        self._stored = {each.buffer: each.value for each in task.effects if each.op is Op.STORE}
        self._channels = padded(task.domain.channels) if task.domain else 0
        self._slots = {buffer: slot for slot, buffer in enumerate(task.operands)}
        self._instructions: dict[Instruction, int] = {}
        self._indices: dict[Value, int] = {}
        self._results: list[Value] = []
        self._published: dict[Value, Value] = {}
        for effect in task.effects:
            if effect.buffer in needed:
                self._effect(effect.op, effect.level, effect.value, effect.buffer, effect.bound)

    def uniform_results(self) -> Iterator[Value]:
        return (x for x in self._results if x.level < Level.PIXEL and x.operands and x.reads)

    def publish(self, value: Value) -> Value:
        if value not in self._published:
            count = self._channels if value.level else 1
            buffer = Buffer(Region.SCRATCH, f"int{value.bits}", count)
            self._effect(Op.STORE, value.level, value, buffer)
            self._published[value] = buffer.load(value.level)
        return self._published[value]

    def finish(self) -> Use:
        domain, slots = self._task.domain, tuple(buffer.dtype for buffer in self._slots)
        pixels, instructions = domain.pixels if domain else 0, tuple(self._instructions)
        kernel = Kernel(pixels, self._channels, slots, instructions, self._task.product)
        is_shared = domain.is_shared if domain else bool(self._task.product)
        return Use(kernel, tuple(self._slots), is_shared)

    def _effect(self, op: Op, level: Level, value: Value, buffer: Buffer, bound: int = 0) -> None:
        operands = (self._index(value),)
        self._append(Instruction(op, value.bits, level, operands, self._slot(buffer, level), bound))

    def _index(self, root: Value) -> int:
        """Not recursive: the chain of a large pool is deeper than Python's stack."""
        stack = [root]
        while stack:
            if (value := stack[-1]) in self._indices:
                stack.pop()
                continue
            other = self._stand_in(value)
            operands = (other,) if other else value.operands
            if missing := [x for x in operands if x not in self._indices]:
                stack.extend(reversed(missing))
            elif other:
                self._indices[value] = self._indices[other]
            else:
                self._indices[value] = self._compute(value)
        return self._indices[root]

    def _stand_in(self, value: Value) -> Value | None:
        if value in self._computed:
            return self._computed[value].publish(value)
        return self._stored.get(value.buffer) if value.buffer else None

    def _compute(self, x: Value) -> int:
        self._results.append(x)
        slot = self._slot(x.buffer, x.level if x.op is Op.LOAD else None) if x.buffer else -1
        operands = tuple(self._indices[operand] for operand in x.operands)
        return self._append(Instruction(x.op, x.bits, x.level, operands, slot, x.number))

    def _append(self, instruction: Instruction) -> int:
        return self._instructions.setdefault(instruction, len(self._instructions))

    def _slot(self, buffer: Buffer, level: Level | None) -> int:
        if level is Level.CHANNEL:
            assert self._channels in (0, buffer.count), "a kernel has one count of channels"
            self._channels = buffer.count
        return self._slots.setdefault(buffer, len(self._slots))
