"""A pool's running result for one word of channels, while the epilogue goes through its window."""

from __future__ import annotations

import numpy as np

from popcnn.backends.cpu.elementwise import Word
from popcnn.backends.cpu.ir import F32, I32, I64, Index, Value, integer
from popcnn.backends.cpu.layouts import number_type
from popcnn.graph.monotone import never_falls
from popcnn.graph.operations import (
    IntegerMean,
    MaxPool,
    MeanPool,
    Operation,
)
from popcnn.graph.tensor import BINARY, FLOAT32, LARGEST_INTEGER, TensorType
from popcnn.plan.stage import Stage


class Maximum:
    """As `np.maximum`, so NaN wins, unless it `skips_nan`."""

    def __init__(self, word: Word, tensor: TensorType, skips_nan: bool = False) -> None:
        self._keeps_nan = tensor.format == FLOAT32 and not skips_nan
        self._kind, code, type = tensor.format, word.scope.code, number_type(tensor)
        if tensor.format == BINARY:
            self._most = code.variable(0, integer(word.lanes))
        else:
            least = -np.inf if type.is_float else tensor.format.low
            self._most = code.variable(least, type * word.lanes)

    def meet(self, value: Value) -> None:
        most = self._most.get()
        if self._kind == BINARY:
            self._most.set(most | value)
            return
        larger = (value > most).choose(value, most)
        if self._keeps_nan:  # all bits set is a NaN, and no value is larger than one
            is_nan = value.differs(value).to(I32)
            larger = (larger.as_lanes(I32) | is_nan).as_lanes(F32)
        self._most.set(larger)

    def end_row(self) -> None:
        pass

    def result(self, cells: Index) -> Value:
        return self._most.get()


class Mean:
    """It sums row by row, so that a global pool's rounding error stays small."""

    def __init__(self, word: Word, pool: MeanPool) -> None:
        self._pool = pool
        self._row, self._total = (word.scope.code.variable(0, F32 * word.lanes) for _ in range(2))

    def meet(self, value: Value) -> None:
        self._row.set(self._row.get() + value)

    def end_row(self) -> None:
        self._total.set(self._total.get() + self._row.get())
        self._row.set(0)

    def result(self, cells: Index) -> Value:
        """`cells` of the window lay on the map."""
        total = self._total.get()
        count = total.code.value(
            self._pool.window.taps if self._pool.counts_padding else cells, I64
        )
        return total / count.to(F32).broadcast(total.type.lanes)


class RoundedMean:
    """The total starts so high that it ends positive, where division floors."""

    def __init__(self, word: Word, tensor: TensorType, taps: int) -> None:
        self._tensor, self._taps, self._lift = tensor, taps, max(tensor.bound, 255)
        self._type = I32 if (2 * self._lift + 1) * taps <= LARGEST_INTEGER else I64
        start = self._lift * taps + taps // 2
        self._total = word.scope.code.variable(start, self._type * word.lanes)

    def meet(self, value: Value) -> None:
        self._total.set(self._total.get() + value.to(self._type))

    def end_row(self) -> None:
        pass

    def result(self, cells: Index) -> Value:
        return (self._total.get() // self._taps - self._lift).to(number_type(self._tensor))


Running = Maximum | Mean | RoundedMean


def start_pool(pool: Operation, word: Word, tensor: TensorType) -> Running:
    if isinstance(pool, IntegerMean):
        return RoundedMean(word, tensor, pool.window.taps)
    return Mean(word, pool) if isinstance(pool, MeanPool) else Maximum(word, tensor)


def pools_sums(stage: Stage) -> bool:
    """Whether the maximum of the sums gives the same bits, so that the epilogue need run once.

    It does where only the pool is stored, after a chain of steps that never fall.
    """
    if (stage.conv is None or stage.conv.kernel.weights == BINARY) or len(stage.pools) != 1:
        return False
    chain = zip(stage.values, stage.nodes, strict=False)
    return (
        isinstance(stage.pools[0].operation, MaxPool)
        and all(store.value == stage.pools[0].name for store in stage.stores)
        and all(node.operands == (before,) for before, node in chain)
        and all(never_falls(node.operation) for node in stage.epilogue)
    )
