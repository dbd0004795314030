"""Integer training in plain NumPy, layer by layer: the oracle for the compiled steps.

It shares no arithmetic with `lowering/`, so that each checks the other. The runner and a step come
first, and then the formulas that a step is made of.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from popcnn.graph.tensor import Array
from popcnn.graph.window import Pair, Window
from popcnn.integer import draws, layers, numbers
from popcnn.integer.layers import Layer, Role, Site, State, Wiring, statistics_names
from popcnn.integer.numbers import CEILING, GUARD_BITS, INT8, INT32, MASTER_EXPONENT
from popcnn.integer.recipe import MOMENTUM_SCALE, Feed, Recipe

# From a layer's incoming gradient to the one that it passes back.
Backward = Callable[["Fixed"], "Fixed"]

_POSITIONS = (0, 1, 2)


class ReferenceRunner:
    """Takes a trainer's steps in NumPy. It has the methods of `CompiledRunner`."""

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


class Evaluation:
    """A forward pass with the last step's exponents, so no image depends on its batch."""

    def __init__(self, wiring: Wiring, recipe: Recipe, state: State) -> None:
        self.wiring, self.recipe, self.state = wiring, recipe, state
        self.backward: dict[Layer, Backward] = {}
        self.totals: dict[Site, Fixed] = {}  # each parameter's gradient
        self._outputs: dict[Layer, Fixed] = {}
        self._rounded: dict[Layer, Fixed] = {}

    def forward(self, pixels: Array) -> Fixed:
        first, *others = self.wiring.layers
        self._outputs[first] = self._rounded[first] = centre_pixels(pixels)
        for layer in others:
            output, self.backward[layer] = self._layer(layer)
            if self.wiring.rounds_output(layer):
                self._rounded[layer] = self.round(Site(layer, Role.OUTPUT), output)
            self._outputs[layer] = self._rounded[layer] if self.wiring.is_fork(layer) else output
        return self._outputs[self.wiring.logits]

    def exponent(self, site: Site) -> int:
        return int(self.state[site.name("exponent")][0])

    def parameter(self, site: Site) -> Fixed:
        s = self.exponent(site) if self.recipe.weights == "int8" else MASTER_EXPONENT
        return Fixed(self.state[site.name()].astype(np.int64), s)

    def master(self, site: Site) -> Fixed:
        return Fixed(saturate(align(self.parameter(site), MASTER_EXPONENT), INT32), MASTER_EXPONENT)

    def weights(self, layer: Layer) -> Fixed:
        site = Site(layer, Role.WEIGHT)
        stored = self.parameter(site)
        return stored if self.recipe.weights == "int8" else self.round(site, stored)

    def round(self, site: Site, x: Fixed) -> Fixed:
        return requantise(x, site.limit, None if site.role is Role.WEIGHT else self.exponent(site))

    def statistics(self, layer: Layer, z: Fixed) -> Statistics:
        mean, variance = (self.state[name] for name in statistics_names(layer))
        return Statistics.from_running(mean, variance, z.s)

    def add(self, layer: Layer, a: Fixed, b: Fixed) -> Fixed:
        return add(a, b, self.exponent(Site(layer, Role.SUM)))

    def _layer(self, layer: Layer) -> tuple[Fixed, Backward]:
        x, extent = self._outputs[layer.source], layer.source.extent
        match layer:
            case layers.Conv():
                return self._convolution(layer)
            case layers.Scale():
                return self._scale(layer)
            case layers.BatchNorm():
                return self._batch_norm(layer)
            case layers.Relu():
                return Fixed(np.maximum(x.q, 0), x.s), lambda g: Fixed(g.q * (x.q > 0), g.s)
            case layers.MaxPool(window=window):
                y, winners = max_pool(x, window)
                return y, lambda g: max_pool_backward(g, winners, window, extent)
            case layers.MeanPool(window=window):
                y = mean_pool(x, window)
                return y, lambda g: mean_pool_backward(g, window, extent)
        return self.add(layer, x, self._outputs[layer.inputs[1]]), lambda g: g

    def _convolution(self, layer: layers.Conv) -> tuple[Fixed, Backward]:
        x8, w8 = self._rounded[layer.source], self.weights(layer)
        y, bias = convolve(x8, w8, layer.window), Site(layer, Role.BIAS)
        if isinstance(layer, layers.Dense):
            y = add_bias(y, self.master(bias))

        def backward(g8: Fixed) -> Fixed:
            self.totals[Site(layer, Role.WEIGHT)] = weight_gradient(g8, x8, layer.window)
            if isinstance(layer, layers.Dense):
                self.totals[bias] = channel_sums(g8)
            return convolve_backward(g8, w8, layer.window, layer.source.extent)

        return y, backward

    def _scale(self, layer: Layer) -> tuple[Fixed, Backward]:
        x8, factor, bias = self._rounded[layer.source], self.weights(layer), Site(layer, Role.BIAS)

        def backward(g8: Fixed) -> Fixed:
            self.totals[Site(layer, Role.WEIGHT)] = channel_sums(multiply(g8, x8))
            self.totals[bias] = channel_sums(g8)
            return multiply(g8, factor)

        return add_bias(multiply(x8, factor), self.master(bias)), backward

    def _batch_norm(self, layer: Layer) -> tuple[Fixed, Backward]:
        z = self.round(Site(layer, Role.INPUT), self._outputs[layer.source])
        statistics = self.statistics(layer, z)

        def backward(g: Fixed) -> Fixed:
            centred = centre_gradient(g, self._rounded[layer])
            return multiply(centred, statistics.reciprocal)

        return normalise(z, statistics), backward


