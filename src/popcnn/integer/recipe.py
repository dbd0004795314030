"""Every choice that a run's weights depend on, beside its network and its data."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Literal

from popcnn.errors import InputError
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
