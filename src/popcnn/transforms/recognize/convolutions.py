"""Turns a float convolution into one with integer weights, followed by a scale and a bias.

With inputs `x = scale * level + offset` and a filter's weights `w = step * (integer + centre)`,

    sum(w * x) = step * scale * sum(integer * (level - zero))
               + step * scale * centre * sum(level - zero)
               + (scale * zero + offset) * sum(w)

The first sum is of integers. The second is a convolution with equal weights, which most layers do
not need. The third is a constant that joins the bias.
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
from popcnn.transforms.recognize import grids
from popcnn.transforms.recognize.canonicalize import pad_widths
from popcnn.transforms.recognize.levels import Levels
from popcnn.transforms.tables import along_inputs, is_uniform, per_channel, sums_of_constant

_PADDING_ERROR = 1e-4  # of the distance between two levels
# Input channels of a filter. With fewer, a second convolution costs more than floats would.
_LEAST_DEPTH = 8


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
    rows = conv.weights.values().reshape(-1, conv.weights.fan_in)
    suits = conv.weights.fan_in > 1 and (conv.window is None or conv.window.always_overlaps)
    if grid := suits and grids.plus_or_minus(rows):
        signs = Weights.of(grid.integers.reshape(conv.weights.shape) > 0)
        sums = rewriter.add(f"{name}.sums", ops.Conv(signs, conv.window, conv.groups), source)
        rewriter.define(name, ops.Affine(grid.steps.astype(np.float32), conv.bias), sums)
    else:
        rewriter.define(name, conv, source)


def lower_on_levels(
    rewriter: Rewriter, name: str, conv: ops.Conv, levels: Levels, fill: float
) -> Format | None:
    """Makes it sum integers, if it can, and gives its new weights' format. It pads with `fill`."""
    filters, (scale, offset) = conv.weights.values(), levels.line
    source, is_deep = rewriter.types[levels.name].format, filters.shape[-1] >= _LEAST_DEPTH
    # The level that stands for `fill`. With no padding any will do, and the nearest is best.
    exact = (fill - offset) / scale
    padding = int(np.rint(np.nan_to_num(exact[0])).clip(source.low, source.high))
    is_padded = bool(conv.window and conv.window.is_padded)
    needs_border = is_padded and not (np.abs(exact - padding) <= _PADDING_ERROR).all()
    if needs_border and not is_deep:
        return None
    if is_uniform(scale):
        scaled, factor = filters, scale[0]
    else:  # it cannot be taken out of the sum, so it goes into the weights
        scaled, factor = filters * along_inputs(filters, scale, conv.groups).astype(np.float32), 1
    if not (grid := _grid_of(scaled, source, is_deep)):
        return None
    if source == BINARY and not grid.is_binary:
        unsigned = _as_unsigned(rewriter, name, levels, pads_with_middle=is_padded and not padding)
        return lower_on_levels(rewriter, name, conv, unsigned, fill)

    zero, pad_value = (0, padding if is_padded else 0) if source == BINARY else (padding, 0)
    layer = ops.Conv(conv.weights, conv.window, conv.groups, zero=zero, pad_value=pad_value)
    excess = offset + scale * padding - fill if needs_border else np.zeros(1)
    bias = conv.bias + sums_of_constant(filters, offset + scale * zero - excess, conv.groups)
    steps = grid.steps * factor
    scaling = ops.Affine(steps.astype(np.float32), bias.astype(np.float32))
    shifts = (steps * grid.centres).astype(np.float32)
    border = _tap_sums(filters, excess, conv.groups) if needs_border else np.zeros(1)
    weights = _stored(grid, layer, source)
    if not (
        weights and all(np.isfinite(x).all() for x in (*vars(scaling).values(), shifts, border))
    ):
        return None

    def add_conv(suffix: str, weights: Weights | None) -> str:
        assert weights
        return rewriter.add(f"{name}.{suffix}", replace(layer, weights=weights), levels.name)

    # Other terms come first, so that the layer's own stage adds them and goes on.
    terms, whole_term = [], None
    if grid.centres.any() and weights.format == INT8 and _are_int8(grid.centres, weights.fan_in):
        centres = np.broadcast_to(grid.centres.astype(np.int16)[:, None], grid.integers.shape)
        whole_term = add_conv("centres", Weights.coded(INT8, filters.shape, centres))
    elif grid.centres.any():
        ones = replace(grid, integers=np.ones_like(grid.integers))
        totals = add_conv("centres", _stored(ones, layer, source))
        terms.append(rewriter.add(f"{name}.shifts", ops.Affine(shifts, 0 * shifts), totals))
    if needs_border:
        terms.append(_add_border(rewriter, name, conv, levels.name, border))
    add = ops.Add(len(filters))
    if len(terms) == 2:
        terms = [rewriter.add(f"{name}.terms", add, *reversed(terms))]
    sums = add_conv("sums", weights)
    if whole_term:
        sums = rewriter.add(f"{name}.total", add, sums, whole_term)
    if terms:
        rewriter.define(name, add, rewriter.add(f"{name}.scaled", scaling, sums), *terms)
    else:
        rewriter.define(name, scaling, sums)
    return weights.format


