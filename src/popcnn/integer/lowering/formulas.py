"""Each layer's forward and backward formula as expressions, and the optimiser.

A layer's function returns its output, and a function that records its backward pass.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from popcnn.graph.window import Pair, Window
from popcnn.integer import layers, numbers
from popcnn.integer.layers import Conv, Dense, Layer, Role, Site, Windowed
from popcnn.integer.lowering import arithmetic
from popcnn.integer.lowering.arithmetic import Tensor, divide, round_wide, saturate, width
from popcnn.integer.lowering.context import Context, filter_shape
from popcnn.integer.network import MAX_POOL_TAPS
from popcnn.integer.numbers import CEILING, GUARD_BITS, INT8, INT16, INT32, MASTER_EXPONENT
from popcnn.integer.program.fusion import Domain
from popcnn.integer.program.kernel import Direction, Level, Product, padded
from popcnn.integer.program.values import (
    CHANNEL,
    PIXEL,
    Buffer,
    Value,
    clamp,
    constant,
    if_less,
    maximum,
    minimum,
    setting,
)
from popcnn.integer.recipe import MOMENTUM_SCALE

_OUTPUT_SHIFT = numbers.RECIPROCAL_BITS - numbers.NORM_OUTPUT_EXPONENT

# From a layer's incoming gradient to the one that it passes back.
Backward = Callable[[Tensor], Tensor]


def convolve(context: Context, layer: Conv, x8: Tensor) -> tuple[Tensor, Backward]:
    weights = _Parameter(context, Site(layer, Role.WEIGHT))
    bias = _Parameter(context, Site(layer, Role.BIAS)) if isinstance(layer, Dense) else None
    w8, domain = weights.rounded(), context.domain_of(layer)
    inputs, filters = (context.buffer_of(x.value, x.domain) for x in (x8, w8))
    product = _forward_product(context, layer, x8.is_unsigned)
    sums = context.convolve(product, inputs, filters, domain)
    y = Tensor(sums, x8.exponent + w8.exponent, layer.fan_in * INT8**2, domain)

    def backward(g8: Tensor) -> Tensor:
        gradients = context.buffer_of(g8.value, domain)
        if bias:
            bias.update(context.sum(g8.value, domain, Level.CHANNEL, INT8), g8.exponent)
        for_weights = replace(product, direction=Direction.WEIGHTS)
        total = context.weight_gradient(for_weights, gradients, inputs, weights.domain)
        weights.update(total, g8.exponent + x8.exponent)
        passed = context.convolve(
            replace(product, direction=Direction.BACKWARD),
            gradients,
            _transposed(context, filters, product),
            context.domain(math.prod(product.input_size), product.in_channels),
        )
        bound = layers.gradient_bound(layer, INT8)
        return Tensor(passed, g8.exponent + w8.exponent, bound, x8.domain)

    return bias.add_to(y) if bias else y, backward


def _forward_product(context: Context, layer: Conv, input_is_unsigned: bool) -> Product:
    """A dense layer reads its input as one pixel, with the padding of each position in it."""
    window, source, one = layer.window, layer.source, (1, 1)
    geometry = source.extent, layer.extent, window.size, window.stride, window.pad_before
    _, taps, channels = filter_shape(layer, context.wiring)
    if isinstance(layer, Dense):
        geometry, channels = (one, one, one, one, (0, 0)), (taps - 1) * padded(channels) + channels
    counts = channels, layer.channels
    return Product(Direction.FORWARD, context.shard.count, *geometry, *counts, input_is_unsigned)


def _transposed(context: Context, filters: Buffer, product: Product) -> Buffer:
    """From (out, row, column, in) to (in, row, column, out)."""
    taps, channels = math.prod(product.window), padded(product.in_channels)
    element = filters.gather(PIXEL % taps * channels + PIXEL // taps + CHANNEL * (taps * channels))
    domain = Domain(channels * taps, product.out_channels)
    with context.separately():
        return context.buffer_of(context.keep(element, domain, "int8"), domain)


def scale(context: Context, layer: Layer, x8: Tensor) -> tuple[Tensor, Backward]:
    factor, bias = (_Parameter(context, Site(layer, role)) for role in (Role.WEIGHT, Role.BIAS))
    f8 = factor.rounded()

    def backward(g8: Tensor) -> Tensor:
        plain, weighted = _gradient_sums(context, g8, x8)
        factor.update(weighted, g8.exponent + x8.exponent)
        bias.update(plain, g8.exponent)
        passed = Tensor(g8.value * f8.value, g8.exponent + f8.exponent, INT8**2, g8.domain)
        # A batch norm before it needs these sums, and so saves a pass over the gradient.
        context.gradient_sums[passed, x8] = plain * f8.value, weighted * f8.value
        return passed

    scaled = x8.map_channels(lambda x: x * f8.value, x8.exponent + f8.exponent, INT8**2)
    return bias.add_to(scaled), backward


def batch_norm(
    context: Context, layer: Layer, x: Tensor, rounded_output: Callable[[], Tensor]
) -> tuple[Tensor, Backward]:
    z = context.round(Site(layer, Role.INPUT), x)
    count = context.recipe.batch * layer.positions
    if context.trains:
        mean, variance = _batch_statistics(context, z, count)
        _fold_into_running(context, layer, mean, variance, z.exponent)
        mean_limit, variance_limit = INT16, INT16**2
    else:
        mean, variance = _running_statistics(context, layer, z.exponent)
        mean_limit, variance_limit = numbers.MEAN_LIMIT, numbers.VARIANCE_LIMIT
    reciprocal, mean = _reciprocal(variance, variance_limit, z.exponent), mean.cast(32)

    def normalise(value: Value) -> Value:
        scaled = (value - mean).times_wide(reciprocal)
        return (scaled + (1 << _OUTPUT_SHIFT - 1) >> _OUTPUT_SHIFT).cast(32)

    def backward(g: Tensor) -> Tensor:
        centred = _centre_gradient(context, g, rounded_output(), count)
        peak = context.maximum(abs(centred), g.domain, Level.CHANNEL).times_wide(reciprocal)
        exponent = g.exponent + (GUARD_BITS + numbers.RECIPROCAL_BITS) - z.exponent
        return Tensor(centred.times_wide(reciprocal), exponent, CEILING, g.domain, (peak,))

    bound = INT16 + mean_limit << numbers.NORM_OUTPUT_EXPONENT
    return z.map_channels(normalise, constant(numbers.NORM_OUTPUT_EXPONENT), bound), backward


def _batch_statistics(context: Context, z: Tensor, count: int) -> tuple[Value, Value]:
    """It also measures each channel's extremes, from which the next layers' exponents follow."""
    sums = context.sum(z.value, z.domain, Level.CHANNEL, INT16)
    squares = context.sum(z.value * z.value, z.domain, Level.CHANNEL, INT16**2)
    below, above = (
        context.maximum(x, z.domain, Level.CHANNEL) for x in (INT16 - z.value, z.value + INT16)
    )
    z.extremes = INT16 - below, above - INT16
    mean = divide(sums, count)
    return mean, divide(squares + mean * (mean * count - sums * 2), count)


def _fold_into_running(
    context: Context, layer: Layer, mean: Value, variance: Value, exponent: Value
) -> None:
    latest = (
        round_wide(mean, exponent - numbers.MEAN_EXPONENT),
        round_wide(variance, exponent * 2 - numbers.VARIANCE_EXPONENT),
    )
    with context.separately():
        for name, value in zip(layers.statistics_names(layer), latest, strict=True):
            running = context.read(name, Level.CHANNEL)
            context.write(name, running + divide(value - running, numbers.RUNNING_DIVISOR))


def _running_statistics(context: Context, layer: Layer, exponent: Value) -> tuple[Value, Value]:
    mean, variance = (context.read(name, Level.CHANNEL) for name in layers.statistics_names(layer))
    mean = round_wide(mean, numbers.MEAN_EXPONENT - exponent)
    variance = round_wide(variance, numbers.VARIANCE_EXPONENT - exponent * 2)
    return saturate(mean, numbers.MEAN_LIMIT), saturate(variance, numbers.VARIANCE_LIMIT)


def _reciprocal(variance: Value, limit: int, exponent: Value) -> Value:
    """Of the standard deviation."""
    epsilon = constant(1, 64) << maximum(exponent * 2 - numbers.EPSILON_EXPONENT, 0)
    largest = limit + (1 << 2 * numbers.NORM_INPUT_EXPONENT - numbers.EPSILON_EXPONENT)
    bits = (largest.bit_length() + 1) // 2 + numbers.ROOT_BITS
    root = arithmetic.square_root(variance + epsilon << 2 * numbers.ROOT_BITS, bits)
    one = constant(1 << numbers.RECIPROCAL_BITS + numbers.ROOT_BITS, 64)
    return (one // root).cast(32)


def _centre_gradient(context: Context, g: Tensor, x8: Tensor, count: int) -> Value:
    """Batch norm's gradient, before its division by the standard deviation."""
    sums = context.gradient_sums.get((g, x8)) or _gradient_sums(context, g, x8)
    mean, slope = (divide(total << GUARD_BITS, count).cast(32) for total in sums)
    k = x8.exponent * 2
    rounded = arithmetic.shift_nearest(x8.value.times_wide(slope), k, CEILING)
    correction = arithmetic.shift_left_saturating(rounded, k, numbers.CORRECTION_LIMIT)
    return (g.value << GUARD_BITS) - mean - correction


