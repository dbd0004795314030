"""Levels: the binary or uint8 tensor that stands for a float tensor of evenly spaced values.

The functions here add the nodes that compute it: from a quantizer's source, from the floats
themselves, or from the levels before a pool or other data movement.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Node
from popcnn.graph.rewriter import Rewriter
from popcnn.graph.tensor import BINARY, UINT8, Array, TensorType
from popcnn.transforms.ranges import MonotoneChain
from popcnn.transforms.recognize.quantizers import Quantizer
from popcnn.transforms.tables import collapsed, is_uniform, per_channel, tabulate, tabulate_steps
from popcnn.transforms.thresholds import threshold_steps

_ROUNDING_ERROR = 1e-6  # of the largest value: a few float32 steps
_GRID_ERROR = 1e-4  # of the distance between two levels
# For fitting a rounding to thresholds:
_STEEPEST = 256.0
_BISECTIONS = 48
_FAR = 1e6  # how far past the first or last level a result may lie


@dataclass(frozen=True, eq=False)
class Levels:
    """Where the tensor `name` holds `integers[n]`, the float tensor holds `values[n]`."""

    name: str
    integers: range
    values: Array  # a table
    bare_sign: str | None = None  # the layer whose 0 keeps this from being binary

    @cached_property
    def line(self) -> tuple[Array, Array]:
        """In float64, the scale and offset that take a level to its value, or nearest to it."""
        values, integers = self.values.astype(np.float64), self.integers
        # The value next to 0 is the source's own scale, without any rounding.
        zeros = np.flatnonzero((values == 0).all(axis=1))
        first = int(zeros[0]) if len(zeros) else 0
        second = (first - 1 if first else 1) if len(zeros) else len(values) - 1
        scale = (values[second] - values[first]) / (integers[second] - integers[first])
        return scale, values[first] - scale * integers[first]

    @property
    def is_evenly_spaced(self) -> bool:
        if not np.isfinite(self.values).all():
            return False
        scale, offset = self.line
        errors = np.abs(self.values - (np.array(self.integers)[:, None] * scale + offset))
        return bool((errors <= _ROUNDING_ERROR * np.abs(self.values).max(axis=0)).all())

    def dequantizer(self, tensor: TensorType) -> list[ops.Operation]:
        """The steps from the levels, which are of type `tensor`, to floats."""
        scale, offset = self.line
        scales, offsets = per_channel(scale, tensor.channels), per_channel(offset, tensor.channels)
        if tensor.format == BINARY:
            is_plain = (scale == 1).all() and not offset.any()
            return [ops.AsFloat()] if is_plain else [ops.AsFloat(), ops.Affine(scales, offsets)]
        if scale.all():
            return [ops.Normalize(per_channel(-offset / scale, tensor.channels), scales)]
        return [ops.Affine(scales, offsets)]

    def dequantizes_exactly(self, tensor: TensorType) -> bool:
        table = tabulate_steps(self.dequantizer(tensor), np.array(self.integers)[:, None])
        return bool((table == self.values).all())


def levels_from_source(rewriter: Rewriter, name: str, quantizer: Quantizer) -> Levels | None:
    """The levels of the tensor `name`, computed from its quantizer's source."""
    source, values, ends = quantizer.source, quantizer.values, quantizer.rounded_range
    levels: Levels | None
    if len(quantizer.thresholds) == 1:
        levels = _binary(rewriter, name, quantizer)
    elif quantizer.is_bare_sign:
        signs = rewriter.add(f"{name}.sign", ops.Activation("sign"), source)
        levels = replace(_uint8(rewriter, name, signs, values, -1, 1), bare_sign=name)
    elif ends and max(ends[1], 0) - min(ends[0], 0) <= UINT8.high:
        levels = _clipped_uint8(rewriter, name, source, values, *ends)
    else:
        levels = _fitted_uint8(rewriter, name, quantizer)
    return levels if levels and levels.is_evenly_spaced else None