def _as_unsigned(rewriter: Rewriter, name: str, levels: Levels, pads_with_middle: bool) -> Levels:
    """Only binary weights take bits. For others, -1 and +1 become 0 and 1, or 0 and 2."""
    high = 1 + pads_with_middle
    floats = rewriter.add(f"{name}.signs", ops.AsFloat(), levels.name)
    unsigned = rewriter.add(f"{name}.bytes", ops.Quantize(1.0, high - 1, high), floats)
    return Levels(unsigned, range(0, high + 1, high), levels.values)


def _grid_of(filters: Array, source: Format, is_deep: bool) -> grids.Grid | None:
    """On binary input, two binary convolutions are faster than one of any other kind."""
    rows = filters.reshape(len(filters), -1)
    if not np.isfinite(rows).all():
        return None
    return (
        grids.plus_or_minus(rows)
        or (grids.with_any_centre(rows, 1) if is_deep and source == BINARY else None)
        or grids.through_zero(rows)
        or (grids.with_any_centre(rows) if is_deep else None)
    )


def _stored(grid: grids.Grid, layer: ops.Conv, source: Format) -> Weights | None:
    """Integer filters in their narrowest form, unless no kernel could hold their sums."""
    rows, filters = grid.integers, grid.integers.reshape(layer.weights.shape)
    weights = (
        Weights.of(filters > 0) if grid.is_binary else Weights.narrowest(filters.astype(np.int8))
    )
    is_exact = source.distance_from(layer.zero) * weights.largest_total() <= EXACT_IN_FLOAT32
    if not (is_exact or (source != BINARY and int8_sums_fit(filters))):
        return None
    overlaps = layer.window is None or layer.window.always_overlaps
    if weights.format == BINARY and not (is_exact and overlaps):
        weights = Weights.of(weights.values())
    if weights.format == BINARY and np.ptp(rows[0]):
        return weights
    coded = Weights.coded(weights.format, weights.shape, rows.astype(np.int16))
    return coded if coded.nbytes < weights.nbytes else weights


def _are_int8(centres: Array, fan_in: int) -> bool:
    """Whether filters of these weights are int8, and their sums can join another layer's."""
    largest = np.abs(centres).max()
    return not (centres % 1).any() and bool(
        largest <= INT8.high and largest * fan_in * UINT8.high <= 2**29
    )


def _tap_sums(filters: Array, values: Array, groups: int) -> Array:
    """What each tap adds on a map that holds one value a channel."""
    terms = filters * along_inputs(filters, values, groups)
    return np.asarray(terms.sum(axis=-1, keepdims=True), np.float32)


def _add_border(rewriter: Rewriter, name: str, conv: ops.Conv, source: str, taps: Array) -> str:
    """Where no level stands for the padding, this term takes back what the nearest one adds.

    It depends only on which taps lie inside the map, so it convolves one channel of ones.
    """
    zeros = per_channel(0, rewriter.types[source].channels)
    floats = rewriter.add(f"{name}.input", ops.AsFloat(), source)
    ones = rewriter.add(f"{name}.ones", ops.Affine(zeros, zeros + 1), floats)
    inside = rewriter.add(f"{name}.inside", ops.Slice(0, 1), ones)
    border = ops.Conv(Weights.of(taps), conv.window, bias=np.zeros(len(taps), np.float32))
    return rewriter.add(f"{name}.border", border, inside)
