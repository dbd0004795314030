"""Operators that only move values: reshapes, slices, joins and padding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats.onnx.broadcasting import combine
from popcnn.formats.onnx.budget import require_constant_size, require_table_size
from popcnn.formats.onnx.operators import Call, apply, axes_of, operator
from popcnn.formats.onnx.variables import Along, Value, Variable, in_stored_order, resampled
from popcnn.graph.operations import Concatenate, Rearrange
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.tensor import Array

_CONSTANT_TYPES = {"float": np.float32, "int": np.int64}


# Those that change only a view


@operator("Constant")
def _constant(call: Call) -> Value:
    ((name, value),) = call.attributes.items()
    return np.asarray(value, _CONSTANT_TYPES.get(name.removeprefix("value_").removesuffix("s")))


@operator("Identity")
def _identity(call: Call) -> Value:
    return call.value(0)


@operator("Dropout")
def _dropout(call: Call) -> tuple[Value, Value]:
    if call.constant(2, False).any() and call.constant(1, 0.5).any():
        raise ModelError("it is in training mode. Export the model in evaluation mode")
    return call.value(0), np.broadcast_to(True, call.value(0).shape)


@operator("Shape")
def _shape(call: Call) -> Value:
    axes = slice(call.attribute("start", 0), call.attribute("end", None))
    return np.array(call.value(0).shape[axes], np.int64)


@operator("Size")
def _size(call: Call) -> Value:
    return np.array(call.value(0).size, np.int64)


@operator("Reshape")
def _reshape(call: Call) -> Value:
    x, wanted = call.value(0), call.setting(1, "shape")
    copies = not call.attribute("allowzero", 0)
    shape = [x.shape[axis] if n == 0 and copies else n for axis, n in enumerate(wanted)]
    known = math.prod(length for length in shape if length != -1)
    if shape.count(-1) == 1 and known > 0 and x.size % known == 0:
        shape[shape.index(-1)] = x.size // known
    if math.prod(shape) != x.size or min(shape, default=0) < 0:
        raise ModelError(f"it cannot reshape {x.shape} to {tuple(shape)}")
    return x.reshape(shape)


@operator("Flatten")
def _flatten(call: Call) -> Value:
    x, axis = call.value(0), call.attribute("axis", 1)
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def _squeeze(call: Call) -> Value:
    x = call.value(0)
    ones = [axis for axis, length in enumerate(x.shape) if length == 1]
    axes = axes_of(call.setting(1, "axes", None) or ones, x.ndim)
    return x.reshape([length for axis, length in enumerate(x.shape) if axis not in axes])


@operator("Unsqueeze")
def _unsqueeze(call: Call) -> Value:
    x, axes = call.value(0), call.setting(1, "axes")
    shape = list(x.shape)
    for axis in sorted(axes_of(axes, x.ndim + len(axes))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@operator("Transpose")
def _transpose(call: Call) -> Value:
    x = call.value(0)
    order = axes_of(call.attribute("perm", range(x.ndim)[::-1]), x.ndim)
    if len(order) != x.ndim:
        raise ModelError(f"its order {order} does not suit the shape {x.shape}")
    return x.transpose(order)


@operator("Expand")
def _expand(call: Call) -> Value:
    x = call.value(0)
    return _broadcast(x, np.broadcast_shapes(x.shape, call.setting(1, "shape")))


@operator("Tile")
def _tile(call: Call) -> Value:
    x = call.value(0)
    pairs = list(zip(call.setting(1, "repeats"), x.shape, strict=True))
    spaced = x.reshape([length for _, n in pairs for length in (1, n)])
    repeated = _broadcast(spaced, [length for pair in pairs for length in pair])
    return repeated.reshape([repeats * length for repeats, length in pairs])


@operator("DepthToSpace")
def _depth_to_space(call: Call) -> Value:
    x, block = call.value(0), call.attribute("blocksize")
    batch, channels, height, width = x.shape
    depth = channels // block**2
    if call.choice("mode", "DCR", "CRD") == "DCR":
        x = x.reshape((batch, block, block, depth, height, width)).transpose((0, 3, 4, 1, 5, 2))
    else:
        x = x.reshape((batch, depth, block, block, height, width)).transpose((0, 1, 4, 2, 5, 3))
    return x.reshape((batch, depth, height * block, width * block))


@operator("SpaceToDepth")
def _space_to_depth(call: Call) -> Value:
    x, block = call.value(0), call.attribute("blocksize")
    batch, channels, height, width = x.shape
    x = x.reshape((batch, channels, height // block, block, width // block, block))
    is_depth_last = call.choice("mode", "DCR", "CRD") == "DCR"
    x = x.transpose((0, 3, 5, 1, 2, 4) if is_depth_last else (0, 1, 3, 5, 2, 4))
    return x.reshape((batch, channels * block**2, height // block, width // block))


def _broadcast(x: Value, shape: Sequence[int]) -> Value:
    if not isinstance(x, Variable):
        require_constant_size(shape, x.dtype)
        return np.broadcast_to(x, shape)
    if min(shape, default=1) < 1:
        raise ModelError(f"it repeats {x.shape} to {tuple(shape)}, which is empty")
    return x.broadcast_to(shape)


# Those that take parts of an axis, or lengthen it


@operator("Slice")
def _slice(call: Call) -> Value:
    x, starts, ends = call.value(0), call.setting(1, "starts"), call.setting(2, "ends")
    axes = axes_of(call.setting(3, "axes", range(len(starts))), x.ndim)
    steps = call.setting(4, "steps", [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length = x.shape[axis]
        # Unlike Python, ONNX clamps a start before the front to the first value, going backwards.
        x = picked(x, axis, range(length)[max(start, -length) : end : step])
    return x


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
    return [picked(x, axis, range(start, stop)) for start, stop in edges]


@operator("Concat")
def _concatenate(call: Call) -> Value:
    axis = call.axis()
    parts = [x for x in call.values() if x.size] or call.values()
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
        return apply("Concat", *flat, axis=1).reshape((first.shape[0], rows, first.shape[2]))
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
            x = picked(x, axis, kept)
        elif mode == "constant":
            places = np.arange(-before, length + after)
            positions = np.where((places >= 0) & (places < length), places, OUTSIDE)
            x = taken(x, axis, positions, fill)
        else:
            widths = (max(before, 0), max(after, 0))
            x = taken(x, axis, np.pad(np.array(kept), widths, mode))  # type: ignore[call-overload]
    return x


def taken(x: Value, axis: int, positions: Array, fill: float = 0) -> Value:
    """The values at `positions` of an axis, and `fill` for those `OUTSIDE`."""
    if isinstance(x, Variable):
        return resampled(x, axis, positions, fill=fill)
    shape = (*x.shape[:axis], len(positions), *x.shape[axis + 1 :])
    require_constant_size(shape, x.dtype)
    y, is_inside = np.full(shape, fill, x.dtype), positions != OUTSIDE
    y.swapaxes(0, axis)[is_inside] = x.swapaxes(0, axis)[positions[is_inside]]
    return y


def picked(x: Value, axis: int, positions: range) -> Value:
    """An empty slice is a constant, which a concatenation may go on to ignore."""
    if not isinstance(x, Variable):
        onward = x.swapaxes(0, axis)[positions.start :: positions.step]
        return onward[: len(positions)].swapaxes(0, axis)
    if positions:
        return x.pick(axis, positions)
    return np.empty((*x.shape[:axis], 0, *x.shape[axis + 1 :]), x.dtype)
