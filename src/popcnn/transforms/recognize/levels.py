"""Levels: the binary or unsigned tensor that stands for a float tensor of evenly spaced values.

The functions here add the nodes that compute it: from a quantizer's source, from the floats
themselves, or from the levels before a pool or other data movement.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Node
from popcnn.graph.operations.elementwise import MAX_THRESHOLDS
from popcnn.graph.rewriter import Rewriter
from popcnn.graph.tensor import BINARY, UINT8, Array, TensorType
from popcnn.transforms.ranges import MonotoneChain
from popcnn.transforms.recognize.fitting import counting_steps, fit_scaling
from popcnn.transforms.recognize.quantizers import Quantizer
from popcnn.transforms.tables import collapsed, is_uniform, next_up, per_channel, tabulate_steps
from popcnn.transforms.thresholds import threshold_steps

_ROUNDING_ERROR = 1e-6  # of the largest value: a few float32 steps
_GRID_ERROR = 1e-4  # of the distance between two levels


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
            return [ops.Normalize.of(-offset / scale, scale, tensor.channels)]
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
        levels = replace(_rounded(rewriter, name, signs, values, -1, 1), bare_sign=name)
    elif ends and max(ends[1], 0) - min(ends[0], 0) <= UINT8.high:
        levels = _rounded(rewriter, name, source, values, *ends)
    else:
        levels = _counted(rewriter, name, quantizer)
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


def _rounded(
    rewriter: Rewriter, name: str, source: str, values: Array, low: int, high: int
) -> Levels:
    """Rounds the source to the integers from `low` to `high`. The format holds 0 too, to pad."""
    zero = max(-low, 0)
    if not low <= 0 <= high:
        source = rewriter.add(f"{name}.clipped", ops.Clip(float(low), float(high)), source)
    rounded = rewriter.add(f"{name}.bytes", ops.Quantize(1.0, zero, zero + max(high, 0)), source)
    return Levels(rounded, range(low + zero, high + zero + 1), values)


def _counted(rewriter: Rewriter, name: str, quantizer: Quantizer) -> Levels | None:
    """For any thresholds at which the values rise or fall along an even grid."""
    if (grid := _even_grid(quantizer)) is None:
        return None
    channels, top, source = rewriter.types[name].channels, len(grid) - 1, quantizer.source
    thresholds = np.broadcast_to(quantizer.thresholds, (len(quantizer.thresholds), channels))
    levels = np.searchsorted(grid, quantizer.values)
    if (np.ptp(levels, axis=0) != np.abs(np.diff(levels, axis=0)).sum(axis=0)).any():
        return None  # it is not monotone
    if top <= MAX_THRESHOLDS:
        steps = counting_steps(*_thresholds_by_level(thresholds, levels, top))
        for step in steps:
            source = rewriter.add(
                f"{name}.{'bytes' if step is steps[-1] else 'steps'}", step, source
            )
        return Levels(source, range(top + 1), grid[:, None])
    chain = MonotoneChain.ending_at(source, rewriter)
    if not (scaling := chain.starts_at_sums and fit_scaling(chain, thresholds, levels, top)):
        return None
    scaled = rewriter.add(f"{name}.steps", scaling, chain.start)
    return _rounded(rewriter, name, scaled, grid[:, None], 0, top)


def _thresholds_by_level(thresholds: Array, levels: Array, top: int) -> tuple[Array, Array]:
    """Where each level from 1 up begins, and the channels in which that is counted on `-x`."""
    falls = np.broadcast_to(levels[-1] < levels[0], thresholds.shape[1:])
    thresholds = np.where(falls, next_up(-thresholds[::-1]), thresholds)
    padded = np.pad(thresholds, ((1, 1), (0, 0)), constant_values=(-np.inf, np.inf))
    below = (levels[:, None] <= np.arange(top)[:, None]).sum(axis=0)
    return np.take_along_axis(padded, below, axis=0), falls


def levels_from_floats(rewriter: Rewriter, name: str, quantizer: Quantizer) -> Levels | None:
    """The slower way: the graph computes `name` as it did, and that is then rounded."""
    if (grid := _even_grid(quantizer)) is None:
        return None
    channels, top = rewriter.types[name].channels, len(grid) - 1
    scaling = ops.Normalize.of(grid[0], top / np.ptp(grid), channels)
    if not np.isfinite(scaling.scale).all():
        return None
    scaled = rewriter.add(f"{name}.steps", scaling, name)
    levels = _rounded(rewriter, name, scaled, grid[:, None], 0, top)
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
    format = rewriter.types[names[0]].format
    is_binary = format == BINARY
    wanted = f"{node.name}.bits" if is_binary else f"{node.name}.bytes"
    if isinstance(move, ops.MaxPool) or not (is_binary or isinstance(move, ops.Resample)):
        return replace(operands[0], name=rewriter.add(wanted, move, *names), values=values)
    # The operation does not take this format, so the levels pass through it as floats.
    floats = [rewriter.add(f"{name}.floats", ops.AsFloat(), name) for name in names]
    moved = rewriter.add(f"{node.name}.moved", move, *floats)
    zeros = per_channel(0, rewriter.types[moved].channels)
    back = ops.Threshold(zeros) if is_binary else ops.Quantize(1.0, 0, format.high)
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
