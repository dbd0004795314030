"""Float and int8 filters as `number_product` reads them: [step][slice][column / 8][matrix].

A window is a row of units: octets of channels or whole pixels of four bytes, tap by tap; or single
values, channel by channel, where the source has few channels or keeps them apart. A step is the
next 32 values:

    value of the step        0 1 2 3 4 5 6 7 8 9 a b ...
    lane, for octets         0 0 0 0 0 0 0 0 1 1 1 1
    lane, for pixels         0 0 0 0 1 1 1 1 2 2 2 2
    lane, for single ones    0 1 2 3 0 1 2 3 0 1 2 3

A slice is what one matrix instruction takes, two words from each lane. Bytes have one slice to a
step, halves two, and floats four: two of high halves, then two of low. A matrix is
[word][column][lane], and columns are dealt as in filters.py.

A grouped product is dense over a band of filters, with zeros between the band's groups.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from popcnn.backends.cuda.constants import band_of, padded_channels
from popcnn.backends.cuda.layouts import Layout, Planes
from popcnn.backends.rounding import divide_up, pad_last
from popcnn.graph.tensor import BINARY, Array
from popcnn.plan.convolutions import Convolution
from popcnn.plan.raw_sums import over_classes

STEP_VALUES = 32
_TOP_EXPONENT = 14  # of a scaled filter's largest weight; halves end at 2**16
# A filter this many octaves below the largest still keeps 22 bits under the same scale.
_SHARED_SCALE_OCTAVES = 10


# What the kernel takes off each pixel, as it makes it a half.
_PIXEL_CENTRE = 128
# Sums of pixels stay in the tensor cores, whose truncation tells in a longer window.
_MAX_PIXEL_TAPS = 128


class Rescaling(NamedTuple):
    """A float product's result is `raw * scales + biases`."""

    scales: Array
    biases: Array  # by channel, or by border class and channel


def reads_whole_pixels(conv: Convolution) -> bool:
    """Whether float filters meet the pixels themselves, four bytes to a word, as exact halves."""
    return (
        conv is not None
        and conv.kernel.weights != BINARY
        and conv.normalize is not None
        and conv.source_type.channels <= 4
        and conv.groups == 1
        and conv.window.taps <= _MAX_PIXEL_TAPS
    )


def filters_for_pixels(conv: Convolution) -> tuple[Array, Array]:
    """Filters for four channels with the normalisation folded in, and biases by border class."""
    assert conv.normalize is not None and conv.bias is not None
    weights = conv.filters.astype(np.float64) * conv.normalize.scale
    means = over_classes(conv, weights @ conv.normalize.mean)
    biases = conv.bias + _PIXEL_CENTRE * weights.sum(axis=(1, 2, 3)) - means
    return pad_last(weights, 4), biases.astype(np.float32)


@dataclass(frozen=True)
class Gathering:
    """How a product reads its source."""

    unit: int  # channels that a lane loads at once
    band: int  # filters that read the same channels
    firsts: tuple[int, ...]  # for each band, the first unit of a pixel that it reads
    span: int  # units of each tap
    steps: int

    @classmethod
    def choose(cls, conv: Convolution, source: Layout) -> Gathering:
        if reads_whole_pixels(conv):
            return cls._in_units(conv, 4)
        singles = cls._in_units(conv, 1)
        if not isinstance(source, Planes):
            return singles
        octets = cls._in_units(conv, 8)
        return singles if 2 * singles.steps < octets.steps else octets

    @classmethod
    def _in_units(cls, conv: Convolution, unit: int) -> Gathering:
        filters, depth = len(conv.filters), conv.filters.shape[3]
        each = filters // conv.groups
        band = band_of(filters, conv.groups)
        starts = range(0, filters, band)
        firsts = [start // each * depth // unit for start in starts]
        ends = [divide_up(divide_up(min(s + band, filters), each) * depth, unit) for s in starts]
        span = max(end - first for first, end in zip(firsts, ends, strict=True))
        steps = divide_up(conv.window.taps * span * unit, STEP_VALUES)
        return cls(unit, band, tuple(firsts), span, steps)


def filter_unscales(weights: Array) -> Array:
    """Powers of two, by which filters are divided so that they suit half precision."""
    largest = np.abs(weights).max(axis=(1, 2, 3))
    exponents = np.frexp(np.where(largest > 0, largest, largest.max()))[1]
    if np.ptp(exponents) <= _SHARED_SCALE_OCTAVES:
        exponents[:] = exponents.max()
    return np.asarray(np.ldexp(np.float32(1), (exponents - 1 - _TOP_EXPONENT).clip(-126, 127)))


def pack_number_filters(weights: Array, groups: int, how: Gathering, dtype: np.dtype[Any]) -> Array:
    """`dtype` is what the kernel multiplies: bytes, halves, or floats as two halves."""
    rows = pad_last(_as_windows(weights, groups, how), STEP_VALUES)
    rows = np.pad(rows, [(0, padded_channels(len(rows)) - len(rows)), (0, 0)])
    columns = rows.reshape(-1, 4, 4, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
    by_load = columns.reshape(-1, 8, how.steps, 8 // how.unit, 4, how.unit)
    by_lane = by_load.swapaxes(3, 4).reshape(-1, 8, how.steps, 4, 8)
    if dtype.kind == "f":
        high = by_lane.astype(np.float16)
        terms = [high] if dtype == np.float16 else [high, (by_lane - high).astype(np.float16)]
        by_lane = np.concatenate(terms, axis=-1)
    words = np.ascontiguousarray(by_lane).view(np.uint32)
    return words.reshape(*words.shape[:4], -1, 2).transpose(2, 4, 0, 5, 1, 3)


def pack_depthwise_filters(weights: Array) -> Array:
    """[channel / 32][tap][channel % 32], as float32 or int32."""
    taps = pad_last(weights.reshape(len(weights), -1).T, 32)
    planes = taps.reshape(len(taps), -1, 32).swapaxes(0, 1)
    return planes.astype(np.float32 if weights.dtype.kind == "f" else np.int32)


def _as_windows(weights: Array, groups: int, how: Gathering) -> Array:
    filters, height, width, depth = weights.shape
    windows = np.zeros((filters, height * width, how.span * how.unit), weights.dtype)
    number = np.arange(filters)
    starts = (
        number // (filters // groups) * depth - np.take(how.firsts, number // how.band) * how.unit
    )
    for start in np.unique(starts):
        chosen = starts == start
        windows[chosen, :, start : start + depth] = weights[chosen].reshape(
            -1, height * width, depth
        )
    return (windows.swapaxes(1, 2) if how.unit == 1 else windows).reshape(filters, -1)
