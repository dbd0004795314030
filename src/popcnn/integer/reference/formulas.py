"""Fixed-point rounding, and each layer's forward and backward formula, on `int64` arrays.

A formula takes tensors that are already rounded. Maps are (N, H, W, C), and filters are
(out, row, column, in).
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair, Window
from popcnn.integer import numbers
from popcnn.integer.numbers import CEILING, GUARD_BITS, INT8, INT32, MASTER_EXPONENT
from popcnn.integer.recipe import MOMENTUM_SCALE, Recipe

_POSITIONS = (0, 1, 2)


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
    """For lagging exponents: the next step's exponent, after `x` was rounded to `exponent`."""
    peak = Fixed(np.array(x.peak), x.s)
    if align(peak, exponent) > limit:
        return exponent - 1
    return exponent + 1 if align(peak, exponent + 1) <= limit else exponent


def centre_pixels(pixels: Array) -> Fixed:
    centred = pixels.astype(np.int64) - numbers.PIXEL_MEAN
    return Fixed(saturate(centred, INT8), numbers.PIXEL_EXPONENT)


def convolve(x8: Fixed, w8: Fixed, window: Window) -> Fixed:
    return Fixed(_matmul(_patches(x8.q, window), w8.q.reshape(len(w8.q), -1)), x8.s + w8.s)


def convolve_backward(g8: Fixed, w8: Fixed, window: Window, extent: Pair) -> Fixed:
    parts = (_matmul(g8.q, w8.q[:, row, column].T) for row, column in np.ndindex(window.size))
    return Fixed(_scatter(parts, window, extent), g8.s + w8.s)


def weight_gradient(g8: Fixed, x8: Fixed, window: Window) -> Fixed:
    g, x = (a.reshape(-1, a.shape[3]) for a in (g8.q, _patches(x8.q, window)))
    chunks = (slice(i, i + numbers.MAX_TERMS) for i in range(0, len(g), numbers.MAX_TERMS))
    total = np.sum([_matmul(g[chunk].T, x[chunk].T) for chunk in chunks], axis=0)
    return Fixed(total.reshape(len(total), *window.size, -1), g8.s + x8.s)


def multiply(a: Fixed, b: Fixed) -> Fixed:
    return Fixed(a.q * b.q, a.s + b.s)


def add_bias(x: Fixed, bias: Fixed) -> Fixed:
    return Fixed(saturate(x.q + align(bias, x.s), INT32), x.s)


def channel_sums(x: Fixed) -> Fixed:
    return Fixed(x.q.sum(axis=_POSITIONS), x.s)


