"""Turns a float convolution into one with binary or int8 weights, followed by a scale and a bias.

With inputs `x = scale * level + offset` and a filter's weights `w = step * integer`,

    sum(w * x) = step * scale * sum(integer * (level - zero)) + (scale * zero + offset) * sum(w)

The first sum is of integers, and the second is a constant that joins the bias.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.operations.integers import EXACT_IN_FLOAT32
from popcnn.graph.rewriter import Rewriter
from popcnn.graph.tensor import BINARY, INT8, UINT8, Array, Format
from popcnn.graph.weights import Weights
from popcnn.graph.window import MAX_REACH
from popcnn.transforms.ranges import int8_sums_fit
from popcnn.transforms.recognize.canonicalize import pad_widths
from popcnn.transforms.recognize.levels import Levels
from popcnn.transforms.tables import along_inputs, is_uniform, sums_of_constant

_PADDING_ERROR = 1e-4  # of the distance between two levels
# Shares of a filter's largest weight. Binary weights get more, since a straight-through sign of
# latent weights that are far larger than their scale leaves such errors.
_BINARY_ERROR = 2e-5
_GRID_ERROR = 1e-6
_MOST_STEPS = 255  # of an 8-bit weight from its zero point
_SAMPLE = 15  # weights of each filter that are tried first, which turns most float layers away


def absorb_pads(rewriter: Rewriter, source: str, conv: ops.Conv) -> tuple[str, ops.Conv, float]:
    """The map before any constant pads, the convolution that pads it itself, and the pads' fill."""
    window, fill = conv.window, 0.0
    while window and isinstance(pad := rewriter.operation(source), ops.Resample):
        (unpadded,) = rewriter.nodes[source].operands
        widths = pad_widths(pad, rewriter.types[unpadded])
        if widths is None or (window.is_padded and pad.fill != fill):
            break
        before, after = (
            (old[0] + more, old[1]) if pad.axis == 1 else (old[0], old[1] + more)
            for old, more in zip((window.pad_before, window.pad_after), widths, strict=True)
        )
        if max(before + after) >= MAX_REACH:
            break
        window = replace(window, pad_before=before, pad_after=after)
        source, fill = unpadded, pad.fill
    return source, replace(conv, window=window), fill


def lower_on_floats(rewriter: Rewriter, name: str, conv: ops.Conv, source: str) -> None:
    """Weights of +-alpha become binary. Filters of one weight would gain nothing by it."""
    alphas = _binary_scales(conv) if conv.weights.fan_in > 1 else None
    if alphas is None:
        rewriter.define(name, conv, source)
    else:
        sums = rewriter.add(f"{name}.sums", _with_binary_weights(conv), source)
        rewriter.define(name, ops.Affine(alphas.astype(np.float32), conv.bias), sums)


def lower_on_levels(
    rewriter: Rewriter, name: str, conv: ops.Conv, levels: Levels, fill: float
) -> Format | None:
    """Makes it sum integers, if it can, and gives its new weights' format. It pads with `fill`."""
    filters, (scale, offset) = conv.weights.values(), levels.line
    input_format = rewriter.types[levels.name].format
    # The level that stands for `fill`. With no padding any will do, and the nearest is best.
    exact = (fill - offset) / scale
    padding = int(np.rint(np.nan_to_num(exact[0])).clip(input_format.low, input_format.high))
    is_padded = conv.window and conv.window.is_padded
    if is_padded and not (np.abs(exact - padding) <= _PADDING_ERROR).all():
        return None
    if not is_uniform(scale):  # it cannot be taken out of the sum, so it goes into the weights
        scaled = filters * along_inputs(filters, scale, conv.groups).astype(np.float32)
        if not np.isfinite(scaled).all():
            return None
        conv = replace(conv, weights=Weights.of(scaled))

    alphas = _binary_scales(conv)
    largest_sum = conv.weights.fan_in * max(padding, UINT8.high - padding)
    if alphas is not None and input_format == BINARY:
        format, steps, zero = BINARY, alphas, 0
        binary = _with_binary_weights(conv, pad_value=padding if is_padded else 0)
        sums = rewriter.add(f"{name}.sums", binary, levels.name)
    elif alphas is not None and largest_sum <= EXACT_IN_FLOAT32:
        format, steps, zero = BINARY, alphas, padding
        sums = rewriter.add(f"{name}.sums", _with_binary_weights(conv, zero=zero), levels.name)
    elif (grid := _integer_weights(conv.weights.values())) and int8_sums_fit(grid[0]):
        format, steps, zero = INT8, grid[1], padding
        sums = _add_int8_sums(rewriter, name, conv, levels.name, zero, grid[0])
    else:
        return None

    bias = conv.bias + sums_of_constant(filters, offset + scale * zero, conv.groups)
    steps = steps * scale[0] if is_uniform(scale) else steps
    scaling = ops.Affine(steps.astype(np.float32), bias.astype(np.float32))
    if not np.isfinite([scaling.scale, scaling.bias]).all():
        return None
    rewriter.define(name, scaling, sums)
    return format


