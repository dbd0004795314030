"""The reference, as a trainer's runner."""

from __future__ import annotations

import numpy as np

from popcnn.graph.tensor import Array
from popcnn.integer.feed import Feed
from popcnn.integer.reference.step import Evaluation, TrainingStep
from popcnn.integer.state import State
from popcnn.integer.wiring import Wiring


class ReferenceRunner:
    description = "reference (NumPy)"

    def __init__(self, wiring: Wiring, feed: Feed) -> None:
        self._wiring, self._feed = wiring, feed

    def set_state(self, state: State) -> None:
        self._state = state

    def state(self) -> State:
        return {name: array.copy() for name, array in self._state.items()}

    def set_order(self, order: Array) -> None:
        self._order = order

    def take_steps(self, count: int) -> int:
        for _ in range(count):
            step = TrainingStep(self._wiring, self._feed.recipe, self._state)
            self._state = step.run(*self._feed.batch(step.step, self._order))
        return int(self._state["loss"][0])

    def logits(self, pixels: Array) -> tuple[Array, int]:
        recipe = self._feed.recipe
        parts = [
            Evaluation(self._wiring, recipe, self._state).forward(part)
            for part in np.split(pixels, range(recipe.batch, len(pixels), recipe.batch))
        ]
        return np.concatenate([part.q[:, 0, 0] for part in parts]).astype(np.int32), parts[0].s