def _binary(rewriter: Rewriter, name: str, quantizer: Quantizer) -> Levels:
    """+1 stands for the greater value, so that a max pool can run on the levels."""
    thresholds = per_channel(quantizer.thresholds[0], rewriter.types[name].channels)
    source, falls = quantizer.source, quantizer.values[1] < quantizer.values[0]
    *negation, threshold = threshold_steps(thresholds, falls)
    for step in negation:
        source = rewriter.add(f"{name}.negated", step, source)
    binary = rewriter.add(f"{name}.bits", threshold, source)
    return Levels(binary, range(-1, 2, 2), np.sort(quantizer.values, axis=0))


def _uint8(
    rewriter: Rewriter, name: str, source: str, values: Array, low: int, high: int
) -> Levels:
    """Rounds a source that lies from `low` to `high`."""
    zero = max(-low, 0)
    rounded = rewriter.add(f"{name}.bytes", ops.Quantize(1.0, zero), source)
    return Levels(rounded, range(low + zero, high + zero + 1), values)


def _clipped_uint8(
    rewriter: Rewriter, name: str, source: str, values: Array, low: int, high: int
) -> Levels:
    clipped = rewriter.add(f"{name}.clipped", ops.Clip(float(low), float(high)), source)
    return _uint8(rewriter, name, clipped, values, low, high)


def _fitted_uint8(rewriter: Rewriter, name: str, quantizer: Quantizer) -> Levels | None:
    """One rounding in place of a comparison with each threshold, where integer sums allow it."""
    chain, grid = MonotoneChain.ending_at(quantizer.source, rewriter), _even_grid(quantizer)
    if not rewriter.types[chain.start].format.is_int32 or chain.is_pooled or grid is None:
        return None
    channels, top = rewriter.types[name].channels, len(grid) - 1
    levels = np.searchsorted(grid, quantizer.values)
    is_monotone = np.ptp(levels, axis=0) == np.abs(np.diff(levels, axis=0)).sum(axis=0)
    thresholds = np.broadcast_to(quantizer.thresholds, (len(quantizer.thresholds), channels))
    scaling = _fit_scaling(chain, thresholds, levels, top) if is_monotone.all() else None
    if scaling is None:
        return None
    scaled = rewriter.add(f"{name}.steps", scaling, chain.start)
    return _clipped_uint8(rewriter, name, scaled, grid[:, None], 0, top)


def _fit_scaling(
    chain: MonotoneChain, thresholds: Array, levels: Array, top: int
) -> ops.Affine | None:
    """A scaling of the chain's sums that gives `levels`, once rounded and clipped to 0..`top`.

    It and the quantizer are both monotone. So they agree on every sum if they agree on the first,
    the last, and the two beside each threshold.
    """
    assert chain.integers
    integers, last = chain.integers, len(chain.integers) - 1
    rises, counts = chain.crossings(thresholds)
    ends = np.broadcast_to([[0], [last]], (2, counts.shape[1]))
    ranks = np.concatenate([counts - 1, counts, ends]).clip(0, last)
    columns = zip(counts.T, ranks.T, strict=True)
    rows = np.stack([np.searchsorted(*column, side="right") for column in columns], axis=1)
    wanted = np.take_along_axis(levels, rows, axis=0)
    sums = integers[0] + np.where(rises, ranks, last - ranks) * integers.step
    floors = wanted - np.where(wanted == 0, _FAR, 0.5)
    ceilings = wanted + np.where(wanted == top, _FAR, 0.5)
    scaling = ops.Affine(*(x.astype(np.float32) for x in _line_between(sums, floors, ceilings)))
    results = np.rint(tabulate(scaling, sums.astype(np.float32))).clip(0, top)
    return scaling if (results == wanted).all() else None


