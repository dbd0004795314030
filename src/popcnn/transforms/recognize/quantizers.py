"""Quantizers: tensors that take a few values, by where one float tensor lies among thresholds.

    sign(x)                thresholds: 0, the least float above 0      values: -1, 0, 1
    sign(x) + 0.1          the same                                    values: -0.9, 0.1, 1.1
    sign(sign(x) + 0.1)    thresholds: 0                               values: -1, 1

A comparison, a sign or a rounding starts one. An element-wise step on quantizers of one source
gives another, whose values are the step's own float32 results. So a quantizer is exact, ties
included, however it is spelt. Nothing here edits the graph.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Node
from popcnn.graph.monotone import is_monotone
from popcnn.graph.rewriter import Rewriter
from popcnn.graph.tensor import Array
from popcnn.transforms.ranges import MonotoneChain
from popcnn.transforms.tables import collapsed, next_up, tabulate

COMPARISONS = ("less", "less_equal", "equal")

# Any uint8 less its zero point lies within this, with room to see that a clip has cut off the ends.
_ROUNDING_RANGE = 260
_SIGN_THRESHOLDS = np.array([[0], [np.finfo(np.float32).smallest_subnormal]], np.float32)
_SIGN_VALUES = np.array([[-1], [0], [1]], np.float32)


@dataclass(frozen=True, eq=False)
class Quantizer:
    """Its value is `values[n]`, where `n` counts the thresholds with `source >= threshold`.

    A rounding has endless levels until it is clipped. Such a quantizer is `unbounded`: its first
    and last values only bound those of the levels that the table leaves out.
    """

    source: str
    thresholds: Array  # a table whose columns ascend
    values: Array  # a table with one more row
    unbounded: bool = False

    @property
    def is_bare_sign(self) -> bool:
        """Whether 0 alone has the middle one of three values."""
        if not np.array_equal(self.thresholds, _SIGN_THRESHOLDS):
            return False
        low, middle, high = self.values
        return bool((np.sign(middle - low) * np.sign(high - middle) > 0).all())

    @property
    def rounded_range(self) -> tuple[int, int] | None:
        """The least and greatest integer, if the thresholds are those of rounding to nearest."""
        low, high = np.rint(self.thresholds[[0, -1], 0].clip(-_ROUNDING_RANGE, _ROUNDING_RANGE))
        expected = rounding_thresholds(np.arange(low, high + 1))
        return (int(low) - 1, int(high)) if np.array_equal(self.thresholds, expected) else None

    def merging(self, level: int, into: int) -> Quantizer:
        """The quantizer in which one level has the value of its neighbour."""
        values = self.values.copy()
        values[level] = values[into]
        return _compact(replace(self, values=values))


def of_sign(source: str) -> Quantizer:
    return Quantizer(source, _SIGN_THRESHOLDS, _SIGN_VALUES)


def of_comparison(source: str, comparison: ops.WithConstant) -> Quantizer | None:
    limits = collapsed(comparison.values)
    if np.isnan(limits).any() or not np.isfinite(limits).any():
        return None
    # Its results below, at and above the limit. A channel with an infinite limit is constant, but
    # gets the same table as the others, so that the whole can still be binary.
    values = tabulate(replace(comparison, values=np.zeros(1, np.float32)), _SIGN_VALUES)
    is_strict = values[1, 0] != values[2, 0]
    if is_strict and np.isposinf(limits).any():
        return None  # nothing lies above +inf, and no threshold says so
    return _compact(Quantizer(source, np.stack([limits, next_up(limits)]), values))


def of_magnitude(quantizer: Quantizer, source: str) -> Quantizer | None:
    """A quantizer of `abs(source)` as one of `source`, so that `sign(x) * (abs(x) > t)` is one."""
    thresholds, values = quantizer.thresholds, quantizer.values
    if quantizer.unbounded or not ((thresholds > 0) & (thresholds < np.inf)).all():
        return None
    mirrored = np.concatenate([next_up(-thresholds[::-1]), thresholds])
    return Quantizer(source, mirrored, np.concatenate([values[:0:-1], values]))


def of_rounding(source: str, low: float, high: float) -> Quantizer:
    """For a source that lies from `low` to `high`."""
    integers = np.arange(-_ROUNDING_RANGE, _ROUNDING_RANGE + 1)
    values = np.concatenate([[-np.inf], integers[:-1], [np.inf]]).clip(np.rint(low), np.rint(high))
    table = values[:, None].astype(np.float32)
    return _compact(Quantizer(source, rounding_thresholds(integers), table, unbounded=True))


def after_step(operation: ops.Operation, operands: Sequence[Quantizer | Array]) -> Quantizer | None:
    """The result of an element-wise step on quantizers and constants (tables of one row)."""
    quantizers = [x for x in operands if isinstance(x, Quantizer)]
    if len({x.source for x in quantizers}) != 1:
        return None
    unbounded = any(x.unbounded for x in quantizers)
    if unbounded and not is_monotone(operation):
        return None
    thresholds, values = _on_common_thresholds(quantizers)
    tables = [values.pop(0) if isinstance(x, Quantizer) else x for x in operands]
    results = tabulate(operation, *tables)
    return _compact(Quantizer(quantizers[0].source, thresholds, results, unbounded))


def rounding_thresholds(integers: Array) -> Array:
    """The least floats that round to these. Ties go to even."""
    ties = (integers - 0.5).astype(np.float32)
    return np.where(integers % 2 == 0, ties, next_up(ties))[:, None]


def _on_common_thresholds(quantizers: list[Quantizer]) -> tuple[Array, list[Array]]:
    """All their thresholds in one table, and each quantizer's values between those."""
    tables = [x.thresholds for x in quantizers]
    if all(np.array_equal(table, tables[0]) for table in tables[1:]):
        return tables[0], [x.values for x in quantizers]
    columns = max(table.shape[1] for table in tables)
    thresholds = np.concatenate([np.broadcast_to(x, (len(x), columns)) for x in tables])
    order = np.argsort(thresholds, axis=0)
    thresholds = np.take_along_axis(thresholds, order, axis=0)
    owners = np.repeat(np.arange(len(tables)), [len(table) for table in tables])[order]
    # Nothing lies between equal thresholds, so such a level takes the value of the next real one.
    levels = np.arange(len(thresholds) + 1)[:, None]
    empty = np.pad(thresholds[1:] == thresholds[:-1], ((1, 1), (0, 0)))
    real = np.minimum.accumulate(np.where(empty, len(thresholds), levels)[::-1])[::-1]
    values = []
    for number, quantizer in enumerate(quantizers):
        own_levels = np.pad((owners == number).cumsum(axis=0), ((1, 0), (0, 0)))
        rows = np.take_along_axis(own_levels, real, axis=0)
        values.append(np.take_along_axis(quantizer.values, rows, axis=0))
    return thresholds, values


