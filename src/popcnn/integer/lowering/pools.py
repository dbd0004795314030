"""Pools. Both directions gather, so that no two pixels write to one place."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator

from popcnn.graph.window import Pair, Window
from popcnn.integer.layers import Windowed
from popcnn.integer.lowering.arithmetic import divide, width
from popcnn.integer.lowering.context import Context
from popcnn.integer.lowering.tensors import Backward, Tensor
from popcnn.integer.network import MAX_POOL_TAPS
from popcnn.integer.numbers import GUARD_BITS, INT32
from popcnn.integer.program.values import PIXEL, Value, clamp, constant, if_less, maximum, minimum
from popcnn.integer.wiring import gradient_bound


def max_pool(context: Context, layer: Windowed, x: Tensor) -> tuple[Tensor, Backward]:
    source, domain = context.buffer_of(x.value, x.domain), context.domain_of(layer)
    best, winner = constant(-INT32 - 1), constant(0)
    for tap, (pixel, inside) in enumerate(_taps(layer.window, layer.source.extent)):
        value = if_less(0, inside, source.load_pixel(pixel), -INT32 - 1)
        best, winner = maximum(best, value), if_less(best, value, tap, winner)
    best = context.keep(best, domain)
    winners = context.buffer_of(context.keep(winner, domain, "int8"), domain)

    def backward(g: Tensor) -> Tensor:
        bound, gradients = gradient_bound(layer, g.bound), context.buffer_of(g.value, domain)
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
        source = context.buffer_of(total, context.domain(extent[0] * extent[1], layer.channels))
        values = (source.load_pixel(pixel) for pixel, _ in _taps(part, extent))
        total, extent = _sum(values, x.bound * window.taps), part.output_extent(extent)
    mean = context.keep(divide(total, window.taps).cast(32), domain)

    def backward(g: Tensor) -> Tensor:
        bound = gradient_bound(layer, g.bound)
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
    is_padded = any(window.pad_before + window.pad_after)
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
