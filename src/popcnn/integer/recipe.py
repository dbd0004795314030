"""Every choice that a run's weights depend on, and the batches that follow from those choices."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from popcnn.errors import InputError
from popcnn.graph.tensor import Array
from popcnn.integer import draws
from popcnn.integer.layers import Role
from popcnn.integer.numbers import INT32

MOMENTUM_SCALE = 100
_RANGES = {
    "steps": (1, INT32),
    "batch": (1, 2**20),
    "seed": (0, 2**32 - 1),
    "rate": (1, 2**20),
    "momentum": (0, MOMENTUM_SCALE - 1),
    "decay": (0, INT32),
    "shift": (0, 2**12),
}
_CHOICES = {
    "exponents": ("exact", "lagging"),
    "generator": ("counter", "lfsr"),
    "weights": ("int32", "int8"),
}

CROP_DRAWS = 3  # for each image: down, across, and whether it is mirrored


@dataclass(frozen=True)
class Recipe:
    steps: int
    batch: int = 128  # over all workers
    seed: int = 0
    rate: int = 10  # the learning rate starts at 1 / rate, and falls in a line to 0
    momentum: int = 90  # in hundredths
    decay: int = 2000  # the weight decay is 1 / decay, or none for 0
    shift: int = 0  # images move by up to this many pixels
    flip: bool = False  # whether half of them are mirrored
    exponents: Literal["exact", "lagging"] = "exact"
    generator: Literal["counter", "lfsr"] = "counter"  # of stochastic rounding
    weights: Literal["int32", "int8"] = "int32"

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if not hasattr(value, "__index__") or not least <= value <= most:
                raise InputError(
                    f"{name} is a whole number from {least} to {most:,}, not {value!r}"
                )
            object.__setattr__(self, name, operator.index(value))
        for name, choices in _CHOICES.items():
            if (choice := str(getattr(self, name)).strip().lower()) not in choices:
                raise InputError(f"{name} is {' or '.join(choices)}, not {getattr(self, name)!r}")
            object.__setattr__(self, name, choice)
        object.__setattr__(self, "flip", bool(self.flip))

    def lags_at(self, step: int) -> bool:
        """The first step has no targets yet, and takes them from its data."""
        return self.exponents == "lagging" and step > 0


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
