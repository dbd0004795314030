"""The training images, and which of them each step takes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from popcnn.graph.tensor import Array
from popcnn.integer import draws
from popcnn.integer.recipe import Recipe
from popcnn.integer.wiring import Role

CROP_DRAWS = 3  # for each image: down, across, and whether it is mirrored


@dataclass(frozen=True, eq=False)
class Feed:
    """The training images, and which of them each step takes."""

    pixels: Array  # `uint8`, (N, H, W, C)
    classes: Array
    recipe: Recipe

    @property
    def epoch_steps(self) -> int:
        """An epoch leaves out the images that do not fill a last batch."""
        return len(self.classes) // self.recipe.batch

    def order(self, epoch: int) -> Array:
        key = draws.key(self.recipe.seed, epoch, Role.ORDER)
        return np.argsort(draws.counter_draws(key, len(self.classes)), kind="stable")

    def batch(self, step: int, order: Array) -> tuple[Array, Array]:
        """Images, moved and mirrored, and their classes. An image's edge fills the gap."""
        size, shift = self.recipe.batch, self.recipe.shift
        chosen = order[step % self.epoch_steps * size :][:size]
        key = draws.key(self.recipe.seed, step, Role.CROP)
        down, across, flip = draws.counter_draws(key, CROP_DRAWS * size).reshape(size, -1).T >> 16
        rows, columns = (
            np.clip(
                np.arange(length) + (draw[:, None] * (2 * shift + 1) >> 16) - shift, 0, length - 1
            )
            for length, draw in zip(self.pixels.shape[1:3], (down, across), strict=True)
        )
        if self.recipe.flip:
            columns = np.where(flip[:, None] >> 15, self.pixels.shape[2] - 1 - columns, columns)
        moved = self.pixels[chosen[:, None, None], rows[:, :, None], columns[:, None, :]]
        return moved, self.classes[chosen]
