"""How tensors and filters are rounded to 8 bits, and how much noise that is expected to add."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from popcnn.graph import operations as ops
from popcnn.graph.tensor import INT8, UINT8, Array
from popcnn.graph.weights import Weights
from popcnn.transforms.recognize.grids import through_zero
from popcnn.transforms.tables import along_inputs, sums_of_constant

_LEAST_RANGE = 1e-18  # so that a product of two steps stays a float32
_QUIET_CHANNEL = 1e-3  # of a layer's mean variance: a channel that varies less hardly counts
_FLOORS = 2.0 ** -np.arange(8)  # for a channel's range, as shares of the tensor's
# Rounding errors cancel. Saturation always lowers the strongest features, and so the best scores.
_SATURATION_WEIGHT = 16
# A value's bin is its sign, its exponent and the first four bits of its fraction.
_BIN_SHIFT = 19
_BINS = 2 ** (32 - _BIN_SHIFT)
_SMALL_LEVELS = 4  # within which a bin is narrow beside a step


@dataclass(frozen=True, eq=False)
class Moments:
    """A running account of each channel's mean and variance."""

    count: int = 0
    mean: Array = field(default_factory=lambda: np.zeros(1))
    variance: Array = field(default_factory=lambda: np.zeros(1))

    def including(self, batch: Array) -> Moments:
        values = batch.reshape(*batch.shape[:2], -1)
        added = values[:, 0].size
        old, new = self.count / (self.count + added), added / (self.count + added)
        with np.errstate(all="ignore"):
            mean = np.einsum("ncp->nc", values).sum(0, np.float64) / added
            centred = values - mean.astype(np.float32)[:, None]
            squares = np.einsum("ncp,ncp->nc", centred, centred).sum(0, np.float64)
            shift = mean - self.mean
            variance = old * self.variance + new * squares / added + old * new * shift**2
            return Moments(self.count + added, self.mean + new * shift, variance)

    def share_of_spread(self, noise: Array) -> float:
        """Of noise with these variances, in the standard deviation: channels' root mean square."""
        total = noise + self.variance + _QUIET_CHANNEL * self.variance.mean()
        return float(np.sqrt(np.mean(noise / np.where(total > 0, total, 1))))


@dataclass(frozen=True, eq=False)
class Ranges:
    """A running account of each channel's range, which includes 0, and of all values' sizes."""

    low: Array = field(default_factory=lambda: np.zeros(1))
    high: Array = field(default_factory=lambda: np.zeros(1))
    # Each channel's largest magnitude, without the image that has the largest of all.
    runner_up: Array = field(default_factory=lambda: np.zeros(1))
    histogram: Array = field(default_factory=lambda: np.zeros(_BINS, np.int64))

    def including(self, batch: Array) -> Ranges:
        values = np.asarray(batch, np.float32).reshape(*batch.shape[:2], -1)
        lows, highs = values.min(2), values.max(2)
        earlier = (self.runner_up, np.maximum(-self.low, self.high))
        peaks = np.stack(np.broadcast_arrays(*earlier, *np.maximum(-lows, highs)))
        bins = np.right_shift(values.reshape(-1).view(np.uint32), _BIN_SHIFT, dtype=np.intp)
        return Ranges(
            np.minimum(self.low, lows.min(0)),
            np.maximum(self.high, highs.max(0)),
            np.sort(peaks, axis=0)[-2],
            self.histogram + np.bincount(bins, minlength=_BINS),
        )