def _gradient_sums(context: Context, g: Tensor, x8: Tensor) -> tuple[Value, Value]:
    return (
        context.sum(g.value, g.domain, Level.CHANNEL, g.bound),
        context.sum(g.value * x8.value, g.domain, Level.CHANNEL, g.bound * INT8),
    )


def relu(context: Context, x: Tensor) -> tuple[Tensor, Backward]:
    mask = context.keep(if_less(0, x.value, -1, 0), x.domain, "int8")
    y = replace(x.map(lambda value: maximum(value, 0), x.exponent, x.bound), is_unsigned=True)
    return y, lambda g: Tensor(g.value & mask, g.exponent, g.bound, g.domain)


def add(context: Context, a: Tensor, b: Tensor, site: Site | None = None) -> Tensor:
    """At the finest exponent that cannot overflow. A site records it, for evaluation."""
    if site and not context.trains:
        exponent, bound = context.read(site.name("exponent")), 2 * numbers.ADD_LIMIT
    else:
        room = (x.exponent + numbers.ADD_BITS - x.peak(context).bit_length() for x in (a, b))
        exponent = functools.reduce(minimum, room, maximum(a.exponent, b.exponent))
        bound = 2 << numbers.ADD_BITS

    def aligned(x: Tensor) -> Value:
        k = x.exponent - exponent
        rounded = arithmetic.shift_nearest(x.value, k, x.bound)
        if context.trains:
            return rounded.cast(32) << clamp(-k, 0, numbers.ADD_BITS)
        return arithmetic.shift_left_saturating(rounded, k, numbers.ADD_LIMIT)

    total = context.keep(aligned(a) + aligned(b), a.domain)
    if context.trains:
        name = site and site.name("exponent")
        exponent = context.write(name, exponent) if name else context.keep(exponent, a.domain)
    return Tensor(total, exponent, bound, a.domain)


