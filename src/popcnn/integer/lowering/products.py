"""Convolutions and dense layers."""

from __future__ import annotations

from dataclasses import replace

from popcnn.integer.layers import Conv, Dense
from popcnn.integer.lowering.context import Context
from popcnn.integer.lowering.parameters import Parameter
from popcnn.integer.lowering.stored import filter_shape
from popcnn.integer.lowering.tensors import Backward, Tensor
from popcnn.integer.numbers import INT8
from popcnn.integer.program.kernel import Direction, Level, Product, padded
from popcnn.integer.program.recorder import Domain
from popcnn.integer.program.values import CHANNEL, PIXEL, Buffer
from popcnn.integer.wiring import Role, Site, gradient_bound


def convolve(context: Context, layer: Conv, x8: Tensor) -> tuple[Tensor, Backward]:
    weights = Parameter(context, Site(layer, Role.WEIGHT))
    bias = Parameter(context, Site(layer, Role.BIAS)) if isinstance(layer, Dense) else None
    w8, domain = weights.rounded(), context.domain_of(layer)
    inputs, filters = (context.buffer_of(x.value, x.domain) for x in (x8, w8))
    product = _product(context, layer, x8.is_unsigned)
    sums = context.multiply(product, inputs, filters, domain)
    y = Tensor(sums, x8.exponent + w8.exponent, layer.fan_in * INT8**2, domain)

    def backward(g8: Tensor) -> Tensor:
        gradients = context.buffer_of(g8.value, domain)
        if bias:
            bias.update(context.sum(g8.value, domain, Level.CHANNEL, INT8), g8.exponent)
        for_weights = replace(product, direction=Direction.WEIGHTS)
        total = context.multiply_for_weights(for_weights, gradients, inputs, weights.domain)
        weights.update(total, g8.exponent + x8.exponent)
        height, width = product.input_size
        passed = context.multiply(
            replace(product, direction=Direction.BACKWARD),
            gradients,
            _transposed(context, filters, product),
            context.domain(height * width, product.in_channels),
        )
        return Tensor(passed, g8.exponent + w8.exponent, gradient_bound(layer, INT8), x8.domain)

    return bias.add_to(y) if bias else y, backward


def _product(context: Context, layer: Conv, input_is_unsigned: bool) -> Product:
    """A dense layer reads its input as one pixel, with the padding of each position in it."""
    window, source, one = layer.window, layer.source, (1, 1)
    geometry = source.extent, layer.extent, window.size, window.stride, window.pad_before
    _, taps, channels = filter_shape(layer, context.wiring)
    if isinstance(layer, Dense):
        geometry, channels = (one, one, one, one, (0, 0)), (taps - 1) * padded(channels) + channels
    counts = channels, layer.channels
    return Product(Direction.FORWARD, context.share.count, *geometry, *counts, input_is_unsigned)


def _transposed(context: Context, filters: Buffer, product: Product) -> Buffer:
    taps, channels = product.window[0] * product.window[1], padded(product.in_channels)
    element = filters.gather(PIXEL % taps * channels + PIXEL // taps + CHANNEL * (taps * channels))
    domain = Domain(channels * taps, product.out_channels)
    with context.apart():
        return context.buffer_of(context.keep(element, domain, "int8"), domain)
