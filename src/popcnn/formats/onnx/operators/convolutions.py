"""Convolutions of any rank, transposed ones too.

The graph's `Conv` has two spatial axes. Other ranks are rearranged to suit it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.formats.onnx.budget import require_table_size
from popcnn.formats.onnx.operators import Call, apply, operator
from popcnn.formats.onnx.operators.windows import (
    Sweep,
    declared_sweeps,
    padding_rule,
    require_room,
    sweeps_of,
    window_of,
)
from popcnn.formats.onnx.variables import MixesImages, Value, Variable, resampled
from popcnn.graph.operations import Conv
from popcnn.graph.tensor import Array
from popcnn.graph.weights import Weights
from popcnn.graph.window import Window

_MOST_SEPARATE_PHASES = 16
_MOST_LEVELS = 256


@operator("Conv")
def _convolve(call: Call) -> Value:
    filters, x, groups = call.constant(1), call.variable(), call.attribute("group", 1)
    sweeps = sweeps_of(call, filters.shape[2:])
    _require_channels(x, filters.shape[1] * groups)
    return _convolved(x, filters, call.constant(2, np.zeros(len(filters))), sweeps, groups)


@operator("ConvTranspose")
def _convolve_transposed(call: Call) -> Value:
    """A convolution with a filter for each phase of the stride, whose results interleave."""
    filters, x, groups = call.constant(1), call.variable(), call.attribute("group", 1)
    _require_channels(x, len(filters))
    spreads = declared_sweeps(call, filters.shape[2:])
    grouped = filters.reshape(groups, -1, *filters.shape[1:]).swapaxes(1, 2)
    filters = grouped.reshape(-1, *grouped.shape[2:])
    channels, rank, strides = len(filters), len(spreads), [s.stride for s in spreads]
    extents = [_transposed_extent(call, axis, spread) for axis, spread in enumerate(spreads)]
    phases = [_phases(spread, *extent) for spread, extent in zip(spreads, extents, strict=True)]
    counts, bias = [sweep.count for _, sweep in phases], call.constant(2, np.zeros(channels))

    # If the phases' windows differ, one convolution holds zeros. Those would widen binary weights,
    # and swell any quantised ones. Floats are faster as one, by Winograd's method.
    apart = [
        [_own_taps(row, sweep, s.size) for row in taps]
        for (taps, sweep), s in zip(phases, spreads, strict=True)
    ]
    differ = any(len({sweep for _, sweep in axis}) > 1 for axis in apart)
    is_quantized = len(np.unique(filters[0])) <= min(_MOST_LEVELS, filters[0].size // 2)
    is_apart = differ and is_quantized and math.prod(strides) <= _MOST_SEPARATE_PHASES
    parts = itertools.product(*apart) if is_apart else [phases]
    y = apply("Concat", *(_phase_convolved(x, filters, bias, p, groups) for p in parts), axis=1)
    assert isinstance(y, Variable)
    if is_apart:
        y = y.reshape((x.shape[0], math.prod(strides), channels, *counts))
        y = y.transpose((0, 2, 1, *range(3, y.ndim)))
    y = y.reshape((x.shape[0], channels, *strides, *counts))
    y = y.transpose((0, 1, *(at for axis in range(rank) for at in (2 + rank + axis, 2 + axis))))
    y = y.reshape((x.shape[0], channels, *np.multiply(strides, counts)))
    for axis, (_, length) in enumerate(extents):
        y = y.pick(2 + axis, range(length))
    return y


def _phase_convolved(
    x: Variable, filters: Array, bias: Array, phases: Sequence[tuple[Array, Sweep]], groups: int
) -> Variable:
    """Each filter becomes one for each of these phases."""
    for axis, (taps, _) in enumerate(phases, 2):
        count = filters.size // filters.shape[axis] * taps.size
        limits.TENSOR_VALUES.require(count, "with a filter for each phase of its stride, it")
        padded = np.insert(filters, filters.shape[axis], 0, axis=axis)
        phased = np.moveaxis(padded.take(taps, axis=axis), axis, 1)
        filters = phased.reshape(-1, *phased.shape[2:])
    biases = np.repeat(bias, len(filters) // len(bias))
    return _convolved(x, filters, biases, [sweep for _, sweep in phases], groups)


def _own_taps(taps: Array, sweep: Sweep, none: int) -> tuple[Array, Sweep]:
    """One phase, less the taps at its ends that have no weight, as far as the padding allows."""
    has_weight = taps != none
    first = min(int(has_weight.argmax()), sweep.before)
    last = min(int(has_weight[::-1].argmax()), sweep.after)
    size, before, after = sweep.size - first - last, sweep.before - first, sweep.after - last
    return taps[None, first : first + size], Sweep(sweep.length, size, before=before, after=after)


def _transposed_extent(call: Call, axis: int, spread: Sweep) -> tuple[int, int]:
    """How many results are cropped from the front, and how many are kept."""
    rank, rule = call.value(0).ndim - 2, padding_rule(call)
    extra = (call.attribute("output_padding", None) or [0] * rank)[axis]
    full = (spread.length - 1) * spread.stride + spread.span + extra
    if shape := call.attribute("output_shape", None):
        length = shape[-rank:][axis]
    elif rule.startswith("SAME"):
        length = spread.length * spread.stride
    else:
        return spread.before, full - spread.before - spread.after
    total = max(full - length, 0)
    return (total // 2 if rule == "SAME_UPPER" else total - total // 2), length


def _phases(spread: Sweep, cropped: int, length: int) -> tuple[Array, Sweep]:
    """The weight that each phase and tap takes (`size` for none), and the phases' common sweep."""
    stride = spread.stride
    before = max((spread.span - 1 - cropped) // stride, 0)
    size = before + (cropped + stride - 1) // stride + 1
    require_table_size(length)
    require_table_size(stride * size)
    reach = (before - np.arange(size)) * stride + np.arange(stride)[:, None] + cropped
    is_weight = (reach >= 0) & (reach < spread.span) & (reach % spread.dilation == 0)
    after = max(-(-length // stride) + size - 1 - before - spread.length, 0)
    taps = np.where(is_weight, reach // spread.dilation, spread.size)
    return taps, Sweep(spread.length, size, before=before, after=after)


def _convolved(
    x: Variable, filters: Array, bias: Array, sweeps: Sequence[Sweep], groups: int
) -> Variable:
    require_room(sweeps)
    images, counts = x.shape[0], [sweep.count for sweep in sweeps]
    if images % x.tensor.batch:
        raise MixesImages
    if len(sweeps) <= 2 and images == x.tensor.batch:
        down, across = [Sweep(1), *sweeps][-2:]
        source = x.stored_as((x.shape[1], down.length, across.length))
        filters = filters.reshape(len(filters), -1, down.size, across.size)
        conv = float_conv(filters, bias, window_of(down, across), groups)
        return Variable.of(source.then(conv), (images, len(filters), *counts), x.dtype)
    # The taps of every axis but the last become channels, and their windows become rows.
    *outer, across = sweeps
    for axis, sweep in enumerate(outer):
        x = resampled(x, 2 + axis, sweep.positions().ravel())
    batch, end = x.tensor.batch, 3 + 2 * len(outer)
    split = [length for sweep in outer for length in (sweep.count, sweep.size)]
    x = x.reshape((batch, images // batch, x.shape[1], *split, across.length))
    x = x.transpose((0, 2, *range(4, end, 2), 1, *range(3, end, 2), end))
    rows = images // batch * math.prod(counts[:-1])
    x = x.reshape((batch, x.size // (batch * rows * across.length), rows, across.length))
    y = _convolved(x, filters, bias, [Sweep(rows), across], groups)
    y = y.reshape((batch, len(filters), images // batch, math.prod(counts)))
    return y.transpose((0, 2, 1, 3)).reshape((images, len(filters), *counts))


def _require_channels(x: Variable, channels: int) -> None:
    if x.shape[1] != channels:
        raise ModelError(f"its filters take {channels} channels, but its input is {x.shape}")


def float_conv(filters: Array, bias: Array, window: Window | None, groups: int = 1) -> Conv:
    """`filters` is (out, in, height, width)."""
    weights = Weights.of(np.ascontiguousarray(filters.transpose(0, 2, 3, 1), np.float32))
    return Conv(weights, window, groups, bias.astype(np.float32))
