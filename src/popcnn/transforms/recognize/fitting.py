"""Finds one scale and bias whose rounding gives a table of thresholds on integer sums."""

from __future__ import annotations

import numpy as np

from popcnn.graph.operations import Affine
from popcnn.graph.tensor import Array
from popcnn.transforms.recognize.reach import Ancestry
from popcnn.transforms.recognize.steps import tabulate

_STEEPEST = 256.0
_HALVINGS = 48
_FAR = 1e6  # how far past the first or last symbol a result may lie


def fit_rounding(origin: Ancestry, edges: Array, symbols: Array, top: int) -> Affine | None:
    """Its results for the root, rounded and clipped to 0..`top`, are the levels' `symbols`.

    Both are monotone, so they agree everywhere if they do on both sides of every edge.
    """
    assert origin.integers
    integers, last = origin.integers, len(origin.integers) - 1
    rises, counts = origin.crossings(edges)
    ends = np.broadcast_to([[0], [last]], (2, counts.shape[1]))
    ranks = np.concatenate([counts - 1, counts, ends]).clip(0, last)
    columns = zip(counts.T, ranks.T, strict=True)
    levels = np.stack([np.searchsorted(*column, side="right") for column in columns], axis=1)
    wanted = np.take_along_axis(symbols, levels, axis=0)
    sums = integers[0] + np.where(rises, ranks, last - ranks) * integers.step
    floors = wanted - np.where(wanted == 0, _FAR, 0.5)
    ceilings = wanted + np.where(wanted == top, _FAR, 0.5)
    line = Affine(*(x.astype(np.float32) for x in _line_between(sums, floors, ceilings)))
    results = np.rint(tabulate(line, sums.astype(np.float32))).clip(0, top)
    return line if (results == wanted).all() else None


def _line_between(x: Array, floors: Array, ceilings: Array) -> tuple[Array, Array]:
    """The line with the most room. That room is concave in the slope, so bisection finds it."""
    columns = np.arange(floors.shape[1])
    x = np.broadcast_to(x, floors.shape)
    low, high = np.full(len(columns), -_STEEPEST), np.full(len(columns), _STEEPEST)
    for _ in range(_HALVINGS):
        slope = (low + high) / 2
        least, most = floors - slope * x, ceilings - slope * x
        steeper = x[least.argmax(axis=0), columns] > x[most.argmin(axis=0), columns]
        low, high = np.where(steeper, slope, low), np.where(steeper, high, slope)
    return slope, (least.max(axis=0) + most.min(axis=0)) / 2
