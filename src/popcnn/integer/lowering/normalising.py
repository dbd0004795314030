"""Batch norm, and the scale and bias that usually follow it."""

from __future__ import annotations

from collections.abc import Callable

from popcnn.integer import numbers
from popcnn.integer.layers import Layer
from popcnn.integer.lowering import arithmetic
from popcnn.integer.lowering.arithmetic import divide, round_wide, saturate
from popcnn.integer.lowering.context import Context
from popcnn.integer.lowering.parameters import Parameter
from popcnn.integer.lowering.tensors import Backward, Tensor
from popcnn.integer.numbers import CEILING, GUARD_BITS, INT8, INT16, RECIPROCAL_BITS, ROOT_BITS
from popcnn.integer.program.kernel import Level
from popcnn.integer.program.values import Value, constant, maximum
from popcnn.integer.state import statistics_names
from popcnn.integer.wiring import Role, Site

_OUTPUT_SHIFT = RECIPROCAL_BITS - numbers.NORM_OUTPUT_EXPONENT


def scale(context: Context, layer: Layer, x8: Tensor) -> tuple[Tensor, Backward]:
    factor, bias = (Parameter(context, Site(layer, role)) for role in (Role.WEIGHT, Role.BIAS))
    f8 = factor.rounded()

    def backward(g8: Tensor) -> Tensor:
        plain, weighted = _gradient_sums(context, g8, x8)
        factor.update(weighted, g8.exponent + x8.exponent)
        bias.update(plain, g8.exponent)
        passed = Tensor(g8.value * f8.value, g8.exponent + f8.exponent, INT8**2, g8.domain)
        # A batch norm before it needs these sums, which so cost no pass.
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
        exponent = g.exponent + (GUARD_BITS + RECIPROCAL_BITS) - z.exponent
        return Tensor(centred.times_wide(reciprocal), exponent, CEILING, g.domain, (peak,))

    bound = INT16 + mean_limit << numbers.NORM_OUTPUT_EXPONENT
    return z.map_channels(normalise, constant(numbers.NORM_OUTPUT_EXPONENT), bound), backward


def _batch_statistics(context: Context, z: Tensor, count: int) -> tuple[Value, Value]:
    """It also measures each channel's ends, from which the next layers' exponents follow."""
    sums = context.sum(z.value, z.domain, Level.CHANNEL, INT16)
    squares = context.sum(z.value * z.value, z.domain, Level.CHANNEL, INT16**2)
    below, above = (
        context.maximum(x, z.domain, Level.CHANNEL) for x in (INT16 - z.value, z.value + INT16)
    )
    z.ends = INT16 - below, above - INT16
    mean = divide(sums, count)
    return mean, divide(squares + mean * (mean * count - sums * 2), count)


def _fold_into_running(
    context: Context, layer: Layer, mean: Value, variance: Value, exponent: Value
) -> None:
    latest = (
        round_wide(mean, exponent - numbers.MEAN_EXPONENT),
        round_wide(variance, exponent * 2 - numbers.VARIANCE_EXPONENT),
    )
    with context.apart():
        for name, value in zip(statistics_names(layer), latest, strict=True):
            running = context.read(name, Level.CHANNEL)
            context.write(name, running + divide(value - running, numbers.RUNNING_DIVISOR))


def _running_statistics(context: Context, layer: Layer, exponent: Value) -> tuple[Value, Value]:
    mean, variance = (context.read(name, Level.CHANNEL) for name in statistics_names(layer))
    mean = round_wide(mean, numbers.MEAN_EXPONENT - exponent)
    variance = round_wide(variance, numbers.VARIANCE_EXPONENT - exponent * 2)
    return saturate(mean, numbers.MEAN_LIMIT), saturate(variance, numbers.VARIANCE_LIMIT)


def _reciprocal(variance: Value, limit: int, exponent: Value) -> Value:
    epsilon = constant(1, 64) << maximum(exponent * 2 - numbers.EPSILON_EXPONENT, 0)
    largest = limit + (1 << 2 * numbers.NORM_INPUT_EXPONENT - numbers.EPSILON_EXPONENT)
    bits = (largest.bit_length() + 1) // 2 + ROOT_BITS
    root = arithmetic.square_root(variance + epsilon << 2 * ROOT_BITS, bits)
    return (constant(1 << RECIPROCAL_BITS + ROOT_BITS, 64) // root).cast(32)


def _centre_gradient(context: Context, g: Tensor, x8: Tensor, count: int) -> Value:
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