class TrainingStep(Evaluation):
    """It leaves `state` as it was, and fills `next`."""

    def __init__(self, wiring: Wiring, recipe: Recipe, state: State) -> None:
        super().__init__(wiring, recipe, state)
        self.step, self.next = int(state["step"][0]), dict(state)

    def run(self, pixels: Array, classes: Array) -> State:
        gradient, loss = cross_entropy(self.forward(pixels), classes)
        self.propagate(gradient)
        for site, total in self.totals.items():
            self._update(site, total)
        self._set("loss", self.state["loss"] + loss)
        self._set("step", self.step + 1)
        return self.next

    def propagate(self, gradient: Fixed) -> None:
        arriving = {self.wiring.logits: [gradient]}
        for layer in self.wiring.backward_order:
            g = functools.reduce(add, arriving.pop(layer))
            if self.wiring.rounds_gradient(layer):
                g = self.round(Site(layer, Role.GRADIENT), g, stochastic=True)
            passed = self.backward[layer](g)
            for source in layer.inputs:
                arriving.setdefault(source, []).append(passed)

    def round(self, site: Site, x: Fixed, stochastic: bool = False) -> Fixed:
        if self.recipe.lags_at(self.step):
            exponent = int(self.state[site.name("target")][0])
        else:
            exponent = fitting_exponent(x, site.limit)
            exponent = min(exponent, site.cap) if site.role is Role.INPUT else exponent
        self._set(site.name("exponent"), exponent)
        if self.recipe.exponents == "lagging":
            self._set(site.name("target"), min(next_target(x, site.limit, exponent), site.cap))
        if not stochastic:
            return requantise(x, site.limit, exponent)
        generator = draws.lfsr_draws if self.recipe.generator == "lfsr" else draws.counter_draws
        key = draws.key(self.recipe.seed, self.step, site.number)
        return requantise(x, site.limit, exponent, generator(key, x.q.size))

    def statistics(self, layer: Layer, z: Fixed) -> Statistics:
        statistics, names = Statistics.of(z), statistics_names(layer)
        running = statistics.fold_into(*(self.state[name] for name in names))
        self.next.update(zip(names, running, strict=True))
        return statistics

    def add(self, layer: Layer, a: Fixed, b: Fixed) -> Fixed:
        total = add(a, b)
        self._set(Site(layer, Role.SUM).name("exponent"), total.s)
        return total

    def _update(self, site: Site, total: Fixed) -> None:
        momentum, decays = self.state[site.name("momentum")], site.role is Role.WEIGHT
        master, momentum = descend(
            self.master(site).q, momentum.astype(np.int64), total, self.recipe, self.step, decays
        )
        if self.recipe.weights == "int8":
            master = self.round(site, Fixed(master, MASTER_EXPONENT), stochastic=True).q
        self._set(site.name(), master)
        self._set(site.name("momentum"), momentum)

    def _set(self, name: str, value: Array | int) -> None:
        self.next[name] = np.full_like(self.state[name], value)


