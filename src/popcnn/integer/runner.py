"""What takes a trainer's steps: the reference, or compiled code on a back end."""

from __future__ import annotations

from typing import Protocol

from popcnn.graph.tensor import Array
from popcnn.integer.state import State


class Runner(Protocol):
    description: str

    def set_state(self, state: State) -> None: ...

    def state(self) -> State:
        """A copy."""

    def set_order(self, order: Array) -> None:
        """Of the images, in the steps to come."""

    def take_steps(self, count: int) -> int:
        """Returns the state's `loss` after them."""

    def logits(self, pixels: Array) -> tuple[Array, int]:
        """`int32` (N, classes) and their exponent, for at least one image."""
