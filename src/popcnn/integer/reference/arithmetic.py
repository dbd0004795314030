"""Fixed-point numbers and their rounding, on `int64` arrays."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from popcnn.graph.tensor import Array
from popcnn.integer.numbers import CEILING, INT8


@dataclass(frozen=True, eq=False)
class Fixed:
    """The values q * 2**-s."""

    q: Array
    s: int

    @property
    def peak(self) -> int:
        return int(np.abs(self.q).max())

    @property
    def bits(self) -> int:
        return self.peak.bit_length()


def saturate(v: Array, limit: int) -> Array:
    return np.clip(v, -limit, limit)


def round_nearest(v: Array, k: int) -> Array:
    """v / 2**k, with ties going up."""
    if k > 0:
        return (v >> min(k - 1, 63)) + 1 >> 1
    left = min(-k, CEILING.bit_length() - 1)
    return saturate(v, CEILING >> left) << left


def round_stochastic(v: Array, k: int, draws: Array) -> Array:
    if k <= 0:
        return round_nearest(v, k)
    v, k = v >> min(max(k - 32, 0), 63), min(k, 32)
    return v + (draws.reshape(v.shape) >> 32 - k) >> k


def align(x: Fixed, exponent: int) -> Array:
    return round_nearest(x.q, x.s - exponent)


def divide(a: Array, n: int) -> Array:
    """To the nearest, with ties going up."""
    return np.asarray((2 * a + n) // (2 * n))


def fitting_exponent(x: Fixed, limit: int) -> int:
    return x.s - max(x.bits - limit.bit_length(), 0)


def requantise(
    x: Fixed, limit: int = INT8, exponent: int | None = None, draws: Array | None = None
) -> Fixed:
    """To the exponent that fits, unless one is given; to the nearest, unless there are draws."""
    t = fitting_exponent(x, limit) if exponent is None else exponent
    rounded = align(x, t) if draws is None else round_stochastic(x.q, x.s - t, draws)
    return Fixed(saturate(rounded, limit), t)


def next_target(x: Fixed, limit: int, exponent: int) -> int:
    """The lagging rule, after `x` was rounded to `exponent`."""
    peak = Fixed(np.array(x.peak), x.s)
    if align(peak, exponent) > limit:
        return exponent - 1
    return exponent + 1 if align(peak, exponent + 1) <= limit else exponent
