"""A kernel's instructions: the uniform ones once, and the others in a loop over pixels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from popcnn.backends.cpu import ir
from popcnn.backends.cpu.ir import I1, I32, I64, POINTER, Index, Record, Type, Value, integer
from popcnn.integer.cpu.tasks import TaskScope, fill
from popcnn.integer.numbers import INT32
from popcnn.integer.program.kernel import CHANNEL_MULTIPLE, Instruction, Level, Op

LANES = CHANNEL_MULTIPLE
_HALF = LANES // 2
_SPLIT = (*range(0, LANES, 2), *range(1, LANES, 2))
_JOINED = tuple(map(_SPLIT.index, range(LANES)))

_OPCODES = {
    Op.ADD: "add",
    Op.SUBTRACT: "sub",
    Op.MULTIPLY: "mul",
    Op.MULTIPLY_WIDE: "mul",
    Op.DIVIDE: "udiv",
    Op.AND: "and",
    Op.XOR: "xor",
    Op.SHIFT_LEFT: "shl",
    Op.SHIFT_RIGHT: "ashr",
    Op.SHIFT_RIGHT_UNSIGNED: "lshr",
}
_EXTREMES = {Op.MINIMUM: "smin", Op.MAXIMUM: "smax"}


class Elements:
    """The loop over pixels, 16 channels at a time.

    It finds all that it needs in scratch: its slots, its uniform values and its running totals. So
    it is a function of its own, which kernels share if they differ only in what runs once.
    """

    def __init__(self, scope: TaskScope) -> None:
        self._scope, self._kernel = scope, scope.kernel
        self._looped = {i: x for i, x in enumerate(self._kernel.instructions) if not x.is_uniform}
        self._order = _LaneOrder(splits=scope.target.isa.vector_bytes >= 32)
        self._code = ir.Function(POINTER, POINTER, I64, I64)
        self._scratch = self._code.parameters[0]
        self._uniforms: dict[int, int] = {}  # from an instruction to its offset in scratch
        self._slots: dict[int, int] = {}  # likewise, from a slot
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
        self._name = scope.module.add_once("elements", self._loop()) if self._looped else None

    def start(self) -> None:
        scratch = self._scope.scratch
        _Uniforms(self._scope, self._uniforms).write()
        for slot, offset in self._slots.items():
            (scratch + offset).store(self._scope.slot(slot))
        for total in self._totals.values():
            fill(scratch + total.offset, total.count * total.element.size)

    def run(self, first: Index, stop: Index, sums: Value) -> None:
        """`sums` are those of the kernel's convolution, from pixel `first` on."""
        if self._name:
            self._scope.code.call(self._name, self._scope.scratch, sums, first, stop)

    def finish(self) -> None:
        code = self._scope.code
        for total in self._totals.values():
            slot, start = self._scope.slot(total.effect.slot), self._scope.scratch + total.offset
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
        return _Total(effect, self._scope.reserve(count * element.size), element, count)

    def _loop(self) -> ir.Function:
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
            value = _spread(self._order.natural(operands[0], each.bits), LANES)
            _write(*self._slot(each), pixel * channels + channel, value)
        elif each.op in (Op.LOAD, Op.LOAD_PIXEL):
            element = (operands[0].to(I64) if operands else pixel) * channels + channel
            value = _read(*self._slot(each), element, each.bits, LANES)
            values[index] = self._order.arranged(value, each.bits)
        elif each.op is Op.GATHER:
            values[index] = self._gather(each, operands[0])
        else:
            values[index] = _compute(each, operands, self._order)

    def _fold(self, index: int, value: Value, channel: Index) -> None:
        total = self._totals[index]
        value = _spread(self._order.cast(value, total.element), LANES)
        if held := self._held.get(index):
            held.set(total.combine(held.get(), value))
        else:
            place = self._scratch + total.offset + channel * total.element.size
            place.store(total.combine(place.load(value.type), value))

    def _gather(self, each: Instruction, indices: Value) -> Value:
        slot, dtype = self._slot(each)
        if not indices.type.lanes:
            return _read(slot, dtype, indices, each.bits)
        result = self._code.value(0, integer(each.bits) * LANES)
        indices = self._order.natural(indices, indices.type.bits)
        for lane in range(LANES):
            value = _read(slot, dtype, indices.lane(lane), each.bits)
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
            self._uniforms[index] = self._scope.reserve(count * element.size)
        start = self._scratch + self._uniforms[index]
        if each.level:
            value = (start + channel * element.size).load(element * LANES)
            return self._order.arranged(value, each.bits)
        return start.load(element)

    def _slot(self, each: Instruction) -> tuple[Value, str]:
        if each.slot not in self._slots:
            self._slots[each.slot] = self._scope.reserve(POINTER.size)
        with self._code.at_entry():
            address = (self._scratch + self._slots[each.slot]).load(POINTER)
        return address, self._kernel.slots[each.slot]


