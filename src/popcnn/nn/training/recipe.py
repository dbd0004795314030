"""The settings that decide what a run learns."""

from __future__ import annotations

import math
from dataclasses import dataclass

_WARM_UP_SHARE = 0.05


@dataclass(frozen=True)
class Recipe:
    """Each field is named for its flag."""

    net: str
    batch: int  # over all workers
    learning_rate: float
    shift: int  # the most pixels that a training image moves by
    flip: bool
    seed: int

    def rate_at(self, step: int, steps: int) -> float:
        """A linear rise, then half a cosine down to 0."""
        rise = min((step + 1) / max(_WARM_UP_SHARE * steps, 1), 1)
        return self.learning_rate * rise * (1 + math.cos(math.pi * step / steps)) / 2
