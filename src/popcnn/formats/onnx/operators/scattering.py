"""`ScatterND` with constant indices, which is what PyTorch makes of an assignment to a slice."""

from __future__ import annotations

import math

import numpy as np

from popcnn.errors import ModelError
from popcnn.formats.onnx.calls import Call, operator
from popcnn.formats.onnx.storage import require_table_size
from popcnn.formats.onnx.variables import Value
from popcnn.graph.tensor import Array

_REDUCTIONS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


@operator("ScatterND")
def _scatter(call: Call) -> Value:
    x, indices, updates = call.value(0), call.constant(1), call.value(2)
    depth = indices.shape[-1]
    lengths, rest = x.shape[:depth], x.shape[depth:]
    if not updates.size:
        return x
    indices = indices.reshape(-1, depth)
    if ((indices < np.negative(lengths)) | (indices >= lengths)).any():
        raise ModelError(f"its indices do not lie within axes of lengths {lengths}")
    indices = indices % lengths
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
        rows = _updated(call, rows, 0, places, call.apply("Gather", updates, waiting[firsts]))
        waiting = np.delete(waiting, firsts)
    return rows.reshape(x.shape)


def _updated(call: Call, x: Value, axis: int, places: Array, new: Value) -> Value:
    """`places` rise."""
    if (reduction := call.choice("reduction", "none", *_REDUCTIONS)) != "none":
        new = call.apply(_REDUCTIONS[reduction], call.apply("Gather", x, places, axis=axis), new)
    length, start, stop = x.shape[axis], int(places[0]), int(places[-1]) + 1
    if stop - start == len(places):
        before = call.apply("Slice", x, [0], [start], [axis])
        after = call.apply("Slice", x, [stop], [length], [axis])
        return call.apply("Concat", before, new, after, axis=axis)
    require_table_size(length)
    order = np.arange(length)
    order[places] = length + np.arange(len(places))
    return call.apply("Gather", call.apply("Concat", x, new, axis=axis), order, axis=axis)
