"""The instructions that only compute, on scalars or on vectors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from popcnn.backends.cpu.ir import I1, I32, I64, Index, Type, Value, integer
from popcnn.integer.cpu.lanes import LaneOrder
from popcnn.integer.program.kernel import Instruction, Op

_OPCODES = {
    Op.ADD: "add",
    Op.SUBTRACT: "sub",
    Op.MULTIPLY: "mul",
    Op.DIVIDE: "udiv",
    Op.AND: "and",
    Op.XOR: "xor",
    Op.SHIFT_LEFT: "shl",
    Op.SHIFT_RIGHT: "ashr",
    Op.SHIFT_RIGHT_UNSIGNED: "lshr",
}
_EXTREMES = {Op.MINIMUM: "smin", Op.MAXIMUM: "smax"}


def compute(each: Instruction, operands: Sequence[Value], order: LaneOrder) -> Value:
    """Scalar operands are broadcast if another is a vector."""
    lanes, element = max(x.type.lanes for x in operands), integer(each.bits)
    if each.op is Op.IF_LESS:
        a, b, then, otherwise = operands
        if a.type.lanes or b.type.lanes:
            a, b = spread(a, lanes), spread(b, lanes)
        is_less = a < b
        if a.type.bits != each.bits:
            is_less = order.arranged(order.natural(is_less, a.type.bits), each.bits)
        return is_less.choose(spread(then, lanes), spread(otherwise, lanes))
    if each.op is Op.BIT_LENGTH:
        return operands[0].type.bits - order.cast(_flagged("ctlz", operands[0]), I32)
    a, *others = (spread(order.cast(x, element), lanes) for x in operands)
    if each.op is Op.CAST:
        return a
    if each.op is Op.ABSOLUTE:
        return _flagged("abs", a)
    if each.op in _EXTREMES:
        return extreme(each.op, a, others[0])
    return a.binary("mul" if each.op is Op.MULTIPLY_WIDE else _OPCODES[each.op], others[0])


def extreme(op: Op, a: Value, b: Value) -> Value:
    return a.code.intrinsic(f"llvm.{_EXTREMES[op]}.{a.type.suffix}", a.type, a, b)


def spread(x: Value, lanes: int) -> Value:
    return x if x.type.lanes == lanes else x.broadcast(lanes)


def read(slot: Value, dtype: str, index: Index, bits: int, lanes: int = 0) -> Value:
    """From element `index` on."""
    stored = _stored_type(dtype)
    if isinstance(index, Value):
        index = index.to(I64)
    value = (slot + index * stored.size).load(stored * lanes)
    return value.to(integer(bits), signed=dtype != "uint8")


def write(slot: Value, dtype: str, index: Index, value: Value) -> None:
    stored = _stored_type(dtype)
    (slot + index * stored.size).store(value.to(stored))


def _stored_type(dtype: str) -> Type:
    return integer(8 * np.dtype(dtype).itemsize)


def _flagged(name: str, x: Value) -> Value:
    """An intrinsic whose flag, if it were set, would leave one case undefined."""
    return x.code.intrinsic(f"llvm.{name}.{x.type.suffix}", x.type, x, x.code.value(0, I1))
