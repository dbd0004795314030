"""A running account of a tensor's values, whose size does not grow with their number."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from popcnn.graph.tensor import Array


@dataclass(frozen=True, eq=False)
class Statistics:
    """The range is the tensor's, and includes 0. Means and variances are each channel's."""

    low: float = 0.0
    high: float = 0.0
    count: int = 0
    mean: Array = field(default_factory=lambda: np.zeros(1))
    variance: Array = field(default_factory=lambda: np.zeros(1))

    def including(self, batch: Array) -> Statistics:
        values = batch.reshape(*batch.shape[:2], -1)
        count = self.count + values[:, 0].size
        old, new = self.count / count, 1 - self.count / count
        with np.errstate(invalid="ignore"):
            shift = values.mean((0, 2), np.float64) - self.mean
            variance = old * self.variance + new * values.var((0, 2), np.float64)
            return Statistics(
                float(values.min(initial=self.low)),
                float(values.max(initial=self.high)),
                count,
                self.mean + new * shift,
                variance + old * new * shift**2,
            )
