"""Runs element-wise operations on small tables of values, and edits their per-channel constants.

A table is a float32 array with a row for each case. It has a column for each channel, or one column
that serves all channels.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from popcnn.graph.operations import Operation
from popcnn.graph.tensor import FLOAT32, Array, TensorType


def tabulate(operation: Operation, *tables: Array) -> Array:
    """The operation's own results, in float32."""
    operation = with_constants(operation, collapsed)
    shape = np.broadcast_shapes(*(x.shape for x in (*tables, *constants_of(operation))))
    operands = [np.broadcast_to(table, shape) for table in tables]
    return np.array(operation.evaluate(operands, TensorType(FLOAT32, shape[1:])), np.float32)


def is_uniform(values: Array) -> bool:
    """Whether all channels, which are the last axis, are alike."""
    return bool((values == values[..., :1]).all())


def collapsed(values: Array) -> Array:
    """With one column, if all channels are alike."""
    return values[..., :1] if is_uniform(values) else values


def per_channel(values: Array | float, channels: int) -> Array:
    return np.full(channels, values, np.float32)


def next_up(values: Array) -> Array:
    """`x > value` is `x >= next_up(value)`."""
    return np.asarray(np.nextafter(values, np.float32(np.inf)))


def constants_of(operation: Operation) -> list[Array]:
    return [value for value in vars(operation).values() if isinstance(value, np.ndarray)]


def with_constants(operation: Operation, change: Callable[[Array], Array]) -> Operation:
    fields: dict[str, Any] = {
        key: change(value) if isinstance(value, np.ndarray) else value
        for key, value in vars(operation).items()
    }
    return type(operation)(**fields)