def _line_between(x: Array, floors: Array, ceilings: Array) -> tuple[Array, Array]:
    """The line with the widest margin. That is concave in the slope, so bisection finds it."""
    columns = np.arange(floors.shape[1])
    x = np.broadcast_to(x, floors.shape)
    low, high = np.full(len(columns), -_STEEPEST), np.full(len(columns), _STEEPEST)
    for _ in range(_BISECTIONS):
        slope = (low + high) / 2
        least, most = floors - slope * x, ceilings - slope * x
        steeper = x[least.argmax(axis=0), columns] > x[most.argmin(axis=0), columns]
        low, high = np.where(steeper, slope, low), np.where(steeper, high, slope)
    return slope, (least.max(axis=0) + most.min(axis=0)) / 2


def levels_from_floats(rewriter: Rewriter, name: str, quantizer: Quantizer) -> Levels | None:
    """The slower way: the graph computes `name` as it did, and that is then rounded to uint8."""
    if (grid := _even_grid(quantizer)) is None:
        return None
    channels, top = rewriter.types[name].channels, len(grid) - 1
    scaling = ops.Normalize(*(per_channel(x, channels) for x in (grid[0], top / np.ptp(grid))))
    if not np.isfinite(scaling.scale).all():
        return None
    scaled = rewriter.add(f"{name}.steps", scaling, name)
    levels = _uint8(rewriter, name, scaled, grid[:, None], 0, top)
    return levels if levels.is_evenly_spaced else None


def _even_grid(quantizer: Quantizer) -> Array | None:
    """At most 256 evenly spaced values, among which are all of the quantizer's."""
    values = np.unique(quantizer.values).astype(np.float64)
    if len(values) < 2 or not np.isfinite(values).all():
        return None
    top = round(np.ptp(values) / np.diff(values).min())
    levels = (values - values[0]) * top / np.ptp(values)
    if top > UINT8.high or np.abs(levels - np.rint(levels)).max() > _GRID_ERROR:
        return None
    grid = np.linspace(values[0], values[-1], top + 1, dtype=np.float32)
    grid[np.rint(levels).astype(int)] = values
    return grid


def levels_after_move(rewriter: Rewriter, node: Node, operands: list[Levels]) -> Levels | None:
    """For a max pool or data movement: the same operation on its operands' levels."""
    move, names = node.operation, [x.name for x in operands]
    values = _moved_values(move, operands)
    if values is None:
        return None
    is_binary = rewriter.types[names[0]].format == BINARY
    wanted = f"{node.name}.bits" if is_binary else f"{node.name}.bytes"
    if isinstance(move, ops.MaxPool) or not (is_binary or isinstance(move, ops.Resample)):
        return replace(operands[0], name=rewriter.add(wanted, move, *names), values=values)
    # The operation does not take this format, so the levels pass through it as floats.
    floats = [rewriter.add(f"{name}.floats", ops.AsFloat(), name) for name in names]
    moved = rewriter.add(f"{node.name}.moved", move, *floats)
    zeros = per_channel(0, rewriter.types[moved].channels)
    back = ops.Threshold(zeros) if is_binary else ops.Quantize(1.0, 0)
    return replace(operands[0], name=rewriter.add(wanted, back, moved), values=values)


def _moved_values(move: ops.Operation, operands: list[Levels]) -> Array | None:
    """What the moved levels stand for, unless that would differ within a channel."""
    integers, values, (scale, _) = operands[0].integers, operands[0].values, operands[0].line
    uniform, rises = is_uniform(values), bool((scale >= 0).all())
    match move:
        case ops.MaxPool() if rises:
            return values
        case ops.Upsample():
            return values
        case ops.Slice(start, stop):
            return collapsed(values if uniform else values[:, start:stop])
        case ops.Rearrange() if uniform:
            return collapsed(values)
        case ops.Resample(_, positions, None) if uniform and rises and positions.min() >= 0:
            return collapsed(values)
        case ops.Concatenate() if uniform:
            alike = (x.integers == integers and (x.values == values[:, :1]).all() for x in operands)
            return collapsed(values) if all(alike) else None
    return None