# Fixed-point rounding, and each layer's forward and backward formula, on `int64` arrays. A formula
# takes tensors that are already rounded. Maps are (N, H, W, C); filters, (out, row, column, in).


@dataclass(frozen=True, eq=False)
class Fixed:
    """The values q * 2**-s."""

    q: Array
    s: int

    @property
    def peak(self) -> int:
        return int(np.abs(self.q).max())

    @property
    def bits(self) -> int:
        return self.peak.bit_length()


def saturate(v: Array, limit: int) -> Array:
    return np.clip(v, -limit, limit)


def round_nearest(v: Array, k: int) -> Array:
    """v / 2**k, with ties going up."""
    if k > 0:
        return (v >> min(k - 1, 63)) + 1 >> 1
    left = min(-k, CEILING.bit_length() - 1)
    return saturate(v, CEILING >> left) << left


def round_stochastic(v: Array, k: int, draws: Array) -> Array:
    if k <= 0:
        return round_nearest(v, k)
    v, k = v >> min(max(k - 32, 0), 63), min(k, 32)
    return v + (draws.reshape(v.shape) >> 32 - k) >> k


def align(x: Fixed, exponent: int) -> Array:
    return round_nearest(x.q, x.s - exponent)


def divide(a: Array, n: int) -> Array:
    """To the nearest, with ties going up."""
    return np.asarray((2 * a + n) // (2 * n))


def fitting_exponent(x: Fixed, limit: int) -> int:
    return x.s - max(x.bits - limit.bit_length(), 0)


def requantise(
    x: Fixed, limit: int = INT8, exponent: int | None = None, draws: Array | None = None
) -> Fixed:
    """To the exponent that fits, unless one is given; to the nearest, unless there are draws."""
    t = fitting_exponent(x, limit) if exponent is None else exponent
    rounded = align(x, t) if draws is None else round_stochastic(x.q, x.s - t, draws)
    return Fixed(saturate(rounded, limit), t)


def next_target(x: Fixed, limit: int, exponent: int) -> int:
    """For lagging exponents: the next step's exponent, after `x` was rounded to `exponent`."""
    peak = Fixed(np.array(x.peak), x.s)
    if align(peak, exponent) > limit:
        return exponent - 1
    return exponent + 1 if align(peak, exponent + 1) <= limit else exponent


def centre_pixels(pixels: Array) -> Fixed:
    centred = pixels.astype(np.int64) - numbers.PIXEL_MEAN
    return Fixed(saturate(centred, INT8), numbers.PIXEL_EXPONENT)


def convolve(x8: Fixed, w8: Fixed, window: Window) -> Fixed:
    return Fixed(_matmul(_patches(x8.q, window), w8.q.reshape(len(w8.q), -1)), x8.s + w8.s)


def convolve_backward(g8: Fixed, w8: Fixed, window: Window, extent: Pair) -> Fixed:
    parts = (_matmul(g8.q, w8.q[:, row, column].T) for row, column in np.ndindex(window.size))
    return Fixed(_scatter(parts, window, extent), g8.s + w8.s)


def weight_gradient(g8: Fixed, x8: Fixed, window: Window) -> Fixed:
    g, x = (a.reshape(-1, a.shape[3]) for a in (g8.q, _patches(x8.q, window)))
    chunks = (slice(i, i + numbers.MAX_TERMS) for i in range(0, len(g), numbers.MAX_TERMS))
    total = np.sum([_matmul(g[chunk].T, x[chunk].T) for chunk in chunks], axis=0)
    return Fixed(total.reshape(len(total), *window.size, -1), g8.s + x8.s)


def multiply(a: Fixed, b: Fixed) -> Fixed:
    return Fixed(a.q * b.q, a.s + b.s)


def add_bias(x: Fixed, bias: Fixed) -> Fixed:
    return Fixed(saturate(x.q + align(bias, x.s), INT32), x.s)


def channel_sums(x: Fixed) -> Fixed:
    return Fixed(x.q.sum(axis=_POSITIONS), x.s)


@dataclass(frozen=True, eq=False)
class Statistics:
    """Of each channel of a batch norm's input."""

    mean: Fixed
    variance: Fixed

    @classmethod
    def of(cls, z: Fixed) -> Statistics:
        count = z.q[..., 0].size
        sums, squares = z.q.sum(axis=_POSITIONS), (z.q * z.q).sum(axis=_POSITIONS)
        mean = divide(sums, count)
        variance = divide(squares - 2 * mean * sums + count * mean * mean, count)
        return cls(Fixed(mean, z.s), Fixed(variance, 2 * z.s))

    @classmethod
    def from_running(cls, mean: Array, variance: Array, s: int) -> Statistics:
        mean = align(Fixed(mean, numbers.MEAN_EXPONENT), s)
        variance = align(Fixed(variance, numbers.VARIANCE_EXPONENT), 2 * s)
        return cls(
            Fixed(saturate(mean, numbers.MEAN_LIMIT), s),
            Fixed(saturate(variance, numbers.VARIANCE_LIMIT), 2 * s),
        )

    def fold_into(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        """The next running statistics."""
        mean_gap = align(self.mean, numbers.MEAN_EXPONENT) - mean
        variance_gap = align(self.variance, numbers.VARIANCE_EXPONENT) - variance
        return (
            mean + divide(mean_gap, numbers.RUNNING_DIVISOR),
            variance + divide(variance_gap, numbers.RUNNING_DIVISOR),
        )

    @property
    def reciprocal(self) -> Fixed:
        """Of the standard deviation."""
        epsilon = 1 << max(self.variance.s - numbers.EPSILON_EXPONENT, 0)
        roots = [math.isqrt(int(v) + epsilon << 2 * numbers.ROOT_BITS) for v in self.variance.q]
        one = 1 << numbers.RECIPROCAL_BITS + numbers.ROOT_BITS
        return Fixed(one // np.array(roots), numbers.RECIPROCAL_BITS - self.mean.s)


def normalise(z: Fixed, statistics: Statistics) -> Fixed:
    scaled = multiply(Fixed(z.q - statistics.mean.q, z.s), statistics.reciprocal)
    return Fixed(align(scaled, numbers.NORM_OUTPUT_EXPONENT), numbers.NORM_OUTPUT_EXPONENT)


def centre_gradient(g: Fixed, x8: Fixed) -> Fixed:
    """Batch norm's gradient, before its division by the standard deviation."""
    count = g.q[..., 0].size
    mean = divide(channel_sums(g).q << GUARD_BITS, count)
    slope = divide(channel_sums(multiply(g, x8)).q << GUARD_BITS, count)
    correction = saturate(round_nearest(x8.q * slope, 2 * x8.s), numbers.CORRECTION_LIMIT)
    return Fixed((g.q << GUARD_BITS) - mean - correction, g.s + GUARD_BITS)


def max_pool(x: Fixed, window: Window) -> tuple[Fixed, Array]:
    """With the tap that each value came from: the first of equals."""
    taps = np.stack(list(_taps(x.q, window, -INT32 - 1)))
    return Fixed(taps.max(axis=0), x.s), taps.argmax(axis=0)


def max_pool_backward(g: Fixed, winners: Array, window: Window, extent: Pair) -> Fixed:
    parts = (np.where(winners == tap, g.q, 0) for tap in range(window.taps))
    return Fixed(_scatter(parts, window, extent), g.s)


def mean_pool(x: Fixed, window: Window) -> Fixed:
    return Fixed(divide(np.sum(list(_taps(x.q, window)), axis=0), window.taps), x.s)


def mean_pool_backward(g: Fixed, window: Window, extent: Pair) -> Fixed:
    share = divide(g.q << GUARD_BITS, window.taps)
    return Fixed(_scatter(iter([share] * window.taps), window, extent), g.s + GUARD_BITS)


def add(a: Fixed, b: Fixed, exponent: int | None = None) -> Fixed:
    """At the finest exponent that cannot overflow, unless one is given."""
    if exponent is None:
        exponent = min(max(a.s, b.s), *(x.s + numbers.ADD_BITS - x.bits for x in (a, b)))
    first, second = (saturate(align(x, exponent), numbers.ADD_LIMIT) for x in (a, b))
    return Fixed(first + second, exponent)


def cross_entropy(logits: Fixed, classes: Array) -> tuple[Fixed, int]:
    """Each sample's gradient, and the sum of the losses in bits, at the same exponent."""
    one, z = 1 << numbers.SOFTMAX_EXPONENT, logits.q.reshape(len(classes), -1)
    gaps = align(Fixed(z.max(axis=1, keepdims=True) - z, logits.s), numbers.SOFTMAX_EXPONENT)
    halvings = np.minimum(gaps, numbers.SOFTMAX_REACH) * numbers.LOG2_E >> 16
    f, (a, b) = halvings % one, numbers.POWER_PARABOLA
    powers = one - (f * (a - (b * f >> 16)) >> 16) << 14 >> (halvings >> 16)
    totals = powers.sum(axis=1, keepdims=True)
    is_label = np.arange(z.shape[1]) == classes[:, None]
    gradient = ((powers << 17) + totals) // (2 * totals) - one * is_label
    loss = int(halvings[is_label].sum()) + sum(_log2(int(total)) for total in totals[:, 0])
    return Fixed(gradient.reshape(logits.q.shape), numbers.SOFTMAX_EXPONENT), loss


def learning_divisor(recipe: Recipe, step: int) -> int:
    left = recipe.steps - step
    return min((2 * recipe.rate * recipe.steps + left) // (2 * left), INT32)


def descend(
    master: Array, momentum: Array, total: Fixed, recipe: Recipe, step: int, decays: bool
) -> tuple[Array, Array]:
    """The next master and momentum, from the gradient's sum over the batch."""
    push = divide(align(total, MASTER_EXPONENT), recipe.batch)
    if decays and recipe.decay:
        push += divide(master, recipe.decay)
    momentum = saturate(divide(recipe.momentum * momentum, MOMENTUM_SCALE) + push, INT32)
    return saturate(master - divide(momentum, learning_divisor(recipe, step)), INT32), momentum


def _log2(total: int) -> int:
    """Of a number at the exponent 30, which is at least 1."""
    one, whole = 1 << 16, total.bit_length() - 31
    f, (a, b) = (total >> whole + 14) - one, numbers.LOG_CUBIC
    return whole * one + f + ((f * (one - f) >> 16) * (a - (b * f >> 16)) >> 16)


def _matmul(rows: Array, filters: Array) -> Array:
    """rows @ filters.T. On `int32`, `einsum` is several times as fast as `matmul`."""
    a, b = (np.ascontiguousarray(x, np.int32) for x in (rows, filters))
    return np.asarray(np.einsum("...k,ok->...o", a, b), np.int64)


def _taps(x: Array, window: Window, fill: int = 0) -> Iterator[Array]:
    for _, _, met in window.slide(x.transpose(0, 3, 1, 2), fill):
        yield met.transpose(0, 2, 3, 1)


def _patches(x8: Array, window: Window) -> Array:
    return np.concatenate(list(_taps(x8.astype(np.int32), window)), axis=3)


def _scatter(parts: Iterator[Array], window: Window, extent: Pair) -> Array:
    """Adds each tap's part into the places that the tap met."""
    (top, left), (down, across) = window.pad_before, window.stride
    size = np.add(extent, window.pad_before) + window.pad_after
    for (row, column), part in zip(np.ndindex(window.size), parts, strict=True):
        count, height, width, channels = part.shape
        if (row, column) == (0, 0):
            total = np.zeros((count, *size, channels), np.int64)
        total[:, row::down, column::across][:, :height, :width] += part
    return total[:, top : top + extent[0], left : left + extent[1]]