@dataclass(frozen=True, eq=False)
class Statistics:
    """Of each channel of a batch norm's input."""

    mean: Fixed
    variance: Fixed

    @classmethod
    def of(cls, z: Fixed) -> Statistics:
        count = z.q[..., 0].size
        sums, squares = z.q.sum(axis=_POSITIONS), (z.q * z.q).sum(axis=_POSITIONS)
        mean = divide(sums, count)
        variance = divide(squares - 2 * mean * sums + count * mean * mean, count)
        return cls(Fixed(mean, z.s), Fixed(variance, 2 * z.s))

    @classmethod
    def from_running(cls, mean: Array, variance: Array, s: int) -> Statistics:
        mean = align(Fixed(mean, numbers.MEAN_EXPONENT), s)
        variance = align(Fixed(variance, numbers.VARIANCE_EXPONENT), 2 * s)
        return cls(
            Fixed(saturate(mean, numbers.MEAN_LIMIT), s),
            Fixed(saturate(variance, numbers.VARIANCE_LIMIT), 2 * s),
        )

    def fold_into(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        """The next running statistics."""
        mean_gap = align(self.mean, numbers.MEAN_EXPONENT) - mean
        variance_gap = align(self.variance, numbers.VARIANCE_EXPONENT) - variance
        return (
            mean + divide(mean_gap, numbers.RUNNING_DIVISOR),
            variance + divide(variance_gap, numbers.RUNNING_DIVISOR),
        )

    @property
    def reciprocal(self) -> Fixed:
        """Of the standard deviation."""
        epsilon = 1 << max(self.variance.s - numbers.EPSILON_EXPONENT, 0)
        roots = [math.isqrt(int(v) + epsilon << 2 * numbers.ROOT_BITS) for v in self.variance.q]
        one = 1 << numbers.RECIPROCAL_BITS + numbers.ROOT_BITS
        return Fixed(one // np.array(roots), numbers.RECIPROCAL_BITS - self.mean.s)


def normalise(z: Fixed, statistics: Statistics) -> Fixed:
    scaled = multiply(Fixed(z.q - statistics.mean.q, z.s), statistics.reciprocal)
    return Fixed(align(scaled, numbers.NORM_OUTPUT_EXPONENT), numbers.NORM_OUTPUT_EXPONENT)


def centre_gradient(g: Fixed, x8: Fixed) -> Fixed:
    """Batch norm's gradient, before its division by the standard deviation."""
    count = g.q[..., 0].size
    mean = divide(channel_sums(g).q << GUARD_BITS, count)
    slope = divide(channel_sums(multiply(g, x8)).q << GUARD_BITS, count)
    correction = saturate(round_nearest(x8.q * slope, 2 * x8.s), numbers.CORRECTION_LIMIT)
    return Fixed((g.q << GUARD_BITS) - mean - correction, g.s + GUARD_BITS)


def max_pool(x: Fixed, window: Window) -> tuple[Fixed, Array]:
    """With the tap that each value came from: the first of equals."""
    taps = np.stack(list(_taps(x.q, window, -INT32 - 1)))
    return Fixed(taps.max(axis=0), x.s), taps.argmax(axis=0)


def max_pool_backward(g: Fixed, winners: Array, window: Window, extent: Pair) -> Fixed:
    parts = (np.where(winners == tap, g.q, 0) for tap in range(window.taps))
    return Fixed(_scatter(parts, window, extent), g.s)


def mean_pool(x: Fixed, window: Window) -> Fixed:
    return Fixed(divide(np.sum(list(_taps(x.q, window)), axis=0), window.taps), x.s)


def mean_pool_backward(g: Fixed, window: Window, extent: Pair) -> Fixed:
    share = divide(g.q << GUARD_BITS, window.taps)
    return Fixed(_scatter(iter([share] * window.taps), window, extent), g.s + GUARD_BITS)


def add(a: Fixed, b: Fixed, exponent: int | None = None) -> Fixed:
    """At the finest exponent that cannot overflow, unless one is given."""
    if exponent is None:
        exponent = min(max(a.s, b.s), *(x.s + numbers.ADD_BITS - x.bits for x in (a, b)))
    first, second = (saturate(align(x, exponent), numbers.ADD_LIMIT) for x in (a, b))
    return Fixed(first + second, exponent)


def cross_entropy(logits: Fixed, classes: Array) -> tuple[Fixed, int]:
    """Each sample's gradient, and the sum of the losses in bits, at the same exponent."""
    one, z = 1 << numbers.SOFTMAX_EXPONENT, logits.q.reshape(len(classes), -1)
    gaps = align(Fixed(z.max(axis=1, keepdims=True) - z, logits.s), numbers.SOFTMAX_EXPONENT)
    halvings = np.minimum(gaps, numbers.SOFTMAX_REACH) * numbers.LOG2_E >> 16
    f, (a, b) = halvings % one, numbers.POWER_PARABOLA
    powers = one - (f * (a - (b * f >> 16)) >> 16) << 14 >> (halvings >> 16)
    totals = powers.sum(axis=1, keepdims=True)
    is_label = np.arange(z.shape[1]) == classes[:, None]
    gradient = ((powers << 17) + totals) // (2 * totals) - one * is_label
    loss = int(halvings[is_label].sum()) + sum(_log2(int(total)) for total in totals[:, 0])
    return Fixed(gradient.reshape(logits.q.shape), numbers.SOFTMAX_EXPONENT), loss


def learning_divisor(recipe: Recipe, step: int) -> int:
    left = recipe.steps - step
    return min((2 * recipe.rate * recipe.steps + left) // (2 * left), INT32)


def descend(
    master: Array, momentum: Array, total: Fixed, recipe: Recipe, step: int, decays: bool
) -> tuple[Array, Array]:
    """The next master and momentum, from the gradient's sum over the batch."""
    push = divide(align(total, MASTER_EXPONENT), recipe.batch)
    if decays and recipe.decay:
        push += divide(master, recipe.decay)
    momentum = saturate(divide(recipe.momentum * momentum, MOMENTUM_SCALE) + push, INT32)
    return saturate(master - divide(momentum, learning_divisor(recipe, step)), INT32), momentum


def _log2(total: int) -> int:
    """Of a number at the exponent 30, which is at least 1."""
    one, whole = 1 << 16, total.bit_length() - 31
    f, (a, b) = (total >> whole + 14) - one, numbers.LOG_CUBIC
    return whole * one + f + ((f * (one - f) >> 16) * (a - (b * f >> 16)) >> 16)


def _matmul(rows: Array, filters: Array) -> Array:
    """rows @ filters.T. On `int32`, `einsum` is several times as fast as `matmul`."""
    a, b = (np.ascontiguousarray(x, np.int32) for x in (rows, filters))
    return np.asarray(np.einsum("...k,ok->...o", a, b), np.int64)


def _taps(x: Array, window: Window, fill: int = 0) -> Iterator[Array]:
    for _, _, met in window.slide(x.transpose(0, 3, 1, 2), fill):
        yield met.transpose(0, 2, 3, 1)


def _patches(x8: Array, window: Window) -> Array:
    return np.concatenate(list(_taps(x8.astype(np.int32), window)), axis=3)


def _scatter(parts: Iterator[Array], window: Window, extent: Pair) -> Array:
    """Adds each tap's part into the places that the tap met."""
    (top, left), (down, across) = window.pad_before, window.stride
    size = np.add(extent, window.pad_before) + window.pad_after
    for (row, column), part in zip(np.ndindex(window.size), parts, strict=True):
        count, height, width, channels = part.shape
        if (row, column) == (0, 0):
            total = np.zeros((count, *size, channels), np.int64)
        total[:, row::down, column::across][:, :height, :width] += part
    return total[:, top : top + extent[0], left : left + extent[1]]
