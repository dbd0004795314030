"""Which operations keep the order of values, and the search that this allows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from popcnn.graph import expressions
from popcnn.graph.operations import AsFloat, Elementwise, Operation, Quantize, Rescale
from popcnn.graph.tensor import Array


def is_monotone(operation: Operation) -> bool:
    """Whether, in each channel, it never rises or never falls. Rounding keeps that true."""
    return isinstance(operation, AsFloat) or _slopes(operation) is not None


def exact_slopes(operation: Operation) -> Array | None:
    """By channel: +1 where it never falls, -1 where it never rises, 0 where it is flat.

    Only for a step to floats that every back end computes to the bit, and that gives NaN for NaN
    alone unless it is flat.
    """
    if (slopes := _slopes(operation)) is None:
        return None
    assert isinstance(operation, Elementwise)
    expression = operation.expression
    with np.errstate(all="ignore"):
        extremes = expressions.evaluate(expression, [np.array([[-np.inf], [0], [np.inf]])])
    makes_nan = (np.isnan(extremes) & (slopes != 0)).any()
    return slopes if expressions.is_exact(expression) and not makes_nan else None


def never_falls(operation: Operation) -> bool:
    """Whether it gives the same bits before a maximum as after it, for values that are not NaN."""
    if isinstance(operation, Rescale):
        return bool(operation.factors.min() >= 0)
    slopes = exact_slopes(operation)
    return isinstance(operation, Quantize) or (slopes is not None and bool((slopes > 0).all()))


def _slopes(operation: Operation) -> Array | None:
    if not isinstance(operation, Elementwise) or operation.arity != 1:
        return None
    if (expression := operation.expression).primitive == "constant":
        return None
    slopes = expressions.slopes(expression)
    return None if np.isnan(slopes).any() else slopes


def least_passing(passes: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """For each element, the least integer in [low, high] that passes, or high + 1 if none does.

    `passes` must be false up to some integer and true from there on. Rounding keeps order, so
    that holds for any chain of float32 sums and products with positive constants. Bisecting the
    chain itself gives its answer for every reachable integer, where algebra can be off by one.
    """
    low, high = low.astype(np.int64), high.astype(np.int64) + 1
    while (searching := low < high).any():
        middle = (low + high) >> 1
        with np.errstate(over="ignore", invalid="ignore"):
            passed = passes(middle)
        high = np.where(searching & passed, middle, high)
        low = np.where(searching & ~passed, middle + 1, low)
    return low