def clipped_range(tensors: Sequence[Ranges]) -> tuple[float, float]:
    """The range with the least squared error, of rounding inside it and of saturating outside."""
    low, high = min(x.low.min() for x in tensors), max(x.high.max() for x in tensors)
    histogram = np.sum([x.histogram for x in tensors], axis=0)
    bins = np.flatnonzero(histogram)
    values = _middles(bins).clip(low, high)
    counts = histogram[bins] * (bins % (_BINS // 2) > 0)  # 0 is a level, and has no error
    shares = 2 ** -np.arange(0, 4, 1 / 8)
    lows, highs = low * shares[:, None], high * shares
    below = np.square(np.minimum(values - lows, 0)) @ counts
    above = np.square(np.maximum(values - highs[:, None], 0)) @ counts
    inside = counts.sum() * ((highs - lows) / UINT8.high) ** 2 / 12
    errors = inside + _SATURATION_WEIGHT * (below[:, None] + above)
    row, column = np.unravel_index(errors.argmin(), errors.shape)
    return float(lows[row, 0]), float(highs[column])


def _middles(bins: Array) -> Array:
    bits = (2 * bins.astype(np.uint32) + 1) << (_BIN_SHIFT - 1)
    return np.asarray(bits.view(np.float32), np.float64)


def with_headroom(channels: Ranges, whole: tuple[float, float]) -> tuple[Array, Array]:
    """Wider ranges, since a few images show less of a channel's range than of a whole tensor's.

    They grow by a factor, and to at least a floor, but not past the `whole` range. Factor and floor
    are the least with which no image would have saturated a channel, had it been left out.
    """
    (least, most), low, high = whole, channels.low, channels.high
    largest = max(-least, most, _LEAST_RANGE)
    peaks, floors = np.maximum(-low, high).clip(max=largest), _FLOORS[:, None] * largest
    surprises = np.where(peaks > floors, peaks / np.maximum(channels.runner_up, _LEAST_RANGE), 1)
    factors = surprises.max(axis=1, keepdims=True, initial=1)
    best = np.log((peaks * factors).clip(floors, largest)).sum(axis=1).argmin()
    factor, floor = factors[best], _FLOORS[best]
    return (
        np.minimum(low, (low * factor).clip(least, least * floor)),
        np.maximum(high, (high * factor).clip(most * floor, most)),
    )


@dataclass(frozen=True, eq=False)
class ByteGrid:
    """The uint8 level `q` stands for `(q - zero) * step`."""

    step: Array  # one, or one a channel
    zero: int

    @classmethod
    def covering(cls, low: float, high: float) -> ByteGrid:
        step = max(high - low, _LEAST_RANGE) / UINT8.high
        return cls(np.array([step], np.float64), round(-low / step))

    @classmethod
    def by_channel(
        cls, low: Array, high: Array, finest: float = _LEAST_RANGE / UINT8.high
    ) -> ByteGrid:
        """Channels share the zero point, since it pads the map: the one with the finest steps."""
        zeros = np.arange(UINT8.high + 1)[:, None]
        # Half a step past the last level still rounds to it.
        steps = np.maximum(-low / (zeros + 0.5), high / (UINT8.high + 0.5 - zeros))
        steps = np.maximum(steps, finest)
        zero = int(np.log(steps).sum(axis=1).argmin())
        return cls(steps[zero], zero)

    def of_channels(self, numbers: Array) -> ByteGrid:
        return self if len(self.step) == 1 else ByteGrid(self.step[numbers], self.zero)

    def quantizer(self) -> list[ops.Operation]:
        if len(self.step) == 1:
            return [ops.Quantize(float(1 / self.step[0]), self.zero)]
        factors = (1 / self.step).astype(np.float32)
        return [ops.WithConstant("multiply", factors), ops.Quantize(1.0, self.zero)]

    def dequantizer(self, channels: int) -> ops.Normalize:
        return ops.Normalize.of(self.zero, self.step, channels)

    def mean_loss(self, tensor: Ranges) -> float:
        """In levels, how much rounding lowers the mean. Only small values err to one side."""
        if len(self.step) > 1:
            return 0.0  # the histogram does not tell the channels apart
        bins = np.flatnonzero(tensor.histogram)
        levels = _middles(bins) / self.step
        losses = np.where(np.abs(levels) < _SMALL_LEVELS, levels - np.rint(levels), 0)
        return float(np.average(losses, weights=tensor.histogram[bins]))

    def noise(self, tensor: Moments) -> float:
        """Rounding's share of the tensor's spread."""
        return tensor.share_of_spread(self.step**2 / 12)


class RoundedFilters:
    """A float convolution as int8, for an input on `grid`, with a step for each filter.

    The filters take in the input's steps before they are rounded, so those may differ by channel.
    """

    def __init__(self, conv: ops.Conv, grid: ByteGrid) -> None:
        self._conv, self._grid = conv, grid
        filters = conv.weights.values()
        shares = (grid.step / grid.step.max()).astype(np.float32)
        scaled = filters * along_inputs(filters, shares, conv.groups)
        largest = np.maximum(np.abs(scaled).max((1, 2, 3), keepdims=True), _LEAST_RANGE)
        self._steps = largest.reshape(-1).astype(np.float64) * grid.step.max() / INT8.high
        is_coded = conv.weights.code and (conv.window is None or conv.window.always_overlaps)
        own = through_zero(scaled.reshape(len(scaled), -1)) if is_coded else None
        self._store = Weights.of
        if own and not own.centres.any():  # they were quantised already, and stay as they are
            self._steps, self._store = own.steps * grid.step.max(), Weights.narrowest
            scaled = own.integers.reshape(scaled.shape).astype(np.float32)
        else:
            scaled *= INT8.high / largest
        self.weights = np.rint(scaled).astype(np.int8)
        # The rest is in levels of the weights, and summed over the taps.
        self._squares = np.einsum("ohwi,ohwi->o", scaled, scaled)
        scaled -= self.weights
        self._errors = scaled.sum((1, 2), keepdims=True)
        self._squared_errors = np.einsum("ohwi,ohwi->oi", scaled, scaled)[:, None, None]

    def operations(self, source: Moments, loss: float = 0) -> tuple[ops.Conv, ops.Affine]:
        """The convolution of the input's levels, and the scaling of its sums back to floats."""
        conv, grid = self._conv, self._grid
        # Rounded weights, and the input's mean `loss`, shift a result. The bias takes that back.
        shift = sums_of_constant(self._errors, source.mean / grid.step, conv.groups)
        shift += loss * self.weights.sum((1, 2, 3))
        bias = conv.bias + shift * self._steps
        return (
            ops.Conv(self._store(self.weights), conv.window, conv.groups, zero=grid.zero),
            ops.Affine(self._steps.astype(np.float32), bias.astype(np.float32)),
        )

    def noise(self, source: Moments, result: Moments) -> float:
        """Rounding's share of a result's spread.

        Errors count as independent, and a value's as uniform over one step.
        """
        variance = source.variance / self._grid.step**2
        of_weights = sums_of_constant(self._squared_errors, variance, self._conv.groups)
        return result.share_of_spread((self._squares / 12 + of_weights) * self._steps**2)
