"""The loop over pixels, 16 channels at a time.

It finds all that it needs in scratch: its slots, its uniform values and its running totals. So it
is a function of its own, which kernels share if they differ only in what runs once.
"""

from __future__ import annotations

from dataclasses import dataclass

from popcnn.backends.cpu.ir import I32, I64, POINTER, Function, Index, Type, Value, integer
from popcnn.backends.cpu.record import Record
from popcnn.integer.cpu import operations
from popcnn.integer.cpu.frame import Frame, fill
from popcnn.integer.cpu.lanes import LANES, LaneOrder
from popcnn.integer.cpu.operations import spread
from popcnn.integer.cpu.uniforms import write_uniforms
from popcnn.integer.numbers import INT32
from popcnn.integer.program.kernel import Instruction, Level, Op


@dataclass(frozen=True)
class _Total:
    """A thread's part of an ADD_INTO or a MAXIMUM_INTO, in scratch."""

    effect: Instruction
    offset: int
    element: Type
    count: int  # one vector, which stays in registers, or a value for each channel

    def combine(self, a: Value, b: Value) -> Value:
        return a + b if self.effect.op is Op.ADD_INTO else operations.extreme(Op.MAXIMUM, a, b)


class Elements:
    def __init__(self, frame: Frame) -> None:
        self._frame, self._kernel = frame, frame.kernel
        self._looped = {i: x for i, x in enumerate(self._kernel.instructions) if not x.is_uniform}
        self._order = LaneOrder(splits=frame.target.isa.vector_bytes >= 32)
        self._code = Function(POINTER, POINTER, I64, I64)
        self._scratch = self._code.parameters[0]
        self._uniforms: dict[int, int] = {}  # these two have offsets in scratch
        self._slots: dict[int, int] = {}
        self._totals = {
            index: self._total(each)
            for index, each in self._looped.items()
            if each.op in (Op.ADD_INTO, Op.MAXIMUM_INTO)
        }
        self._held = {
            index: self._code.variable((self._scratch + x.offset).load(x.element * LANES))
            for index, x in self._totals.items()
            if x.count == LANES
        }
        self._name = frame.module.add_once("elements", self._loop()) if self._looped else None

    def start(self) -> None:
        scratch = self._frame.scratch
        write_uniforms(self._frame, self._uniforms)
        for slot, offset in self._slots.items():
            (scratch + offset).store(self._frame.slot(slot))
        for total in self._totals.values():
            fill(scratch + total.offset, total.count * total.element.size)

    def run(self, first: Index, stop: Index, sums: Value) -> None:
        """`sums` has the product's, from pixel `first` on."""
        if self._name:
            self._frame.code.call(self._name, self._frame.scratch, sums, first, stop)

    def finish(self) -> None:
        code = self._frame.code
        for total in self._totals.values():
            slot, start = self._frame.slot(total.effect.slot), self._frame.scratch + total.offset
            operation = "add" if total.effect.op is Op.ADD_INTO else "max"
            whole = code.variable(0)
            with code.loop(0, total.count) as index:
                position = self._order.position(index, total.element.bits)
                value = start.item(position, total.element).to(I64)
                if total.effect.level:
                    Record(slot).update(index, operation, value)
                else:
                    whole.set(total.combine(whole.get(), value))
            if not total.effect.level:
                Record(slot).update(0, operation, whole.get())

    def _total(self, effect: Instruction) -> _Total:
        count = self._kernel.channels if effect.level else LANES
        terms = self._kernel.pixels * self._kernel.channels // count
        is_wide = effect.op is Op.ADD_INTO and effect.number * terms > INT32
        element = I64 if is_wide else integer(effect.bits)
        return _Total(effect, self._frame.reserve(count * element.size), element, count)

    def _loop(self) -> Function:
        code, channels = self._code, self._kernel.channels
        _, sums, first, stop = code.parameters
        values: dict[int, Value] = {}
        by_pixel = [index for index, each in self._looped.items() if each.level is Level.PIXEL]
        with code.loop(first, stop) as pixel:
            for index in by_pixel:
                self._run(index, values, code.value(pixel, I64), 0)
            with code.loop(0, channels, LANES) as channel:
                for index, each in self._looped.items():
                    if each.op is Op.PRODUCT:
                        start = sums + ((pixel - first) * channels + channel) * I32.size
                        values[index] = start.load(I32 * LANES)
                    elif each.level is not Level.PIXEL:
                        self._run(index, values, code.value(pixel, I64), channel)
        for index, held in self._held.items():
            (self._scratch + self._totals[index].offset).store(held.get())
        return code

    def _run(self, index: int, values: dict[int, Value], pixel: Value, channel: Index) -> None:
        each, channels = self._looped[index], self._kernel.channels
        operands = [values[i] if i in values else self._uniform(i, channel) for i in each.operands]
        if each.op is Op.PIXEL:
            values[index] = pixel.to(I32)
        elif index in self._totals:
            self._fold(index, operands[0], channel)
        elif each.op is Op.STORE:
            value = spread(self._order.natural(operands[0], each.bits), LANES)
            operations.write(*self._slot(each), pixel * channels + channel, value)
        elif each.op in (Op.LOAD, Op.LOAD_PIXEL):
            element = (operands[0].to(I64) if operands else pixel) * channels + channel
            value = operations.read(*self._slot(each), element, each.bits, LANES)
            values[index] = self._order.arranged(value, each.bits)
        elif each.op is Op.GATHER:
            values[index] = self._gather(each, operands[0])
        else:
            values[index] = operations.compute(each, operands, self._order)

    def _fold(self, index: int, value: Value, channel: Index) -> None:
        total = self._totals[index]
        value = spread(self._order.cast(value, total.element), LANES)
        if held := self._held.get(index):
            held.set(total.combine(held.get(), value))
        else:
            place = self._scratch + total.offset + channel * total.element.size
            place.store(total.combine(place.load(value.type), value))

    def _gather(self, each: Instruction, indices: Value) -> Value:
        slot, dtype = self._slot(each)
        if not indices.type.lanes:
            return operations.read(slot, dtype, indices, each.bits)
        result = self._code.value(0, integer(each.bits) * LANES)
        indices = self._order.natural(indices, indices.type.bits)
        for lane in range(LANES):
            value = operations.read(slot, dtype, indices.lane(lane), each.bits)
            result = result.with_lane(lane, value)
        return self._order.arranged(result, each.bits)

    def _uniform(self, index: int, channel: Index) -> Value:
        """It is loaded where it is used: there are more of them than registers."""
        each = self._kernel.instructions[index]
        element = integer(each.bits)
        if each.op is Op.CONSTANT:
            return self._code.value(each.number, element)
        if index not in self._uniforms:
            count = self._kernel.channels if each.level else 1
            self._uniforms[index] = self._frame.reserve(count * element.size)
        start = self._scratch + self._uniforms[index]
        if each.level:
            value = (start + channel * element.size).load(element * LANES)
            return self._order.arranged(value, each.bits)
        return start.load(element)

    def _slot(self, each: Instruction) -> tuple[Value, str]:
        if each.slot not in self._slots:
            self._slots[each.slot] = self._frame.reserve(POINTER.size)
        with self._code.at_entry():
            address = (self._scratch + self._slots[each.slot]).load(POINTER)
        return address, self._kernel.slots[each.slot]
