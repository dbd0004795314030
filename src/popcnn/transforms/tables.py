"""Arithmetic on per-channel values: operations run on small tables, and their constants edited.

A table is a float32 array with a row for each case. It has a column for each channel, or one column
that serves all channels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from popcnn.graph.operations import Operation
from popcnn.graph.tensor import FLOAT32, Array, TensorType


def tabulate(operation: Operation, *tables: Array) -> Array:
    """The operation's own results, in float32."""
    operation = with_constants(operation, collapsed)
    widths = (constant.shape[-1:] for constant in constants_of(operation))
    shape = np.broadcast_shapes(*(x.shape for x in tables), *widths)
    operands = [np.broadcast_to(table, shape) for table in tables]
    return np.array(operation.evaluate(operands, TensorType(FLOAT32, shape[1:])), np.float32)


def tabulate_steps(steps: Iterable[Operation], table: Array) -> Array:
    """The results of one step after another."""
    table = table.astype(np.float32)
    for step in steps:
        table = tabulate(step, table)
    return table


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


def along_inputs(filters: Array, values: Array, groups: int) -> Array:
    """A value for each input channel, or one for all, in a shape that lines up with the filters."""
    count, depth = len(filters), filters.shape[-1]
    by_group = np.broadcast_to(values, groups * depth).reshape(groups, 1, 1, depth)
    return by_group.repeat(count // groups, axis=0)


def sums_of_constant(filters: Array, values: Array, groups: int) -> Array:
    """In float64, each filter's sum over a map that holds one value a channel."""
    if not values.any():
        return np.zeros(len(filters))
    taps = filters.sum(axis=(1, 2), dtype=np.float64, keepdims=True)
    return np.asarray((taps * along_inputs(filters, values, groups)).sum(axis=(1, 2, 3)))
