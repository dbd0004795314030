"""How values and weights are rounded to bytes, and what that does to a layer's results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from popcnn.graph.operations import Affine, Conv, Normalize, Quantize
from popcnn.graph.tensor import Array
from popcnn.graph.weights import Weights
from popcnn.transforms.quantize.statistics import Statistics

_LARGEST_WEIGHT = 127
_LEAST_RANGE = 1e-18  # so that a product of two steps stays a float32
_QUIET_CHANNEL = 1e-3  # of a layer's mean variance: a channel that varies less hardly counts


@dataclass(frozen=True)
class Grid:
    """A byte stands for `(byte - zero) * step`."""

    step: float
    zero: int

    @classmethod
    def covering(cls, tensors: Sequence[Statistics]) -> Grid:
        low, high = min(x.low for x in tensors), max(x.high for x in tensors)
        step = max(high - low, _LEAST_RANGE) / 255
        return cls(step, round(-low / step))

    def to_bytes(self) -> Quantize:
        return Quantize(1 / self.step, self.zero)

    def to_floats(self, channels: int) -> Normalize:
        return Normalize(*(np.full(channels, x, np.float32) for x in (self.zero, self.step)))


class RoundedFilters:
    """A float product's filters as int8, with a step for each filter."""

    def __init__(self, product: Conv) -> None:
        self._product, self._floats = product, product.weights.values()
        largest = np.abs(self._floats).max((1, 2, 3), keepdims=True)
        self._steps = np.maximum(largest, _LEAST_RANGE) / _LARGEST_WEIGHT
        self.weights = np.rint(self._floats / self._steps).astype(np.int8)

    def operations(self, grid: Grid, source: Statistics) -> tuple[Conv, Affine]:
        product = self._product
        # Rounded weights shift a result's mean, which the bias takes back.
        bias = product.bias + self._weigh(self._errors(), source.mean)
        scale = self._steps.reshape(-1).astype(np.float64) * grid.step
        return (
            Conv(Weights.of(self.weights), product.window, product.groups, zero=grid.zero),
            Affine(scale.astype(np.float32), bias.astype(np.float32)),
        )

    def noise(self, grid: Grid, source: Statistics, result: Statistics) -> float:
        """Rounding's share of a result's standard deviation: the root mean square of channels'.

        Errors count as independent, and a value's as uniform over one step.
        """
        rounding = np.full_like(source.mean, grid.step**2 / 12)
        noise = self._weigh(np.square(self._floats, dtype=np.float64), rounding)
        noise += self._weigh(np.square(self._errors(), dtype=np.float64), source.variance)
        total = noise + result.variance + _QUIET_CHANNEL * result.variance.mean()
        return float(np.sqrt(np.mean(noise / np.where(total > 0, total, 1))))

    def _errors(self) -> Array:
        return np.asarray(self._floats - self.weights * self._steps)

    def _weigh(self, filters: Array, channels: Array) -> Array:
        """The filters' sums over a map whose pixels all hold `channels`."""
        groups = self._product.groups
        taps = filters.sum((1, 2), np.float64).reshape(groups, -1, filters.shape[-1])
        return np.asarray(taps @ channels.reshape(groups, -1, 1)).reshape(-1)