def _with_binary_weights(conv: ops.Conv, zero: int = 0, pad_value: int = 0) -> ops.Conv:
    signs = Weights.of(conv.weights.values() >= 0)
    return ops.Conv(signs, conv.window, conv.groups, zero=zero, pad_value=pad_value)


def _add_int8_sums(
    rewriter: Rewriter, name: str, conv: ops.Conv, source: str, zero: int, integers: Array
) -> str:
    if rewriter.types[source].format == BINARY:  # int8 weights take uint8: -1 and +1 become 0 and 2
        floats = rewriter.add(f"{name}.signs", ops.AsFloat(), source)
        source, zero = rewriter.add(f"{name}.bytes", ops.Quantize(1.0, 1), floats), zero + 1

    def add(suffix: str, values: Array) -> str:
        int8 = ops.Conv(Weights.of(values.astype(np.int8)), conv.window, conv.groups, zero=zero)
        return rewriter.add(f"{name}.{suffix}", int8, source)

    if INT8.holds(Format(int(integers.min()), int(integers.max()))):
        return add("sums", integers)
    # Weights with a zero point of their own need a ninth bit, so they are split in two.
    half = integers >> 1
    parts = add("sums", half), add("rest", integers - half)
    return rewriter.add(f"{name}.total", ops.Add(len(integers)), *parts)


def _binary_scales(conv: ops.Conv) -> Array | None:
    """Each filter's alpha, if all its weights are +-alpha and its window suits binary weights."""
    if conv.window and not conv.window.always_overlaps:
        return None
    rows = conv.weights.values().reshape(-1, conv.weights.fan_in)
    for sizes in map(np.abs, (rows[:, :_SAMPLE], rows)):
        largest = sizes.max(axis=1)
        if (largest - sizes.min(axis=1) > _BINARY_ERROR * largest).any():
            return None
    sample = np.sort(np.abs(rows[:, :_SAMPLE]), axis=1)
    return sample[:, sample.shape[1] // 2].astype(np.float64)


def _integer_weights(weights: Array) -> tuple[Array, Array] | None:
    """The least integers, from -255 to 254, and each filter's step, that give these weights.

    A filter's largest weight is 1 to 255 steps. A sample of its weights rules most of those counts
    out. The least that is left is then tried on all, and the worst misfit rules out more.
    """
    rows = weights.reshape(len(weights), -1)
    largest = np.abs(rows).max(axis=1, keepdims=True)
    shares = rows / np.where(largest > 0, largest, 1)
    counts = np.arange(1, _MOST_STEPS + 1, dtype=np.float32)
    possible = np.ones((len(rows), len(counts)), bool)
    for column in shares[:, :: -(-rows.shape[1] // _SAMPLE)].T:
        possible &= _misfit(column[:, None], counts) <= 0
    chosen, unsettled = np.ones((len(rows), 1), np.float32), np.arange(len(rows))
    while len(unsettled):
        if not possible[unsettled].any(axis=1).all():
            return None
        chosen[unsettled, 0] = counts[possible[unsettled].argmax(axis=1)]
        misfits = _misfit(shares[unsettled], chosen[unsettled])
        worst = shares[unsettled, misfits.argmax(axis=1)]
        possible[unsettled] &= _misfit(worst[:, None], counts) <= 0
        unsettled = unsettled[misfits.max(axis=1) > 0]
    # int8 holds -128 but not 128, and two of them -255 but not 255. A negative step mends those.
    chosen[np.isin(np.rint(shares.max(axis=1) * chosen[:, 0]), (128, _MOST_STEPS))] *= -1
    integers = np.rint(shares * chosen).astype(np.int16)
    if integers.max() == _MOST_STEPS:
        return None
    return integers.reshape(weights.shape), (largest.astype(np.float64) / chosen)[:, 0]


def _misfit(shares: Array, counts: Array) -> Array:
    """Positive where a weight is not a whole number of steps."""
    steps = shares * counts
    steps -= np.rint(steps)
    return np.asarray(np.abs(steps, out=steps) - np.float32(_GRID_ERROR) * counts)
