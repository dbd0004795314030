"""Staircases: tensors that take a few values, by where one float tensor lies among edges.

A comparison, a sign or a rounding starts one. Any step on staircases of one source gives another,
whose values are the step's own float32 results. So a staircase is exact, however it is spelt.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from popcnn.graph.monotone import is_monotone
from popcnn.graph.operations import Operation, WithConstant
from popcnn.graph.tensor import Array
from popcnn.transforms.recognize.steps import narrowed, next_up, tabulate

# A byte less its zero point lies within this, with room to see that a clip has flattened the ends.
_ROUNDING_REACH = 260
_SIGN_EDGES = np.array([[0], [np.finfo(np.float32).smallest_subnormal]], np.float32)


@dataclass(frozen=True, eq=False)
class Stair:
    """Its value is `values[n]`, where `n` counts the edges for which `source >= edge`.

    While it is `open`, its first and last values only bound those of the further steps.
    """

    source: str
    edges: Array  # a table whose columns ascend
    values: Array  # a table with one more row
    open: bool = False

    @property
    def is_bare_sign(self) -> bool:
        """Whether 0 alone has the middle one of three values."""
        if not np.array_equal(self.edges, _SIGN_EDGES):
            return False
        low, middle, high = self.values
        return bool((np.sign(middle - low) * np.sign(high - middle) > 0).all())

    @property
    def rounded_range(self) -> tuple[int, int] | None:
        """The least and greatest integer, if the edges are those of rounding to nearest."""
        low, high = np.rint(self.edges[[0, -1], 0].clip(-_ROUNDING_REACH, _ROUNDING_REACH))
        expected = _rounding_edges(np.arange(low, high + 1))
        return (int(low) - 1, int(high)) if np.array_equal(self.edges, expected) else None

    def joining(self, level: int, neighbour: int) -> Stair:
        """The staircase in which one level has the value of another."""
        values = self.values.copy()
        values[level] = values[neighbour]
        return _compact(replace(self, values=values))


def of_sign(source: str) -> Stair:
    return Stair(source, _SIGN_EDGES, np.array([[-1], [0], [1]], np.float32))


def of_comparison(source: str, comparison: WithConstant) -> Stair | None:
    limits = narrowed(comparison.values)
    if np.isnan(limits).any() or not np.isfinite(limits).any():
        return None
    # An infinite limit makes a constant channel. It keeps the others' values, and so stays a sign.
    with_zero = replace(comparison, values=np.zeros(1, np.float32))
    values = tabulate(with_zero, np.array([[-1], [0], [1]], np.float32))
    stair = _compact(Stair(source, np.stack([limits, next_up(limits)]), values))
    # Nothing lies above +inf, and no edge says so.
    is_strict = values[1, 0] != values[2, 0]
    return None if is_strict and np.isposinf(limits).any() else stair


def of_rounding(source: str, low: float, high: float) -> Stair:
    """For a source that lies from `low` to `high`."""
    integers = np.arange(-_ROUNDING_REACH, _ROUNDING_REACH + 1)
    values = np.concatenate([[-np.inf], integers[:-1], [np.inf]]).clip(np.rint(low), np.rint(high))
    return _compact(Stair(source, _rounding_edges(integers), values[:, None].astype("f"), True))


def after_step(operation: Operation, operands: Sequence[Stair | Array]) -> Stair | None:
    """The result of a step on staircases and on constants, which are tables of one row."""
    stairs = [x for x in operands if isinstance(x, Stair)]
    if len({stair.source for stair in stairs}) != 1:
        return None
    is_open = any(stair.open for stair in stairs)
    if is_open and not is_monotone(operation):
        return None
    edges, values = _on_common_edges(stairs)
    tables = [values.pop(0) if isinstance(x, Stair) else x for x in operands]
    return _compact(Stair(stairs[0].source, edges, tabulate(operation, *tables), is_open))


def _rounding_edges(integers: Array) -> Array:
    """The least floats that round to these. Ties go to even."""
    halves = (integers - 0.5).astype(np.float32)
    return np.where(integers % 2 == 0, halves, next_up(halves))[:, None]


def _on_common_edges(stairs: list[Stair]) -> tuple[Array, list[Array]]:
    if all(np.array_equal(stair.edges, stairs[0].edges) for stair in stairs[1:]):
        return stairs[0].edges, [stair.values for stair in stairs]
    columns = max(stair.edges.shape[1] for stair in stairs)
    edges = np.concatenate([np.broadcast_to(x.edges, (len(x.edges), columns)) for x in stairs])
    order = np.argsort(edges, axis=0)
    edges = np.take_along_axis(edges, order, axis=0)
    owners = np.repeat(np.arange(len(stairs)), [len(stair.edges) for stair in stairs])[order]
    # Nothing lies between equal edges, so such a level takes the value of the next that is real.
    levels = np.arange(len(edges) + 1)[:, None]
    empty = np.pad(edges[1:] == edges[:-1], ((1, 1), (0, 0)))
    real = np.minimum.accumulate(np.where(empty, len(edges), levels)[::-1])[::-1]
    values = []
    for number, stair in enumerate(stairs):
        passed = np.pad((owners == number).cumsum(axis=0), ((1, 0), (0, 0)))
        values.append(np.take_along_axis(stair.values, np.take_along_axis(passed, real, 0), 0))
    return edges, values


def _compact(stair: Stair) -> Stair:
    """Without the edges at which nothing changes. Flat ends close an open staircase."""
    changes = (stair.values[1:] != stair.values[:-1]).any(axis=1)
    if stair.open and (changes[0] or changes[-1]):
        return stair
    values = stair.values[np.concatenate([[True], changes])]
    return Stair(stair.source, narrowed(stair.edges[changes]), narrowed(values))
