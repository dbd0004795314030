"""Operators that only reorder or repeat values, and so only change a view."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats.onnx.calls import Call, axes_of, operator
from popcnn.formats.onnx.variables import Value, Variable, require_constant_size

_CONSTANT_TYPES = {"float": np.float32, "int": np.int64}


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
