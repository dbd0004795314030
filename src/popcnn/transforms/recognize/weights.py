"""Finds float filters that are whole numbers times one scale a filter."""

from __future__ import annotations

import numpy as np

from popcnn.graph.tensor import Array

# Shares of a filter's largest weight. A straight-through sign of latent weights that are far larger
# than their scale leaves the larger error.
_SIGN_ERROR = 2e-5
_GRID_ERROR = 1e-6
_LARGEST_STEPS = 255  # a byte less its zero point
_SAMPLE = 15


def sign_scales(weights: Array) -> Array | None:
    """Each filter's alpha, if all its weights are +-alpha."""
    rows = weights.reshape(len(weights), -1)
    for sizes in map(np.abs, (rows[:, :_SAMPLE], rows)):  # a sample turns most layers away
        largest = sizes.max(axis=1)
        if (largest - sizes.min(axis=1) > _SIGN_ERROR * largest).any():
            return None
    sample = np.sort(np.abs(rows[:, :_SAMPLE]), axis=1)
    return sample[:, sample.shape[1] // 2].astype(np.float64)


def on_grid(weights: Array) -> tuple[Array, Array] | None:
    """The least int16 weights, from -255 to 254, and each filter's step, if there are such."""
    rows = weights.reshape(len(weights), -1)
    largest = np.abs(rows).max(axis=1, keepdims=True)
    shares = rows / np.where(largest > 0, largest, 1)
    # The largest weight is one of these counts of steps. Each weight that is tried rules some out.
    counts = np.arange(1, _LARGEST_STEPS + 1, dtype=np.float32)
    possible = np.ones((len(rows), len(counts)), bool)
    for column in shares[:, :: -(-rows.shape[1] // _SAMPLE)].T:
        possible &= _misfit(column[:, None], counts) <= 0
    chosen, open_rows = np.ones((len(rows), 1), np.float32), np.arange(len(rows))
    while len(open_rows):
        if not possible[open_rows].any(axis=1).all():
            return None
        chosen[open_rows, 0] = counts[possible[open_rows].argmax(axis=1)]
        misfits = _misfit(shares[open_rows], chosen[open_rows])
        worst = shares[open_rows, misfits.argmax(axis=1)]
        possible[open_rows] &= _misfit(worst[:, None], counts) <= 0
        open_rows = open_rows[misfits.max(axis=1) > 0]
    # An int8 weight reaches further below 0 than above, and so does the sum of two.
    chosen[np.isin(np.rint(shares.max(axis=1) * chosen[:, 0]), (128, _LARGEST_STEPS))] *= -1
    integers = np.rint(shares * chosen).astype(np.int16)
    if integers.max() == _LARGEST_STEPS:
        return None
    return integers.reshape(weights.shape), (largest.astype(np.float64) / chosen)[:, 0]


def _misfit(shares: Array, counts: Array) -> Array:
    """Positive where a weight is not a whole number of steps."""
    steps = shares * counts
    steps -= np.rint(steps)
    return np.asarray(np.abs(steps, out=steps) - np.float32(_GRID_ERROR) * counts)
