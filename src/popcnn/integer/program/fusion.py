"""From a step's stores and reductions to phases of fused kernels.

A `Recorder` collects them into tasks. An effect joins the task that is open, unless it needs that
task's finished work: a total, or another pixel's value. So all that lies between two reductions is
fused. `assemble` then drops what nothing needs, and writes each task as one kernel.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from popcnn.integer.program.kernel import Instruction, Kernel, Level, Op, Product, padded
from popcnn.integer.program.values import Buffer, Region, Value


@dataclass(frozen=True)
class Domain:
    """The pixels and channels that a kernel loops over."""

    pixels: int
    channels: int  # without their padding
    first_pixel: int = 0  # in the batch of all workers
    is_shared: bool = False  # whether other workers hold the rest

    def count(self, level: Level = Level.ELEMENT) -> int:
        """Of the values in a buffer."""
        pixels = self.pixels if Level.PIXEL in level else 1
        return pixels * (padded(self.channels) if Level.CHANNEL in level else 1)


@dataclass(frozen=True, eq=False)
class Effect:
    """A store of `value` into `buffer`, or a reduction of it."""

    op: Op
    level: Level
    value: Value
    buffer: Buffer
    bound: int = 0


@dataclass(eq=False)
class Task:
    domain: Domain | None  # None if it is uniform
    phase: int
    product: Product | None = None
    operands: tuple[Buffer, ...] = ()  # the product's
    effects: list[Effect] = field(default_factory=list)


class Recorder:
    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.writers: dict[Buffer, Task] = {}
        self._open: Task | None = None

    @contextmanager
    def separately(self) -> Iterator[None]:
        """What is recorded inside it shares no task with what is outside."""
        outer, self._open = self._open, None
        yield
        self._open = outer

    def store(self, buffer: Buffer, value: Value, level: Level, domain: Domain | None) -> Value:
        """Returns the value, as later tasks load it."""
        self._add(Effect(Op.STORE, level, value, buffer), domain if Level.PIXEL in level else None)
        return buffer.load(level)

    def keep(self, value: Value, domain: Domain, dtype: str = "") -> Value:
        """Stores it, so that later tasks need not compute it again. It is free if none does."""
        level = Level.ELEMENT if Level.PIXEL in value.level else value.level
        buffer = Buffer(Region.SCRATCH, dtype or f"int{value.bits}", domain.count(level))
        return self.store(buffer, value, level, domain)

    def buffer_of(self, value: Value, domain: Domain) -> Buffer:
        """A buffer that holds the value, so that it can be read at other pixels."""
        loaded = value if value.op is Op.LOAD else self.keep(value, domain)
        assert loaded.buffer
        return loaded.buffer

    def sum(self, value: Value, domain: Domain, level: Level, bound: int) -> Value:
        return self._reduce(Op.ADD_INTO, value, domain, level, bound)

    def maximum(self, value: Value, domain: Domain, level: Level) -> Value:
        """It is at least 0."""
        return self._reduce(Op.MAXIMUM_INTO, value, domain, level, 0).cast(value.bits)

    def convolve(self, product: Product, a: Buffer, b: Buffer, domain: Domain) -> Value:
        self._start(Task(domain, self._phase_after(a, b), product, (a, b)))
        return self.keep(Value(Op.PRODUCT, 32, Level.ELEMENT), domain)

    def weight_gradient(self, product: Product, g: Buffer, x: Buffer, domain: Domain) -> Value:
        total = Buffer(Region.TOTAL, "int64", domain.count())
        self.tasks.append(Task(None, self._phase_after(g, x), product, (g, x, total)))
        self.writers[total] = self.tasks[-1]
        return total.load(Level.ELEMENT)

    def _reduce(self, op: Op, value: Value, domain: Domain, level: Level, bound: int) -> Value:
        total = Buffer(Region.TOTAL, "int64", domain.count(level))
        self._add(Effect(op, level, value, total, bound), domain)
        return total.load(level)

    def _add(self, effect: Effect, domain: Domain | None) -> None:
        task, reads = self._open, effect.value.reads
        first = int(effect.op is not Op.STORE)  # phase 0 clears the totals
        others = (read.buffer for read in reads if not self._is_in_open_task(read))
        if (
            task is None
            or domain not in (None, task.domain)
            or task.phase < max(first, self._phase_after(*others))
        ):
            task = Task(domain, max(first, self._phase_after(*(read.buffer for read in reads))))
            self._start(task)
        task.effects.append(effect)
        self.writers[effect.buffer] = task

    def _is_in_open_task(self, read: Value) -> bool:
        assert read.buffer
        is_stored = read.op is Op.LOAD and read.buffer.region is not Region.TOTAL
        return is_stored and self.writers.get(read.buffer) is self._open

    def _phase_after(self, *buffers: Buffer | None) -> int:
        return max((self.writers[b].phase + 1 for b in buffers if b in self.writers), default=0)

    def _start(self, task: Task) -> None:
        self.tasks.append(task)
        self._open = task


@dataclass(frozen=True, eq=False)
class BoundKernel:
    kernel: Kernel
    buffers: tuple[Buffer, ...]  # in its slots
    is_shared: bool  # whether its totals are one worker's part

    def totals(self, op: Op) -> list[Buffer]:
        """Those that it folds values into, by ADD_INTO or MAXIMUM_INTO."""
        if not self.kernel.instructions:
            return [self.buffers[2]] if op is Op.ADD_INTO else []
        return [self.buffers[each.slot] for each in self.kernel.instructions if each.op is op]


Program = list[list[BoundKernel]]  # by phase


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
    """Turns a task's expressions into instructions, each of which it writes only once.

    A uniform value that an earlier phase computed is stored by that phase, and loaded here.
    """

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
        """Stores one of its uniform results. Returns the value, as later phases load it."""
        if value not in self._published:
            count = self._channels if value.level else 1
            buffer = Buffer(Region.SCRATCH, f"int{value.bits}", count)
            self._effect(Op.STORE, value.level, value, buffer)
            self._published[value] = buffer.load(value.level)
        return self._published[value]

    def finish(self) -> BoundKernel:
        domain, slots = self._task.domain, tuple(buffer.dtype for buffer in self._slots)
        pixels, instructions = domain.pixels if domain else 0, tuple(self._instructions)
        kernel = Kernel(pixels, self._channels, slots, instructions, self._task.product)
        is_shared = domain.is_shared if domain else bool(self._task.product)
        return BoundKernel(kernel, tuple(self._slots), is_shared)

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
            other = self._equivalent(value)
            operands = (other,) if other else value.operands
            if missing := [x for x in operands if x not in self._indices]:
                stack.extend(reversed(missing))
            elif other:
                self._indices[value] = self._indices[other]
            else:
                self._indices[value] = self._compute(value)
        return self._indices[root]

    def _equivalent(self, value: Value) -> Value | None:
        """A cheaper way to the value: an earlier phase's result, or what this kernel stored."""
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
