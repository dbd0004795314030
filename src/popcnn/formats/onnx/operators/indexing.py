"""Gathers and scatters, and `NonZero`.

Constant indices become slices and tables where they can. Indices that are computed at run time go
to the graph's `Gather` and `Scatter`. One that is out of range then reads 0, or writes nothing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx

from popcnn import limits
from popcnn.errors import ModelError
from popcnn.formats.onnx.budget import require_table_size
from popcnn.formats.onnx.constants import by_evaluator
from popcnn.formats.onnx.operators import Call, apply, operator
from popcnn.formats.onnx.operators.reductions import running_sums
from popcnn.formats.onnx.operators.shapes import picked, taken
from popcnn.formats.onnx.positions import computed, gathered, scattered
from popcnn.formats.onnx.variables import MixesImages, Shape, Value, Variable, retyped
from popcnn.graph.operations.movement import OUTSIDE
from popcnn.graph.tensor import Array

INDEX = np.dtype(np.int64)
# For each reduction: the graph's name, and the operator that does one step of it.
_REDUCTIONS = {
    "none": ("second", ""),
    "add": ("add", "Add"),
    "mul": ("multiply", "Mul"),
    "max": ("maximum", "Max"),
    "min": ("minimum", "Min"),
    "mean": ("add", ""),
}


# Gathers


@operator("Gather")
def _gather(call: Call) -> Value:
    x, indices, axis = call.value(0), call.value(1), call.axis(0)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if isinstance(indices, Variable):
        if not x.size:
            return np.empty(shape, x.dtype)
        order = [axis, *range(axis), *range(axis + 1, x.ndim)]
        y = _gathered_rows(x.transpose(order), indices.reshape((*indices.shape, 1)), 0)
        y = y.reshape((indices.size, math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])))
        return y.transpose((1, 0, 2)).reshape(shape)
    positions = _from_the_front(indices.ravel().astype(np.int64), x.shape[axis : axis + 1])
    first, step = int(positions[:1].sum()), int(np.diff(positions[:2]).sum()) or 1
    evenly = range(first, first + step * len(positions), step)
    is_slice = np.array_equal(positions, evenly)
    return (picked(x, axis, evenly) if is_slice else taken(x, axis, positions)).reshape(shape)


@operator("GatherND")
def _gather_points(call: Call) -> Value:
    """The indexed axes become one, along which it is a plain gather."""
    x, indices, shared = call.value(0), call.value(1), call.attribute("batch_dims", 0)
    *places, depth = indices.shape
    lengths, rest = x.shape[: shared + depth], x.shape[shared + depth :]
    if len(lengths) < shared + depth or tuple(places[:shared]) != lengths[:shared]:
        raise ModelError(f"its indices of shape {indices.shape} do not suit the shape {x.shape}")
    if isinstance(indices, Variable):
        if not x.size:
            return np.empty((*places, *rest), x.dtype)
        return _gathered_rows(x, indices, shared).reshape((*places, *rest))
    indices = _from_the_front(indices, lengths[shared:])
    outer = np.indices(places, sparse=True)[:shared]
    positions = np.ravel_multi_index((*outer, *np.moveaxis(indices, -1, 0)), lengths)
    return apply("Gather", x.reshape((math.prod(lengths), *rest)), np.asarray(positions))


def _gathered_rows(x: Value, indices: Variable, shared: int) -> Variable:
    """`GatherND`, as (groups, rows, the values of a row)."""
    lengths, groups = x.shape[shared : shared + indices.shape[-1]], math.prod(x.shape[:shared])
    rows = x.reshape((groups, math.prod(lengths), x.size // groups // math.prod(lengths)))
    if isinstance(rows, np.ndarray) and groups == 1:  # one table serves all images
        groups = indices.tensor.batch
        rows = np.broadcast_to(rows, (groups, *rows.shape[1:]))
    if (count := math.prod(indices.shape[:-1])) % groups:
        raise MixesImages
    positions = _positions(indices, lengths).reshape((groups, 1, count // groups))
    return gathered(rows.transpose((0, 2, 1)), positions).transpose((0, 2, 1))


@operator("GatherElements")
def _gather_elements(call: Call) -> Value:
    if call.is_constant:
        return by_evaluator(call)[0]
    (x, indices), axis = call.values(2), call.axis(0)
    lines = _Lines(call, axis)
    return lines.restored(gathered(lines.of(lines.covered(x)), lines.positions), indices.shape)


class _Lines:
    """The operands of `GatherElements` or `ScatterElements`, with a channel for each line."""

    def __init__(self, call: Call, axis: int) -> None:
        x, indices = call.value(0), call.value(1)
        self._others = [other for other in range(x.ndim) if other != axis]
        self._order, self._lengths = [*self._others, axis], indices.shape
        if indices.ndim != x.ndim or any(indices.shape[at] > x.shape[at] for at in self._others):
            raise ModelError(
                f"its indices of shape {indices.shape} do not suit the shape {x.shape}"
            )
        self._images = next(y.tensor.batch for y in call.inputs if isinstance(y, Variable))
        numbers = _positions(indices.reshape((*indices.shape, 1)), [x.shape[axis]])
        self.positions = self.of(numbers.reshape(indices.shape))

    def covered(self, x: Value) -> Value:
        """Those of its lines that the indices reach."""
        for axis in self._others:
            x = picked(x, axis, range(self._lengths[axis]))
        return x

    def of(self, x: Value) -> Value:
        x = x.transpose(self._order)
        if (lines := math.prod(x.shape[:-1])) % self._images:
            raise MixesImages
        return x.reshape((self._images, lines // self._images, x.shape[-1]))

    def restored(self, y: Value, shape: Shape) -> Value:
        return y.reshape([shape[at] for at in self._order]).transpose(
            np.argsort(self._order).tolist()
        )


# Scatters


@operator("ScatterElements", "Scatter")
def _scatter_elements(call: Call) -> Value:
    (x, indices, updates), axis = call.values(3), call.axis(0)
    if call.is_constant:
        modern = replace(call, op_type="ScatterElements", opset=max(call.opset, 11))
        return by_evaluator(modern)[0]
    if updates.shape != indices.shape:
        raise ModelError(f"its updates have the shape {updates.shape}, not {indices.shape}")
    if not updates.size:
        return x
    lines = _Lines(call, axis)
    part = lines.covered(x)
    y = _reduced(call, lines.of(part), lines.positions, lines.of(updates))
    y = lines.restored(y, part.shape)
    for at in range(x.ndim):  # the lines that no index reaches come back, an axis at a time
        if y.shape[at] < x.shape[at]:
            beside = apply("Slice", x, [0] * x.ndim, [*x.shape[: at + 1], *y.shape[at + 1 :]])
            rest = picked(beside, at, range(y.shape[at], x.shape[at]))
            y = apply("Concat", y, rest, axis=at)
    return y


@operator("ScatterND")
def _scatter_points(call: Call) -> Value:
    x, indices, updates = call.values(3)
    lengths, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    if not updates.size:
        return x
    if isinstance(indices, np.ndarray) and call.attribute("reduction", "none") != "mean":
        return _scatter_constant_points(call, x, indices, updates)
    count, width = math.prod(indices.shape[:-1]), math.prod(rest)
    columns = call.variable() if call.is_constant else x
    y = _reduced(
        call,
        columns.reshape((1, math.prod(lengths), width)).transpose((0, 2, 1)),
        _positions(indices, lengths).reshape((1, 1, count)),
        updates.reshape((1, count, width)).transpose((0, 2, 1)),
    )
    return y.transpose((0, 2, 1)).reshape(x.shape)


def _reduced(call: Call, x: Value, positions: Value, updates: Value) -> Value:
    reduction = call.choice("reduction", *_REDUCTIONS)
    if x.dtype.kind == "b" and reduction == "add":
        reduction = "max"
    y = scattered(x, positions, updates, _REDUCTIONS[reduction][0])
    if reduction != "mean":  # a cast wraps narrow integers around
        return apply("CastLike", retyped(y, INDEX), x) if x.dtype.kind in "iu" else y
    own, each = (np.ones((*positions.shape[:2], z.shape[2]), np.float32) for z in (x, updates))
    counts = scattered(own, computed(positions, y), each, "add")
    means = apply("Div", retyped(y), counts)
    return retyped(means if x.dtype.kind == "f" else apply("Floor", means), x.dtype)


def _scatter_constant_points(call: Call, x: Value, indices: Array, updates: Value) -> Value:
    """This is how PyTorch exports an assignment to a slice."""
    depth = indices.shape[-1]
    lengths, rest = x.shape[:depth], x.shape[depth:]
    indices = _from_the_front(indices.reshape(-1, depth), lengths)
    for axis in range(depth):
        places = np.unique(indices[:, axis])
        shape = (*lengths[:axis], len(places), *lengths[axis + 1 :])
        if math.prod(shape) == len(indices):
            grid = np.indices(shape).reshape(depth, -1)
            grid[axis] = places[grid[axis]]
            if np.array_equal(grid.T, indices):  # it names whole slices of one axis
                return _updated(call, x, axis, places, updates.reshape((*shape, *rest)))
    targets = np.ravel_multi_index(tuple(indices.T), lengths)
    rows, updates = x.reshape((math.prod(lengths), *rest)), updates.reshape((len(targets), *rest))
    waiting = np.arange(len(targets))
    while len(waiting):  # a row that several updates name takes one of them a round
        places, firsts = np.unique(targets[waiting], return_index=True)
        rows = _updated(call, rows, 0, places, apply("Gather", updates, waiting[firsts]))
        waiting = np.delete(waiting, firsts)
    return rows.reshape(x.shape)


def _updated(call: Call, x: Value, axis: int, places: Array, new: Value) -> Value:
    """`x` with `new` at `places` of an axis, which are in rising order."""
    if step := _REDUCTIONS[call.choice("reduction", *_REDUCTIONS)][1]:
        new = apply(step, apply("Gather", x, places, axis=axis), new)
    length, start, stop = x.shape[axis], int(places[0]), int(places[-1]) + 1
    if stop - start == len(places):
        before = apply("Slice", x, [0], [start], [axis])
        after = apply("Slice", x, [stop], [length], [axis])
        return apply("Concat", before, new, after, axis=axis)
    require_table_size(length)
    order = np.arange(length)
    order[places] = length + np.arange(len(places))
    return apply("Gather", apply("Concat", x, new, axis=axis), order, axis=axis)


# The places of what is not 0


@operator("NonZero")
def _find_nonzero(call: Call) -> Value:
    if not isinstance(x := call.value(0), Variable):
        return by_evaluator(call)[0]
    shape = x.shape or (1,)
    limits.POSITIONS.require(x.size)
    require_table_size(len(shape) * x.size)
    is_set = apply("Cast", x.reshape((x.size,)), to=onnx.TensorProto.BOOL)
    assert isinstance(is_set, Variable)
    return compacted(np.indices(shape, INDEX).reshape(len(shape), -1), is_set)


def compacted(columns: Value, is_kept: Variable) -> Variable:
    """The kept columns of a matrix, and then as many of `OUTSIDE` as were left out."""
    ranks = apply("Mul", running_sums(is_kept, 0), is_kept)
    positions = apply("Sub", retyped(ranks), 1).reshape((1, 1, is_kept.size))
    empty = np.full((1, *columns.shape), OUTSIDE, INDEX)
    return scattered(empty, positions, columns.reshape(empty.shape)).reshape(columns.shape)


# From indices to positions


def _positions(indices: Value, lengths: Sequence[int]) -> Value:
    """The last axis of `indices` names a place on axes of these lengths, and becomes its number."""
    if isinstance(indices, np.ndarray):
        places = np.moveaxis(_from_the_front(indices, tuple(lengths)), -1, 0)
        return np.asarray(np.ravel_multi_index(tuple(places), tuple(lengths)))
    terms = []
    for axis, length in enumerate(lengths):
        index = retyped(indices.pick(indices.ndim - 1, range(axis, axis + 1)))
        index = apply("Add", index, apply("Mul", retyped(apply("Less", index, 0)), length))
        if len(lengths) > 1:
            index = apply("Mul", nan_outside(index, length), math.prod(lengths[axis + 1 :]))
        terms.append(index)
    return functools.reduce(functools.partial(apply, "Add"), terms)


def nan_outside(index: Value, length: int) -> Value:
    """So that an index which is out of range cannot name a place on another axis."""
    is_inside = apply("Equal", apply("Clip", index, 0, length - 1), index)
    return apply("Where", is_inside, index, np.float32(np.nan))


def _from_the_front(indices: Array, lengths: Shape) -> Array:
    """Indices into axes of these lengths, with none negative."""
    if ((indices < np.negative(lengths)) | (indices >= lengths)).any():
        axes = f"axes of lengths {lengths}" if lengths[1:] else f"an axis of length {lengths[0]}"
        raise ModelError(f"its indices do not lie within {axes}")
    return np.asarray(indices % lengths)
