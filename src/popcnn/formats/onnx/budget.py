"""The memory and time that one import may spend. A few bytes of ONNX can ask for any amount."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np

from popcnn import limits
from popcnn.errors import ModelError


class Budget:
    def __init__(self) -> None:
        self.constants = limits.Tally(limits.ONNX_CONSTANTS)
        self.weights = limits.Tally(limits.ONNX_CONSTANTS)  # the layers' own copies and tables
        self.folding = limits.Tally(limits.ONNX_FOLDING)

    def grow(self, stored_bytes: int) -> None:
        """Each byte that the file really holds raises the limits."""
        for tally in (self.constants, self.weights, self.folding):
            tally.total -= tally.limit.per_byte * stored_bytes

    def require_room(self, constant_bytes: int) -> None:
        """Checks before a constant is made. It is counted later, among its node's results."""
        replace(self.constants).add(constant_bytes)


_current: ContextVar[Budget | None] = ContextVar("budget", default=None)


def budget() -> Budget:
    """That of the import in progress."""
    return _current.get() or Budget()


@contextlib.contextmanager
def new_budget() -> Iterator[None]:
    token = _current.set(Budget())
    try:
        yield
    finally:
        _current.reset(token)


def require_size(shape: Sequence[int], images: int = 1) -> None:
    limits.DECLARED_AXES.require(len(shape), "a tensor")
    limits.TENSOR_VALUES.require(math.prod(shape) // images, f"a tensor of shape {tuple(shape)}")


def require_constant_size(shape: Sequence[int], dtype: np.dtype[Any]) -> None:
    require_size(shape)
    budget().require_room(math.prod(shape) * dtype.itemsize)


def require_table_size(entries: float) -> None:
    """To be called before a table for `resampled` is made."""
    if not entries >= 1:
        raise ModelError(f"it needs a table of {entries:,} positions, so its result is empty")
    limits.ONNX_TABLE.require(entries, f"it needs a table of {entries:,} along one axis, which")