# Both directions of a pool gather, so that no two pixels write to one place.


def max_pool(context: Context, layer: Windowed, x: Tensor) -> tuple[Tensor, Backward]:
    source, domain = context.buffer_of(x.value, x.domain), context.domain_of(layer)
    best, winner = constant(-INT32 - 1), constant(0)
    for tap, (pixel, inside) in enumerate(_taps(layer.window, layer.source.extent)):
        value = if_less(0, inside, source.load_pixel(pixel), -INT32 - 1)
        best, winner = maximum(best, value), if_less(best, value, tap, winner)
    best = context.keep(best, domain)
    winners = context.buffer_of(context.keep(winner, domain, "int8"), domain)

    def backward(g: Tensor) -> Tensor:
        bound, gradients = layers.gradient_bound(layer, g.bound), context.buffer_of(g.value, domain)
        parts = (
            if_less(0, abs(winners.load_pixel(pixel) - tap), 0, gradients.load_pixel(pixel))
            for pixel, tap in _windows_over(layer)
        )
        return Tensor(_sum(parts, bound), g.exponent, bound, x.domain)

    return Tensor(best, x.exponent, x.bound, domain, is_unsigned=x.is_unsigned), backward


def mean_pool(context: Context, layer: Windowed, x: Tensor) -> tuple[Tensor, Backward]:
    window, domain = layer.window, context.domain_of(layer)
    parts = [window]
    if window.taps > MAX_POOL_TAPS:
        (rows, columns), (down, across) = window.size, window.stride
        parts = [Window((1, columns), (1, across)), Window((rows, 1), (down, 1))]
    total, extent = x.value, layer.source.extent
    for part in parts:
        source = context.buffer_of(total, context.domain(math.prod(extent), layer.channels))
        values = (source.load_pixel(pixel) for pixel, _ in _taps(part, extent))
        total, extent = _sum(values, x.bound * window.taps), part.output_extent(extent)
    mean = context.keep(divide(total, window.taps).cast(32), domain)

    def backward(g: Tensor) -> Tensor:
        bound = layers.gradient_bound(layer, g.bound)
        share = divide(g.value.cast(width(g.bound << GUARD_BITS)) << GUARD_BITS, window.taps)
        shares = context.buffer_of(share.cast(width(bound)), domain)
        values = (if_less(tap, 0, 0, shares.load_pixel(at)) for at, tap in _windows_over(layer))
        return Tensor(_sum(values, bound), g.exponent + GUARD_BITS, bound, x.domain)

    return Tensor(mean, x.exponent, x.bound, domain, is_unsigned=x.is_unsigned), backward


def split_pixel(extent: Pair) -> tuple[Value, Value, Value]:
    """Its image, row and column."""
    line = PIXEL // extent[1]
    return line // extent[0], line % extent[0], PIXEL % extent[1]


