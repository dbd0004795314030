"""Operators that take parts of an axis, or lengthen it."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats.onnx.calls import Call, axes_of, operator
from popcnn.formats.onnx.elementwise import combine
from popcnn.formats.onnx.storage import Along, in_stored_order, require_table_size, resampled
from popcnn.formats.onnx.variables import Value, Variable, require_constant_size
from popcnn.graph.operations import Concatenate, Rearrange
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.tensor import Array


@operator("Slice")
def _slice(call: Call) -> Value:
    x, starts, ends = call.value(0), call.setting(1, "starts"), call.setting(2, "ends")
    axes = axes_of(call.setting(3, "axes", range(len(starts))), x.ndim)
    steps = call.setting(4, "steps", [1] * len(starts))
    y = x
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length = x.shape[axis]
        # Unlike Python, ONNX clamps a start before the front to the first value, going backwards.
        y = _picked(y, axis, range(length)[max(start, -length) : end : step])
    return y


@operator("Split")
def _split(call: Call) -> list[Value]:
    x, axis = call.value(0), call.axis(0)
    length, count = x.shape[axis], call.output_count
    if call.attribute("num_outputs", count) != count:
        raise ModelError(f"its num_outputs is not the {count} outputs that it has")
    even = -(-length // count)
    sizes = call.setting(1, "split", [even] * (count - 1) + [length - even * (count - 1)])
    if sum(sizes) != length or min(sizes) < 0:
        raise ModelError(f"it cannot split an axis of length {length} into {sizes}")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_picked(x, axis, range(start, stop)) for start, stop in edges]


@operator("Gather")
def _gather(call: Call) -> Value:
    indices, x, axis = call.constant(1), call.value(0), call.axis(0)
    length = x.shape[axis]
    if ((indices < -length) | (indices >= length)).any():
        raise ModelError(f"its indices do not lie within an axis of length {length}")
    positions = indices.ravel().astype(np.int64) % length
    first, step = int(positions[:1].sum()), int(np.diff(positions[:2]).sum()) or 1
    evenly = range(first, first + step * len(positions), step)
    y = (
        _picked(x, axis, evenly)
        if np.array_equal(positions, evenly)
        else _taken(x, axis, positions)
    )
    return y.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("GatherND")
def _gather_points(call: Call) -> Value:
    """The indexed axes become one, along which it is a plain gather."""
    indices, x, shared = call.constant(1), call.value(0), call.attribute("batch_dims", 0)
    *places, depth = indices.shape
    lengths, rest = x.shape[: shared + depth], x.shape[shared + depth :]
    limits = np.array(lengths[shared:])
    if ((indices < -limits) | (indices >= limits)).any():
        raise ModelError(f"its indices do not lie within axes of lengths {lengths[shared:]}")
    outer = np.indices(places, sparse=True)[:shared]
    positions = np.ravel_multi_index((*outer, *np.moveaxis(indices % limits, -1, 0)), lengths)
    return call.apply("Gather", x.reshape((math.prod(lengths), *rest)), np.asarray(positions))


@operator("Concat")
def _concatenate(call: Call) -> Value:
    axis = call.axis()
    parts = [call.value(index) for index in range(len(call.inputs))]
    parts = [x for x in parts if x.size] or parts
    if len({(*x.shape[:axis], *x.shape[axis + 1 :], x.ndim) for x in parts}) > 1:
        shapes = " and ".join(str(x.shape) for x in parts)
        raise ModelError(f"it joins shapes {shapes} along axis {axis}. Their others must be equal")
    if len(parts) == 1:
        return parts[0]
    if call.is_constant:
        require_constant_size([sum(x.size for x in parts)], parts[0].dtype)
        return np.concatenate([np.asarray(x) for x in parts], axis)
    first = next(x for x in parts if isinstance(x, Variable))
    along = Along.channels(first, axis)
    is_moved = isinstance(along.tensor.operation, Rearrange) and along.tensor is not first.tensor
    if is_moved and (first.ndim, axis) == (3, 1):
        # A detector's rows of boxes: as vectors they are written in order, not as many channels.
        flat = [x.reshape((x.shape[0], math.prod(x.shape[1:]))) for x in parts]
        rows = sum(x.shape[1] for x in parts)
        return call.apply("Concat", *flat, axis=1).reshape((first.shape[0], rows, first.shape[2]))
    tensors = []
    for x in parts:
        shape = (x.shape[axis], *along.tensor.shape[1:])
        if not isinstance(x, Variable):
            x = combine("second", along.x.pick(axis, range(1)), x)
        # The stand-in has the layout that the part needs.
        layout = along.result(replace(along.tensor, type=replace(along.tensor.type, shape=shape)))
        tensors.append(in_stored_order(x, layout).stored_as(shape))
    return along.result(tensors[0].then(Concatenate(), *tensors[1:]))


@operator("Pad")
def _pad(call: Call) -> Value:
    x, pads = call.value(0), call.setting(1, "pads")
    (fill,) = call.setting(2, "value", 0.0) or [0.0]
    axes = axes_of(call.setting(3, "axes", range(x.ndim)), x.ndim)
    mode = call.choice("mode", "constant", "reflect", "edge", "wrap")
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        length = x.shape[axis]
        if not (before or after):
            continue
        require_table_size(before + length + after)
        kept = range(max(-before, 0), length - max(-after, 0))
        if max(before, after) <= 0:
            x = _picked(x, axis, kept)
        elif mode == "constant":
            places = np.arange(-before, length + after)
            positions = np.where((places >= 0) & (places < length), places, OUTSIDE)
            x = _taken(x, axis, positions, fill)
        else:
            widths = (max(before, 0), max(after, 0))
            x = _taken(x, axis, np.pad(np.array(kept), widths, mode))  # type: ignore[call-overload]
    return x


def _taken(x: Value, axis: int, positions: Array, fill: float = 0) -> Value:
    """The values at `positions` of an axis, and `fill` for those `OUTSIDE`."""
    if isinstance(x, Variable):
        return resampled(x, axis, positions, fill=fill)
    shape = (*x.shape[:axis], len(positions), *x.shape[axis + 1 :])
    require_constant_size(shape, x.dtype)
    y, is_inside = np.full(shape, fill, x.dtype), positions != OUTSIDE
    y.swapaxes(0, axis)[is_inside] = x.swapaxes(0, axis)[positions[is_inside]]
    return y


def _picked(x: Value, axis: int, positions: range) -> Value:
    """An empty slice is a constant, which a concatenation may go on to ignore."""
    if not isinstance(x, Variable):
        onward = x.swapaxes(0, axis)[positions.start :: positions.step]
        return onward[: len(positions)].swapaxes(0, axis)
    if positions:
        return x.pick(axis, positions)
    return np.empty((*x.shape[:axis], 0, *x.shape[axis + 1 :]), x.dtype)
