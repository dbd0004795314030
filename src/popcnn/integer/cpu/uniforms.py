"""The instructions that run once. Each thread computes them for itself, a channel at a time."""

from __future__ import annotations

from collections.abc import Mapping

from popcnn.backends.cpu.ir import I32, I64, Index, Value, integer
from popcnn.integer.cpu import operations
from popcnn.integer.cpu.frame import Frame
from popcnn.integer.cpu.lanes import LaneOrder
from popcnn.integer.program.kernel import Level, Op


def write_uniforms(frame: Frame, wanted: Mapping[int, int]) -> None:
    """`wanted` has the offsets in scratch where instructions must leave their results."""
    _Uniforms(frame, wanted).write()


class _Uniforms:
    """A LARGEST needs all channels, so what depends on it belongs to a later pass over them."""

    def __init__(self, frame: Frame, wanted: Mapping[int, int]) -> None:
        self._frame, self._places = frame, dict(wanted)
        self._instructions = frame.kernel.instructions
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
                    size = frame.kernel.channels * source.bits // 8
                    self._places[operand] = frame.reserve(size)

    def write(self) -> None:
        for current in sorted(set(self._passes.values())):
            members = [index for index, number in self._passes.items() if number == current]
            by_channel = [index for index in members if self._instructions[index].level]
            self._run([i for i in members if self._instructions[i].level is Level.SCALAR], 0)
            if by_channel:
                with self._frame.code.loop(0, self._frame.kernel.channels) as channel:
                    self._run(by_channel, channel)

    def _run(self, indices: list[int], channel: Index) -> None:
        frame, stores = self._frame, []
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
            with frame.code.when(frame.part.equals(0)):
                for slot, value in stores:
                    operations.write(frame.slot(slot), frame.kernel.slots[slot], channel, value)

    def _result(self, index: int, operands: list[Value], channel: Index) -> Value:
        frame, each = self._frame, self._instructions[index]
        if each.op is Op.CONSTANT:
            return frame.code.value(each.number, integer(each.bits))
        if each.op is Op.CHANNEL:
            return frame.code.value(channel, I64).to(I32)
        if each.op in (Op.LOAD, Op.GATHER):
            slot, dtype = frame.slot(each.slot), frame.kernel.slots[each.slot]
            return operations.read(slot, dtype, operands[0] if operands else channel, each.bits)
        return operations.compute(each, operands, LaneOrder())

    def _largest(self, index: int) -> Value:
        code = self._frame.code
        largest = code.variable(0, integer(self._instructions[index].bits))
        with code.loop(0, self._frame.kernel.channels) as channel:
            value = self._operand(index, {}, channel)
            largest.set(operations.extreme(Op.MAXIMUM, largest.get(), value))
        return largest.get()

    def _operand(self, index: int, values: dict[int, Value], channel: Index) -> Value:
        if index in self._scalars:
            return self._scalars[index]
        if index in values:
            return values[index]
        return self._place(index, channel).load(integer(self._instructions[index].bits))

    def _place(self, index: int, channel: Index) -> Value:
        size = self._instructions[index].bits // 8
        return self._frame.scratch + self._places[index] + channel * size
