"""Whole tiles, vectors and words: the rounding that both back ends do."""

from __future__ import annotations

import numpy as np

from popcnn.graph.tensor import Array

CACHE_LINE = 64  # bytes, of a CPU


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return divide_up(count, multiple) * multiple


def even_share(count: int, most: int) -> int:
    """The size of a part, when `count` is cut evenly into the fewest parts of at most `most`."""
    return divide_up(count, divide_up(count, most))


def pad_last(array: Array, multiple: int, fill: int = 0) -> Array:
    """Lengthens the last axis to a multiple."""
    extra = round_up(array.shape[-1], multiple) - array.shape[-1]
    if not extra:
        return array
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, extra)], constant_values=fill)
