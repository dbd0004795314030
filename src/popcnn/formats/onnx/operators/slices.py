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
from popcnn.formats.onnx.variables import Value, Variable
from popcnn.graph.operations import Concatenate, Rearrange
from popcnn.graph.operations.axes import OUTSIDE


@operator("Slice")
def _slice(call: Call) -> Value:
    x, starts, ends = call.variable(), call.setting(1, "starts"), call.setting(2, "ends")
    axes = axes_of(call.setting(3, "axes", range(len(starts))), x.ndim)
    steps = call.setting(4, "steps", [1] * len(starts))
    y: Value = x
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length = x.shape[axis]
        # Unlike Python, ONNX clamps a start before the front to the first value, going backwards.
        y = _picked(y, axis, range(length)[max(start, -length) : end : step])
    return y


@operator("Split")
def _split(call: Call) -> list[Value]:
    x, axis = call.variable(), call.axis(0)
    length, count = x.shape[axis], call.output_count
    even = -(-length // count)
    sizes = call.setting(1, "split", [even] * (count - 1) + [length - even * (count - 1)])
    if sum(sizes) != length or min(sizes) < 0:
        raise ModelError(f"it cannot split an axis of length {length} into {sizes}")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_picked(x, axis, range(start, stop)) for start, stop in edges]


@operator("Gather")
def _gather(call: Call) -> Value:
    indices, x, axis = call.constant(1), call.variable(), call.axis(0)
    length = x.shape[axis]
    if not indices.size or indices.min() < -length or indices.max() >= length:
        raise ModelError(f"its indices do not lie within an axis of length {length}")
    positions = indices.ravel().astype(np.int64) % length
    first, step = int(positions[0]), int(np.diff(positions[:2]).sum()) or 1
    evenly = range(first, first + step * len(positions), step)
    y = x.pick(axis, evenly) if np.array_equal(positions, evenly) else resampled(x, axis, positions)
    return y.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("GatherND")
def _gather_points(call: Call) -> Value:
    """The indexed axes become one, along which it is a plain gather."""
    indices, x, shared = call.constant(1), call.variable(), call.attribute("batch_dims", 0)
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
    parts = [x for x in map(call.value, range(len(call.inputs))) if x.size]
    if len({(*x.shape[:axis], *x.shape[axis + 1 :], x.ndim) for x in parts}) > 1:
        shapes = " and ".join(str(x.shape) for x in parts)
        raise ModelError(f"it joins shapes {shapes} along axis {axis}. Their others must be equal")
    if len(parts) == 1:
        return parts[0]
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
    x, pads = call.variable(), call.setting(1, "pads")
    (fill,) = call.setting(2, "value", 0.0) or [0.0]
    axes = axes_of(call.setting(3, "axes", range(x.ndim)), x.ndim)
    mode = call.choice("mode", "constant", "reflect", "edge", "wrap")
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        length = x.shape[axis]
        require_table_size(before + length + after)
        kept = range(max(-before, 0), length - max(-after, 0))
        if max(before, after) <= 0:
            x = x.pick(axis, kept)
        elif mode == "constant":
            places = np.arange(-before, length + after)
            positions = np.where((places >= 0) & (places < length), places, OUTSIDE)
            x = resampled(x, axis, positions, fill=float(fill))
        else:
            widths = (max(before, 0), max(after, 0))
            x = resampled(x, axis, np.pad(np.array(kept), widths, mode))  # type: ignore[call-overload]
    return x


def _picked(x: Value, axis: int, positions: range) -> Value:
    """An empty slice is a constant, which a concatenation may go on to ignore."""
    if not isinstance(x, Variable):
        return x.take(np.array(positions, np.int64), axis)
    if positions:
        return x.pick(axis, positions)
    return np.empty((*x.shape[:axis], 0, *x.shape[axis + 1 :]), x.dtype)
