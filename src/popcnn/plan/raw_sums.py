"""What a convolution's raw sums mean, and the tables that correct them at the borders.

Kernels multiply the weights by unsigned stored values: 0 or 1 for bits, 0 to 255 for uint8, and 0
in the padding. Either way the true value is `(stored - mean) * scale`, so with
`raw = sum(stored * w)` and `centre = sum(mean * w)` over the taps inside the map:

    bits      sum = 2 raw - 2 centre                  in integers (mean 1/2, scale 2)
    pixels    sum = (float32(raw) - centre) * scale   in float32
    uint8     sum = raw - centre                      in integers (the mean is the zero point)

Output pixels whose windows lose the same taps to the padding are of one border class:

    rows     0 1 2 3 4 5 6      a 5-tap window with padding 2
    class    0 1 2 2 2 3 4      first_inner = 2, last_inner = 4

Tables are indexed [row class, column class, channel].
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from popcnn.graph.monotone import least_passing
from popcnn.graph.operations import Threshold
from popcnn.graph.tensor import Array, TensorType
from popcnn.plan.convolutions import Convolution


def weight_totals(conv: Convolution) -> Array:
    """For bits, `2 centre`: the int32 total of the weights inside, less what the padding adds."""
    ones = np.bitwise_count(conv.weights.tap_bytes()).sum(axis=3, dtype=np.int64)
    per_tap = 2 * ones - conv.weights.shape[3]
    inside = over_classes(conv, per_tap).astype(np.int32)
    outside = per_tap.sum(axis=(1, 2), dtype=np.int32) - inside
    return np.asarray(inside - conv.pad_value * outside)


def byte_centres(conv: Convolution) -> Array:
    """For uint8, `centre` as int32, if the padding is stored as 0."""
    per_tap = conv.filters.sum(axis=3, dtype=np.int64) * conv.zero
    return over_classes(conv, per_tap).astype(np.int32)


def pixel_centres(conv: Convolution) -> Array:
    """For pixels, `centre` as float32."""
    assert conv.normalize is not None
    per_tap = conv.weights.values() @ conv.normalize.mean.astype(np.float64)
    return over_classes(conv, per_tap).astype(np.float32)


def raw_reach(conv: Convolution) -> int:
    """No raw sum is larger in magnitude, and no two raw sums of one channel differ by more."""
    return conv.fan_in * (1 if conv.normalize is None else 255)


def raw_levels(conv: Convolution, threshold: Threshold) -> Array:
    """The int32 levels for which `raw >= level` is the threshold's bit.

    Each lies between its channel's least raw sum and one more than its greatest.
    """
    if conv.normalize is None:
        totals = weight_totals(conv)
        top = 1
    else:
        centres, scale = pixel_centres(conv), conv.normalize.scale[0]
        top = 255

    def passes(raw: Array) -> Array:
        sums: Array
        if conv.normalize is None:
            sums = 2 * raw - totals
        else:
            sums = (raw.astype(np.float32) - centres) * scale
        return np.asarray(sums >= threshold.levels)

    rows, columns = border_classes(conv)
    greatest = np.tile(positive_counts(conv) * top, (rows.count, columns.count, 1))
    return least_passing(passes, greatest - raw_reach(conv), greatest).astype(np.int32)


def positive_counts(conv: Convolution) -> Array:
    """How many of each filter's weights are +1: `popcount(a ^ w)` is this count less `raw`."""
    counts: Array = np.bitwise_count(conv.weights.tap_bytes()).sum((1, 2, 3), dtype=np.int64)
    return counts


def integer_levels(threshold: Threshold, operand: TensorType) -> Array:
    """The int32 levels that give the same bits on integers or pixels."""
    reach = max(operand.bound, 255) + 1
    levels: Array = np.ceil(threshold.levels.astype(np.float64)).clip(-reach, reach)
    return levels.astype(np.int32)


def over_classes(conv: Convolution, per_tap: Array) -> Array:
    """The totals over the taps inside the map of `per_tap`, (filters, height, width)."""
    rows, columns = border_classes(conv)
    by_row = np.tensordot(rows.inside.astype(np.float64), per_tap, axes=(1, 1))
    table: Array = columns.inside.astype(np.float64) @ by_row.transpose(0, 2, 1)
    return table


@dataclass(frozen=True, eq=False)
class AxisClasses:
    """Position `p` is of class `min(p, first_inner) + max(p - last_inner, 0)`."""

    first_inner: int
    last_inner: int
    inside: Array  # (classes, taps): whether the tap falls on the map

    @property
    def count(self) -> int:
        return len(self.inside)

    def class_of(self, position: int) -> int:
        return min(position, self.first_inner) + max(position - self.last_inner, 0)


def border_classes(conv: Convolution) -> tuple[AxisClasses, AxisClasses]:
    """The classes of the output's rows and of its columns."""
    return _axis_classes(conv, 0), _axis_classes(conv, 1)


def _axis_classes(conv: Convolution, axis: int) -> AxisClasses:
    window, extent = conv.window, conv.source_type.extent
    if conv.source_pool:
        extent = conv.source_pool.output_extent(extent)
    span, stride, pad = window.span[axis], window.stride[axis], window.pad_before[axis]
    last = window.output_extent(extent)[axis] - 1
    first_inner = min(-(-pad // stride), last)
    last_inner = min(max((extent[axis] + pad - span) // stride, first_inner), last)
    examples = np.r_[: first_inner + 1, last_inner + 1 : last + 1]
    taps = examples[:, None] * stride - pad + np.arange(0, span, window.dilation[axis])
    return AxisClasses(first_inner, last_inner, (taps >= 0) & (taps < extent[axis]))