@dataclass(frozen=True)
class _Total:
    """A thread's part of an ADD_INTO or a MAXIMUM_INTO, in scratch."""

    effect: Instruction
    offset: int
    element: Type
    count: int  # one vector, which stays in registers, or a value for each channel

    def combine(self, a: Value, b: Value) -> Value:
        return a + b if self.effect.op is Op.ADD_INTO else a.apply("smax", b)


class _Uniforms:
    """The instructions that run once. Each thread computes them for itself, a channel at a time.

    A LARGEST needs all channels, so what depends on it belongs to a later pass over them.
    """

    def __init__(self, scope: TaskScope, wanted: Mapping[int, int]) -> None:
        """`wanted` has the offsets in scratch where instructions must leave their results."""
        self._scope, self._places = scope, dict(wanted)
        self._instructions = scope.kernel.instructions
        self._passes: dict[int, int] = {}
        self._scalars: dict[int, Value] = {}
        for index, each in enumerate(self._instructions):
            if not each.is_uniform:
                continue
            latest = max((self._passes[operand] for operand in each.operands), default=0)
            self._passes[index] = latest + (each.op is Op.LARGEST)
            for operand in each.operands:
                source = self._instructions[operand]
                is_earlier = self._passes[operand] < self._passes[index]
                if source.level and is_earlier and operand not in self._places:
                    size = scope.kernel.channels * source.bits // 8
                    self._places[operand] = scope.reserve(size)

    def write(self) -> None:
        for current in sorted(set(self._passes.values())):
            members = [index for index, number in self._passes.items() if number == current]
            by_channel = [index for index in members if self._instructions[index].level]
            self._run([i for i in members if self._instructions[i].level is Level.SCALAR], 0)
            if by_channel:
                with self._scope.code.loop(0, self._scope.kernel.channels) as channel:
                    self._run(by_channel, channel)

    def _run(self, indices: list[int], channel: Index) -> None:
        scope, stores = self._scope, []
        values: dict[int, Value] = {}
        for index in indices:
            each = self._instructions[index]
            if each.op is Op.LARGEST:
                result = self._largest(each.operands[0])
            else:
                operands = [self._operand(i, values, channel) for i in each.operands]
                if each.op is Op.STORE:
                    stores.append((each.slot, operands[0]))
                    continue
                result = self._result(index, operands, channel)
            (values if each.level else self._scalars)[index] = result
            if index in self._places:
                self._place(index, channel).store(result)
        if stores:
            with scope.code.when(scope.part.equals(0)):
                for slot, value in stores:
                    _write(scope.slot(slot), scope.kernel.slots[slot], channel, value)

    def _result(self, index: int, operands: list[Value], channel: Index) -> Value:
        scope, each = self._scope, self._instructions[index]
        if each.op is Op.CONSTANT:
            return scope.code.value(each.number, integer(each.bits))
        if each.op is Op.CHANNEL:
            return scope.code.value(channel, I64).to(I32)
        if each.op in (Op.LOAD, Op.GATHER):
            slot, dtype = scope.slot(each.slot), scope.kernel.slots[each.slot]
            return _read(slot, dtype, operands[0] if operands else channel, each.bits)
        return _compute(each, operands, _LaneOrder())

    def _largest(self, index: int) -> Value:
        code = self._scope.code
        largest = code.variable(0, integer(self._instructions[index].bits))
        with code.loop(0, self._scope.kernel.channels) as channel:
            value = self._operand(index, {}, channel)
            largest.set(largest.get().apply("smax", value))
        return largest.get()

    def _operand(self, index: int, values: dict[int, Value], channel: Index) -> Value:
        if index in self._scalars:
            return self._scalars[index]
        if index in values:
            return values[index]
        return self._place(index, channel).load(integer(self._instructions[index].bits))

    def _place(self, index: int, channel: Index) -> Value:
        size = self._instructions[index].bits // 8
        return self._scope.scratch + self._places[index] + channel * size


