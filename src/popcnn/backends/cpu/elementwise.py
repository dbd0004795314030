"""The epilogue's table: each operation on one word of channels, in registers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from popcnn.backends.cpu import primitives
from popcnn.backends.cpu.ir import F32, I1, I32, I64, Index, Type, Value, integer
from popcnn.backends.cpu.layouts import WORD, number_type, register_lanes
from popcnn.backends.cpu.scope import Scope
from popcnn.backends.rounding import pad_last
from popcnn.graph import expressions
from popcnn.graph import operations as ops
from popcnn.graph.tensor import BINARY, FLOAT32, Array, TensorType
from popcnn.plan.raw_sums import integer_levels


@dataclass(frozen=True)
class Word:
    """Up to WORD channels, from `first + offset`. Neighbours share `first`, and so an address."""

    scope: Scope
    first: Index
    offset: int
    count: int

    @property
    def channel(self) -> Index:
        return self.first + self.offset

    @property
    def lanes(self) -> int:
        return register_lanes(self.count)

    def table(self, key: object, make: Callable[[], Array], type: Type, row: Index = 0) -> Value:
        """These channels of a constant whose last axis is the channel. `row` is in elements."""
        table = self.scope.constant(key, lambda: pad_last(make().astype(type.dtype), WORD))
        start = table + (row + self.first) * type.size
        return (start + self.offset * type.size).load(type * self.lanes)

    def floats(self, values: Array) -> Value:
        return self.table(id(values), lambda: values, F32)

    def integers(self, values: Array, type: Type) -> Value:
        """From one value, or one a channel. They wrap round to the type."""
        if values.min() == values.max():
            return self.scope.code.value(int(values[0]), type * self.lanes)
        return self.table((id(values), type), lambda: values, type)

    def bits(self, passed: Value) -> Value:
        """Packs a comparison, with 0 for the lanes that hold no channel."""
        bits = passed.view(integer(self.lanes))
        return bits if self.count == self.lanes else bits & (1 << self.count) - 1


def words_of(scope: Scope, first: Index, channels: int) -> list[Word]:
    return [Word(scope, first, at, min(channels - at, WORD)) for at in range(0, channels, WORD)]


def as_floats(x: Value, tensor: TensorType) -> Value:
    if tensor.format != BINARY:
        return x.to(F32)
    return x.view(I1 * x.type.bits).choose(x.code.value(1.0, F32 * x.type.bits), -1.0)


@dataclass(frozen=True)
class Step:
    """An operation's operands in registers, with the graph's types for the first and the result."""

    word: Word
    operands: list[Value]
    source: TensorType
    result: TensorType


def _threshold(operation: ops.Threshold, step: Step) -> Value:
    (x,) = step.operands
    if step.source.format == FLOAT32:
        return step.word.bits(x >= step.word.floats(operation.levels))
    key, type = (operation, step.source), number_type(step.source)
    failing = step.word.table(key, lambda: integer_levels(operation, step.source) - 1, type)
    return step.word.bits(x > failing)


def _add(operation: ops.Add, step: Step) -> Value:
    x, shortcut = (operand.to(number_type(step.result)) for operand in step.operands)
    if operation.channels == step.result.channels:
        return x + shortcut
    code, word = x.code, step.word
    left = code.value(operation.channels - word.channel, I64).to(I32).broadcast(word.lanes)
    return (code.vector(I32, range(word.lanes)) < left).choose(x + shortcut, x)


def _truncate(operation: ops.Truncate, step: Step) -> Value:
    (x,) = step.operands
    x = x.equals(x).choose(x, 0.0)
    x = (x < operation.bound).choose(x, operation.bound)
    x = (x > -operation.bound).choose(x, -operation.bound)
    return x.to(I32).to(number_type(step.result))


def _quantize(operation: ops.Quantize, step: Step) -> Value:
    low, high = float(-operation.zero), float(255 - operation.zero)
    x = step.operands[0] * float(operation.factor)
    x = (x > low).choose(x, low)
    x = (x < high).choose(x, high)
    return (x + primitives.ROUNDER).as_lanes(I32).to(number_type(step.result)) + operation.zero


def _rescale(operation: ops.Rescale, step: Step) -> Value:
    word, shift = step.word, operation.shift
    total, shifted = (I64 if is_wide else I32 for is_wide in operation.needs_64_bits(step.source))
    x = step.operands[0].to(total) * word.integers(operation.factors, I32).to(total)
    x = (x + word.integers(operation.biases, total)).binary("ashr", shift).to(shifted)
    least, most = (end >> shift for end in operation.reach(step.source))
    if least < operation.low:
        x = (x > operation.low).choose(x, operation.low)
    if most > operation.high:
        x = (x < operation.high).choose(x, operation.high)
    return x.to(number_type(step.result))


_ON_INTEGERS: dict[type[ops.Operation], Callable[[Any, Step], Value]] = {
    ops.Add: _add,
    ops.AsFloat: lambda _, step: as_floats(step.operands[0], step.source),
    ops.Quantize: _quantize,
    ops.Rescale: _rescale,
    ops.Threshold: _threshold,
    ops.Truncate: _truncate,
}


def compute(operation: ops.Operation, step: Step) -> Value:
    if not isinstance(operation, ops.Elementwise):
        return _ON_INTEGERS[type(operation)](operation, step)

    def constant(value: Array | float) -> Value:
        if isinstance(value, float):
            return step.word.scope.code.value(value, F32 * step.word.lanes)
        return step.word.floats(value)

    operands = [x.to(F32) for x in step.operands]
    return expressions.interpret(operation.expression, operands, constant, primitives.PRIMITIVES)
