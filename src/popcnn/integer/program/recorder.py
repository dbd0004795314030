"""Collects a step's stores and reductions into tasks, each of which becomes one kernel.

An effect joins the task that is open, unless it needs that task's finished work: a total, or
another pixel's value. So all that lies between two reductions is fused.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from popcnn.integer.program.kernel import Level, Op, Product, padded
from popcnn.integer.program.values import Buffer, Region, Value


@dataclass(frozen=True)
class Domain:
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
    def apart(self) -> Iterator[None]:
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
        """For reading it at other pixels."""
        loaded = value if value.op is Op.LOAD else self.keep(value, domain)
        assert loaded.buffer
        return loaded.buffer

    def sum(self, value: Value, domain: Domain, level: Level, bound: int) -> Value:
        return self._reduce(Op.ADD_INTO, value, domain, level, bound)

    def maximum(self, value: Value, domain: Domain, level: Level) -> Value:
        """It is at least 0."""
        return self._reduce(Op.MAXIMUM_INTO, value, domain, level, 0).cast(value.bits)

    def multiply(self, product: Product, a: Buffer, b: Buffer, domain: Domain) -> Value:
        self._start(Task(domain, self._phase_after(a, b), product, (a, b)))
        return self.keep(Value(Op.PRODUCT, 32, Level.ELEMENT), domain)

    def multiply_for_weights(self, product: Product, g: Buffer, x: Buffer, domain: Domain) -> Value:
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
        others = (read.buffer for read in reads if not self._is_at_hand(read))
        if (
            task is None
            or domain not in (None, task.domain)
            or task.phase < max(first, self._phase_after(*others))
        ):
            task = Task(domain, max(first, self._phase_after(*(read.buffer for read in reads))))
            self._start(task)
        task.effects.append(effect)
        self.writers[effect.buffer] = task

    def _is_at_hand(self, read: Value) -> bool:
        assert read.buffer
        is_stored = read.op is Op.LOAD and read.buffer.region is not Region.TOTAL
        return is_stored and self.writers.get(read.buffer) is self._open

    def _phase_after(self, *buffers: Buffer | None) -> int:
        return max((self.writers[b].phase + 1 for b in buffers if b in self.writers), default=0)

    def _start(self, task: Task) -> None:
        self.tasks.append(task)
        self._open = task
