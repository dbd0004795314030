"""Turns a float32 test on an integer into an integer threshold, without solving it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from popcnn.graph.tensor import Array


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