@dataclass(frozen=True)
class _LaneOrder:
    """The order of a vector's 64-bit lanes. If it `splits`, the even channels come first.

    Even and odd channels are the low and the high halves of the 32-bit vector's pairs, so on x86
    widening, narrowing and `pmuldq` then move nothing across lanes.
    """

    splits: bool = False

    def arranged(self, x: Value, bits: int) -> Value:
        """From the channels' order to that of values with so many bits."""
        return x.shuffle(_SPLIT) if self._applies(x, bits) else x

    def natural(self, x: Value, bits: int) -> Value:
        """The inverse."""
        return x.shuffle(_JOINED) if self._applies(x, bits) else x

    def position(self, channel: Index, bits: int) -> Index:
        if not self.splits or bits < I64.bits:
            return channel
        return (channel & -LANES) + channel % 2 * _HALF + channel % LANES // 2

    def cast(self, x: Value, element: Type) -> Value:
        if x.type.bits == element.bits or not self._applies(x, I64.bits):
            return x.to(element)
        if element is I64:
            pairs = x.as_lanes(I64)
            return ir.concatenate([half.signed_shift(32) for half in (pairs << 32, pairs)])
        even, odd = x.shuffle(range(_HALF)), x.shuffle(range(_HALF, LANES))
        picks = (lane + lane % 2 * LANES for lane in range(LANES))
        return even.as_lanes(I32).shuffle(picks, (odd << 32).as_lanes(I32))

    def _applies(self, x: Value, bits: int) -> bool:
        return self.splits and bits == I64.bits and x.type.lanes > 0


def _compute(each: Instruction, operands: Sequence[Value], order: _LaneOrder) -> Value:
    """Scalar operands are broadcast if another is a vector."""
    lanes, element = max(x.type.lanes for x in operands), integer(each.bits)
    if each.op is Op.IF_LESS:
        a, b, then, otherwise = operands
        if a.type.lanes or b.type.lanes:
            a, b = _spread(a, lanes), _spread(b, lanes)
        is_less = a < b
        if a.type.bits != each.bits:
            is_less = order.arranged(order.natural(is_less, a.type.bits), each.bits)
        return is_less.choose(_spread(then, lanes), _spread(otherwise, lanes))
    is_partial = operands[0].code.value(0, I1)  # if set, ctlz and abs leave one case undefined
    if each.op is Op.BIT_LENGTH:
        return operands[0].type.bits - order.cast(operands[0].apply("ctlz", is_partial), I32)
    a, *others = (_spread(order.cast(x, element), lanes) for x in operands)
    if each.op is Op.CAST:
        return a
    if each.op is Op.ABSOLUTE:
        return a.apply("abs", is_partial)
    if each.op in _EXTREMES:
        return a.apply(_EXTREMES[each.op], others[0])
    return a.binary(_OPCODES[each.op], others[0])


def _spread(x: Value, lanes: int) -> Value:
    return x if x.type.lanes == lanes else x.broadcast(lanes)


def _read(slot: Value, dtype: str, index: Index, bits: int, lanes: int = 0) -> Value:
    """From element `index` on."""
    stored = _stored_type(dtype)
    if isinstance(index, Value):
        index = index.to(I64)
    value = (slot + index * stored.size).load(stored * lanes)
    return value.to(integer(bits), signed=dtype != "uint8")


def _write(slot: Value, dtype: str, index: Index, value: Value) -> None:
    stored = _stored_type(dtype)
    (slot + index * stored.size).store(value.to(stored))


def _stored_type(dtype: str) -> Type:
    return integer(8 * np.dtype(dtype).itemsize)
