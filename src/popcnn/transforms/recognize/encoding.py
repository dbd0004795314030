"""From a staircase to the nodes that compute its bits or bytes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.tensor import Array
from popcnn.transforms.recognize.codes import Code
from popcnn.transforms.recognize.draft import Draft
from popcnn.transforms.recognize.fitting import fit_rounding
from popcnn.transforms.recognize.reach import ancestry
from popcnn.transforms.recognize.stairs import Stair
from popcnn.transforms.recognize.steps import next_up, spread

_BYTE_VALUES = 256
_GRID_ERROR = 1e-4  # of a step


def code_from_source(draft: Draft, name: str, stair: Stair) -> Code | None:
    """The code of the tensor `name`, computed from the staircase's source."""
    code: Code | None
    if len(stair.edges) == 1:
        code = _bits(draft, name, stair)
    elif stair.is_bare_sign:
        signs = draft.add(f"{name}.sign", ops.Activation("sign"), stair.source)
        code = replace(_bytes(draft, name, signs, stair.values, -1, 1), bare_sign=name)
    elif (ends := stair.rounded_range) and max(ends[1], 0) - min(ends[0], 0) < _BYTE_VALUES:
        code = _rounded(draft, name, stair.source, stair.values, *ends)
    else:
        code = _fitted(draft, name, stair)
    return code if code and code.is_even else None


def code_from_values(draft: Draft, name: str, stair: Stair) -> Code | None:
    """Bytes computed from the tensor `name` itself, if its values lie on a grid."""
    if (grid := _grid(stair)) is None:
        return None
    channels, top = draft.types[name].channels, len(grid) - 1
    scaling = ops.Normalize(spread(grid[0], channels), spread(top / np.ptp(grid), channels))
    if not np.isfinite(scaling.scale).all():
        return None
    steps = draft.add(f"{name}.steps", scaling, name)
    rounded = draft.add(f"{name}.bytes", ops.Quantize(1.0, 0), steps)
    code = Code(rounded, range(top + 1), grid[:, None])
    return code if code.is_even else None


def _grid(stair: Stair) -> Array | None:
    """At most 256 evenly spaced values, among which are all of the staircase's."""
    values = np.unique(stair.values).astype(np.float64)
    if len(values) < 2 or not np.isfinite(values).all():
        return None
    steps = round(np.ptp(values) / np.diff(values).min())
    symbols = (values - values[0]) * steps / np.ptp(values)
    if steps >= _BYTE_VALUES or np.abs(symbols - np.rint(symbols)).max() > _GRID_ERROR:
        return None
    grid = np.linspace(values[0], values[-1], steps + 1, dtype=np.float32)
    grid[np.rint(symbols).astype(int)] = values
    return grid


def _fitted(draft: Draft, name: str, stair: Stair) -> Code | None:
    """One rounding in place of a comparison for each edge, where integer sums allow it."""
    origin, grid = ancestry(draft, stair.source), _grid(stair)
    if not draft.types[origin.root].format.is_int32 or origin.pooled or grid is None:
        return None
    channels, top = draft.types[name].channels, len(grid) - 1
    symbols = np.searchsorted(grid, stair.values)
    is_monotone = np.ptp(symbols, axis=0) == np.abs(np.diff(symbols, axis=0)).sum(axis=0)
    edges = np.broadcast_to(stair.edges, (len(stair.edges), channels))
    line = fit_rounding(origin, edges, symbols, top) if is_monotone.all() else None
    if line is None:
        return None
    steps = draft.add(f"{name}.steps", line, origin.root)
    return _rounded(draft, name, steps, grid[:, None], 0, top)


def threshold_steps(edges: Array, opposite: Array) -> list[ops.Operation]:
    """They give +1 for `x >= edge`, but in the `opposite` channels for `x < edge`."""
    if not opposite.any():
        return [ops.Threshold(edges)]
    signs = spread(np.where(opposite, -1, 1), len(edges))
    negation = ops.Affine(signs, np.zeros_like(signs))
    return [negation, ops.Threshold(np.where(opposite, next_up(-edges), edges))]


def _bits(draft: Draft, name: str, stair: Stair) -> Code:
    """+1 stands for the greater value, so that a maximum of values is one of bits."""
    edges, source = spread(stair.edges[0], draft.types[name].channels), stair.source
    *negation, threshold = threshold_steps(edges, stair.values[1] < stair.values[0])
    for step in negation:
        source = draft.add(f"{name}.negated", step, source)
    bits = draft.add(f"{name}.bits", threshold, source)
    return Code(bits, range(-1, 2, 2), np.sort(stair.values, axis=0))


def _rounded(draft: Draft, name: str, source: str, values: Array, low: int, high: int) -> Code:
    clipped = draft.add(f"{name}.clipped", ops.Clip(float(low), float(high)), source)
    return _bytes(draft, name, clipped, values, low, high)


def _bytes(draft: Draft, name: str, source: str, values: Array, low: int, high: int) -> Code:
    """For a source that lies from `low` to `high`."""
    zero = max(-low, 0)
    rounded = draft.add(f"{name}.bytes", ops.Quantize(1.0, zero), source)
    return Code(rounded, range(low + zero, high + zero + 1), values)
