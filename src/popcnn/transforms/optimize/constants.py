"""The arrays that an operation holds. Passes use it; it rewrites no graph itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from popcnn.graph.operations import Operation
from popcnn.graph.tensor import Array


def constants_of(operation: Operation) -> list[Array]:
    return [value for value in vars(operation).values() if isinstance(value, np.ndarray)]


def with_constants(operation: Operation, change: Callable[[Array], Array]) -> Operation:
    fields: dict[str, Any] = {
        key: change(value) if isinstance(value, np.ndarray) else value
        for key, value in vars(operation).items()
    }
    return type(operation)(**fields)
