"""What one import may still spend. A few bytes of ONNX can ask for any number of constants."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace

from popcnn import limits


class Allowance:
    def __init__(self) -> None:
        self.constants = limits.Tally(limits.ONNX_CONSTANTS)
        self.weights = limits.Tally(limits.ONNX_CONSTANTS)  # the layers' own copies and tables
        self.folding = limits.Tally(limits.ONNX_FOLDING)

    def grow(self, stored_bytes: int) -> None:
        """A model that holds more may compute more."""
        for tally in (self.constants, self.weights, self.folding):
            tally.total -= tally.limit.per_byte * stored_bytes

    def require_room(self, constant_bytes: int) -> None:
        """To be called before a constant is made. A node's results count once it is done."""
        replace(self.constants).add(constant_bytes)


_current: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


def allowance() -> Allowance:
    return _current.get() or Allowance()


@contextlib.contextmanager
def new_allowance() -> Iterator[None]:
    token = _current.set(Allowance())
    try:
        yield
    finally:
        _current.reset(token)
