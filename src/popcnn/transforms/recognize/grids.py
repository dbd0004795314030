"""Finds the evenly spaced values that quantised weights lie on, from the floats alone.

A source's own scales are gone by now, and a batch norm may have been folded in. So each filter
gets the coarsest grid that holds its weights, to within their rounding.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Node
from popcnn.graph.rewriter import Rewriter, as_pass
from popcnn.graph.tensor import FLOAT32, INT8, Array
from popcnn.graph.weights import Weights

# A weight may be off by either of these. A straight-through estimator leaves errors of the first
# size, if its latent weights are far larger than their step.
_STEP_ERROR = 2e-5  # of a step
_RANGE_ERROR = 1e-6  # of a filter's range
_MOST_STEPS = 255
_SAMPLE = 15  # weights of each row that are tried first
_ROWS_AT_ONCE = 256
_BLOCKS = (256, 128, 64, 32, 16)  # of input channels, which may have a grid each
_MOST_BLOCK_STEPS = 15


@dataclass(frozen=True, eq=False)
class Grid:
    """The weights of row `r` are `(integers[r] + centres[r]) * steps[r]`."""

    integers: Array
    steps: Array  # float64
    centres: Array  # float64

    @cached_property
    def is_binary(self) -> bool:
        return bool((np.abs(self.integers) == 1).all())


def plus_or_minus(rows: Array) -> Grid | None:
    """Of -1 and +1, if all weights in a row have one size. That may be 0."""
    for sizes in map(np.abs, (rows[:, :_SAMPLE], rows)):
        largest = sizes.max(axis=1)
        if (largest - sizes.min(axis=1) > _STEP_ERROR * largest).any():
            return None
    sample = np.sort(np.abs(rows[:, :_SAMPLE]), axis=1)
    steps = sample[:, sample.shape[1] // 2].astype(np.float64)
    return Grid(2 * (rows >= 0).view(np.int8) - 1, steps, np.zeros(len(rows)))


def through_zero(rows: Array) -> Grid | None:
    """Of at most 256 whole multiples of a step. Only those past int8 get a centre, a whole one."""
    largest = np.abs(rows).max(axis=1)
    if (found := _whole_steps(rows, largest, _MOST_STEPS)) is None:
        return None
    integers, steps = found
    low, high = integers.min(axis=1), integers.max(axis=1)
    if (high - low > _MOST_STEPS).any():
        return None
    # A negative scale has turned -2..1 into -1..2 in some rows, and a negative step undoes that.
    is_turned, width = high > -low, high.max() - low.min()
    narrows = np.minimum(high, -low).max() + np.maximum(high, -low).max() < width
    if narrows or high.max() > INT8.high:
        integers[is_turned] *= -1
        steps[is_turned] *= -1
    if (integers[largest > 0] & 1).all():  # an empty filter would put 0 between odd levels
        integers[largest == 0] = 1
    centres = np.minimum(integers.min(axis=1) - INT8.low, 0)
    return Grid(integers - centres[:, None], steps, centres.astype(np.float64))


def with_any_centre(rows: Array, most_steps: int = _MOST_STEPS) -> Grid | None:
    """From each row's least weight to its greatest. Two values become -1 and +1."""
    least = rows.min(axis=1)
    ranges = rows.max(axis=1) - least
    if (found := _whole_steps(rows - least[:, None], ranges, most_steps)) is None:
        return None
    integers, steps = found
    if integers.max() <= 1:
        integers, steps = 2 * integers, steps / 2
    middle = (int(integers.max()) + 1) // 2
    integers -= middle
    is_flat = ranges == 0
    integers[is_flat], steps[is_flat] = -1, -least[is_flat]
    return Grid(integers, steps, np.where(is_flat, 0, least / steps + middle))


def _whole_steps(rows: Array, ranges: Array, most: int) -> tuple[Array, Array] | None:
    """The least integers and each row's step, where its range is 1 to `most` steps."""
    if not np.isfinite(ranges).all():
        return None
    shares, counts = rows / np.where(ranges > 0, ranges, 1)[:, None], []
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        if (found := _least_counts(shares[start : start + _ROWS_AT_ONCE], most)) is None:
            return None
        counts.append(found)
    chosen = np.concatenate(counts)
    return np.rint(shares * chosen).astype(np.int16), ranges.astype(np.float64) / chosen[:, 0]


def _least_counts(shares: Array, most: int) -> Array | None:
    """A sample of each row rules out most counts of steps.

    The least that is left is then tried on the whole row, and the worst misfit rules out more.
    """
    counts = np.arange(1, most + 1, dtype=np.float32)
    sample = shares[:, :: -(-shares.shape[1] // _SAMPLE), None]
    possible = np.asarray((_misfit(sample, counts) <= 0).all(axis=1))
    chosen, unsettled = np.ones((len(shares), 1), np.float32), np.arange(len(shares))
    while len(unsettled):
        if not possible[unsettled].any(axis=1).all():
            return None
        chosen[unsettled, 0] = counts[possible[unsettled].argmax(axis=1)]
        misfits = _misfit(shares[unsettled], chosen[unsettled])
        worst = shares[unsettled, misfits.argmax(axis=1)]
        possible[unsettled] &= _misfit(worst[:, None], counts) <= 0
        unsettled = unsettled[misfits.max(axis=1) > 0]
    return chosen


def _misfit(shares: Array, counts: Array) -> Array:
    """Positive where a weight is not a whole number of steps."""
    steps = shares * counts
    steps -= np.rint(steps)
    return np.asarray(np.abs(steps, out=steps) - np.maximum(_RANGE_ERROR * counts, _STEP_ERROR))


@as_pass
def code_float_weights(rewriter: Rewriter, node: Node) -> None:
    """Quantised weights on float input stay floats for the kernels, but are stored as codes."""
    if not ops.is_conv(conv := node.operation, FLOAT32):
        return
    shape = conv.weights.shape
    rows = conv.weights.values().reshape(shape[0], -1)
    if not with_any_centre(rows[:1, : min(_BLOCKS)]):  # this turns most float layers away
        return
    grid = through_zero(rows) or with_any_centre(rows)
    for block in _BLOCKS:
        if not grid and shape[-1] % block == 0:
            grid = with_any_centre(rows.reshape(-1, block), _MOST_BLOCK_STEPS)
    if not grid:
        return
    coded = Weights.coded(FLOAT32, shape, grid.integers, grid.steps, grid.centres)
    if coded.nbytes < conv.weights.nbytes and _is_faithful(coded, rows, grid):
        rewriter.define(node.name, replace(conv, weights=coded), *node.operands)


def _is_faithful(coded: Weights, rows: Array, grid: Grid) -> bool:
    """A float input may be huge where a weight is tiny, so no weight may be rounded away."""
    values = coded.values().reshape(rows.shape)
    if np.allclose(values, rows, rtol=2 * _STEP_ERROR, atol=0):
        return True
    # Around a centre, a level near 0 is less exact than that. It will do if no two became one.
    before, after = (np.diff(np.sort(x.reshape(grid.integers.shape))) > 0 for x in (rows, values))
    return bool(grid.centres.any() and np.isfinite(values).all() and (before == after).all())
