"""Element-wise steps, and their results on tables.

A table is float32, with a row for each case. It has a column for each channel, or one for all.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.graph import Node
from popcnn.graph.tensor import FLOAT32, Array, TensorType
from popcnn.transforms.optimize.constants import constants_of, with_constants

COMPARISONS = ("less", "less_equal", "equal")
ROUNDINGS = ("round", "floor", "ceil")


def is_step(node: Node, types: Mapping[str, TensorType]) -> bool:
    """Whether each result depends only on the float operands at its own place."""
    result, operation = types[node.name], node.operation
    if result.format != FLOAT32 or any(types[name] != result for name in node.operands):
        return False
    if isinstance(operation, ops.Add):
        return operation.channels == result.channels
    return isinstance(operation, ops.Elementwise | ops.AsFloat)


def constant_of(operation: ops.Operation | None) -> Array | None:
    """The value of each channel, if the operation ignores its operand."""
    match operation:
        case ops.WithConstant("second", values, False):
            return values
    return None


def is_uniform(values: Array) -> bool:
    """Whether all channels, which are the last axis, are alike."""
    return bool((values == values[..., :1]).all())


def narrowed(values: Array) -> Array:
    return values[..., :1] if is_uniform(values) else values


def spread(values: Array | float, channels: int) -> Array:
    return np.full(channels, values, np.float32)


def tabulate(operation: ops.Operation, *tables: Array) -> Array:
    """The operation's own float32 results."""
    operation = with_constants(operation, narrowed)
    shape = np.broadcast_shapes(*(x.shape for x in (*tables, *constants_of(operation))))
    operands = [np.broadcast_to(table, shape) for table in tables]
    return np.array(operation.evaluate(operands, TensorType(FLOAT32, shape[1:])), np.float32)


def next_up(values: Array) -> Array:
    """`x > value` is `x >= next_up(value)`."""
    return np.asarray(np.nextafter(values, np.float32(np.inf)))