def _compact(quantizer: Quantizer) -> Quantizer:
    """Without the thresholds at which nothing changes. If both ends are flat, it is bounded."""
    changes = (quantizer.values[1:] != quantizer.values[:-1]).any(axis=1)
    if quantizer.unbounded and (changes[0] or changes[-1]):
        return quantizer
    values = quantizer.values[np.concatenate([[True], changes])]
    return Quantizer(quantizer.source, collapsed(quantizer.thresholds[changes]), collapsed(values))


class MaskedAssignments:
    """Follows signs that are made by assignment, as in `x[x >= 0] = 1` and then `x[x < 0] = -1`.

    Until the last assignment, the tensor still holds the source's own value on some levels. It is
    kept as a partial quantizer, with NaN for those.
    """

    def __init__(self, quantizers: Mapping[str, Quantizer], constants: Mapping[str, Array]) -> None:
        self._quantizers, self._constants = quantizers, constants
        self._partial: dict[str, Quantizer] = {}

    def quantizer_of(self, node: Node) -> Quantizer | None:
        """The step's quantizer, if none of the source's own values is left in it."""
        first = node.operands[0]
        match node.operation:
            case ops.Select() if first in self._quantizers:
                return self._if_complete(node.name, self._selected(node, self._quantizers[first]))
            case ops.WithConstant(function) as step if function in COMPARISONS:
                return _compared(self._partial[first], step) if first in self._partial else None
            case ops.Clip(low, high) if first in self._partial:  # `x[x <= 0] = 0` has become one
                return self._if_complete(node.name, _clipped(self._partial[first], low, high))
        return None

    def _if_complete(self, name: str, quantizer: Quantizer | None) -> Quantizer | None:
        if quantizer and np.isnan(quantizer.values).any():
            self._partial[name] = quantizer
            return None
        return quantizer

    def _selected(self, node: Node, mask: Quantizer) -> Quantizer | None:
        branches = [x for name in node.operands[1:] if (x := self._branch(name, mask)) is not None]
        return after_step(node.operation, [mask, *branches]) if len(branches) == 2 else None

    def _branch(self, name: str, mask: Quantizer) -> Quantizer | Array | None:
        if name == mask.source:
            return np.full((1, 1), np.nan, np.float32)
        known = self._quantizers.get(name) or self._constants.get(name)
        if known is None:
            return self._partial.get(name)
        values = known.values if isinstance(known, Quantizer) else known
        return None if np.isnan(values).any() else known  # a real NaN would pass for the mark


def _compared(partial: Quantizer, comparison: ops.WithConstant) -> Quantizer | None:
    unassigned = replace(partial, values=np.isnan(partial.values).astype(np.float32))
    of_source = of_comparison(partial.source, comparison)
    of_assigned = after_step(comparison, [partial])
    if of_source is None or of_assigned is None:
        return None
    return after_step(ops.Select(), [unassigned, of_source, of_assigned])


def _clipped(partial: Quantizer, low: float | None, high: float | None) -> Quantizer | None:
    result: Quantizer | None = partial
    for limit, is_upper in ((low, False), (high, True)):
        if result and limit is not None:
            value = np.full((1, 1), limit, np.float32)
            beyond = _compared(result, ops.WithConstant("less_equal", value[0], is_upper))
            result = beyond and after_step(ops.Select(), [beyond, value, result])
    return result


def without_unreachable_levels(rewriter: Rewriter, quantizer: Quantizer) -> Quantizer:
    """One of three levels goes if no channel reaches it. So a sign of odd sums is binary."""
    if len(quantizer.values) != 3:
        return quantizer
    chain = MonotoneChain.ending_at(quantizer.source, rewriter)
    if chain.integers:
        _, counts = chain.crossings(quantizer.thresholds)
        if (counts[0] == counts[1]).all():
            return quantizer.merging(1, into=2)
    low, high = chain.limits()
    if (low >= quantizer.thresholds[0]).all():
        return quantizer.merging(0, into=1)
    if (next_up(high) <= quantizer.thresholds[1]).all():
        return quantizer.merging(2, into=1)
    return quantizer