def _sum(values: Iterable[Value], bound: int) -> Value:
    return functools.reduce(operator.add, (value.cast(width(bound)) for value in values))


def _taps(window: Window, extent: Pair) -> Iterator[tuple[Value, Value]]:
    """For an output pixel: each input pixel under it, and 1 if that is not padding."""
    image, *position = split_pixel(window.output_extent(extent))
    is_padded = window.is_padded
    for tap in itertools.product(*map(range, window.size)):
        pixel, inside = image, constant(1)
        for axis in (0, 1):
            at = wanted = position[axis] * window.stride[axis] + tap[axis] - window.pad_before[axis]
            if is_padded:
                at = clamp(wanted, 0, extent[axis] - 1)
                inside = if_less(0, abs(wanted - at), 0, inside)
            pixel = pixel * extent[axis] + at
        yield pixel, inside


def _windows_over(layer: Windowed) -> Iterator[tuple[Value, Value]]:
    """For an input pixel: each output pixel that may read it, and by which tap, or -1 for none."""
    window = layer.window
    image, *position = split_pixel(layer.source.extent)
    for back in itertools.product(*map(range, layer.overlap)):
        pixel, tap, missed = image, constant(0), constant(0)
        for axis in (0, 1):
            at, stride = position[axis] + window.pad_before[axis], window.stride[axis]
            output = minimum(at // stride, layer.extent[axis] - 1) - back[axis]
            offset = at - output * stride
            missed = if_less(output, 0, 1, if_less(offset, window.size[axis], missed, 1))
            pixel = pixel * layer.extent[axis] + maximum(output, 0)
            tap = tap * window.size[axis] + offset
        yield pixel, if_less(0, missed, -1, tap)


class _Parameter:
    """A layer's weights or biases: their use in the forward pass, and their update."""

    def __init__(self, context: Context, site: Site) -> None:
        self._context, self._site = context, site
        self._is_int8 = context.recipe.weights == "int8"
        self._level, self.domain = Level.CHANNEL, Domain(1, site.layer.channels)
        if isinstance(site.layer, Conv) and site.role is Role.WEIGHT:
            filters, taps, channels = filter_shape(site.layer, context.wiring)
            self._level, self.domain = Level.ELEMENT, Domain(padded(filters) * taps, channels)
        self._stored = context.read(site.name(), self._level)

    def rounded(self) -> Tensor:
        context, site = self._context, self._site
        if self._is_int8:
            return Tensor(self._stored, context.read(site.name("exponent")), INT8, self.domain)
        with context.separately():
            return context.round(site, self._as_tensor(self._stored))

    def add_to(self, x: Tensor) -> Tensor:
        """As a bias. Clamping `x` first saturates the sum within 32 bits."""
        bias = saturate(round_wide(self._master(), MASTER_EXPONENT - x.exponent), 2 * INT32)
        least, most = maximum(-INT32 - bias, -INT32).cast(32), minimum(INT32 - bias, INT32).cast(32)
        low = bias.cast(32)
        return x.map_channels(lambda value: clamp(value, least, most) + low, x.exponent, INT32)

    def update(self, total: Value, exponent: Value) -> None:
        """From its gradient's sum over the batch."""
        context, site, recipe = self._context, self._site, self._context.recipe
        master, before = self._master(), context.read(site.name("momentum"), self._level)
        push = divide(round_wide(total, exponent - MASTER_EXPONENT), recipe.batch)
        if site.role is Role.WEIGHT and recipe.decay:
            push += divide(master, recipe.decay)
        kept = divide(before.times_wide(constant(recipe.momentum)), MOMENTUM_SCALE)
        momentum = saturate(kept + push, INT32).cast(32)
        master = saturate(master.cast(64) - divide(momentum, self._rate()), INT32).cast(32)
        with context.separately():
            context.write(site.name("momentum"), momentum, self.domain)
            if self._is_int8:
                unrounded = self._as_tensor(context.keep(master, self.domain))
                context.round(site, unrounded, stochastic=True, into=site.name())
            else:
                context.write(site.name(), master, self.domain)

    def _rate(self) -> Value:
        """The reciprocal of this step's learning rate."""
        recipe = self._context.recipe
        steps = setting(recipe.steps)
        rate = divide(steps.times_wide(setting(recipe.rate)), steps - self._context.step)
        return minimum(rate, INT32).cast(32)

    def _master(self) -> Value:
        if not self._is_int8:
            return self._stored
        k = self._context.read(self._site.name("exponent")) - MASTER_EXPONENT
        return saturate(round_wide(self._stored, k), INT32).cast(32)

    def _as_tensor(self, master: Value) -> Tensor:
        return Tensor(master, constant(MASTER_EXPONENT), INT32, self.domain)
