"""The programs of a training step and of an evaluation: the images, the layers and the loss."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from popcnn.integer import draws, layers, numbers
from popcnn.integer.layers import Layer, Role, Site
from popcnn.integer.lowering import formulas
from popcnn.integer.lowering.arithmetic import Tensor, divide, mix, round_wide
from popcnn.integer.lowering.context import Context, reads_flat_input
from popcnn.integer.lowering.formulas import Backward, split_pixel
from popcnn.integer.numbers import INT8, INT32, PIXEL_EXPONENT, PIXEL_MEAN, SOFTMAX_EXPONENT
from popcnn.integer.program.fusion import Domain, Program, assemble
from popcnn.integer.program.kernel import Level, padded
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
from popcnn.integer.recipe import CROP_DRAWS

_ONE = 1 << SOFTMAX_EXPONENT


@dataclass(frozen=True)
class DataSet:
    """The training images on the device, with their classes and this epoch's order."""

    pixels: Buffer
    classes: Buffer
    order: Buffer

    def chosen(self, context: Context, image: Value) -> Value:
        """The index of one of this worker's images."""
        batch = context.recipe.batch
        position = context.step % setting(self.order.count // batch) * batch
        return self.order.gather(position + context.shard.first + image)


def training_program(context: Context, data: DataSet) -> Program:
    network, wiring = _Forward(context, _read_images(context, data.pixels, data)), context.wiring
    label = data.classes.gather(data.chosen(context, PIXEL))
    arriving = {wiring.logits: [_cross_entropy(context, network.logits, label)]}
    for layer in wiring.backward_order:
        g = functools.reduce(functools.partial(formulas.add, context), arriving.pop(layer))
        if wiring.rounds_gradient(layer):
            g = context.round(Site(layer, Role.GRADIENT), g, stochastic=True)
        passed = network.backward[layer](g)
        for source in layer.inputs:
            arriving.setdefault(source, []).append(passed)
    with context.separately():
        context.write("step", context.step + 1)
    return assemble(context)


def evaluation_program(
    context: Context, pixels: Buffer, logits: Buffer, exponent: Buffer
) -> Program:
    result = _Forward(context, _read_images(context, pixels, None)).logits
    context.store(logits, result.value, Level.ELEMENT, result.domain)
    context.store(exponent, result.exponent, Level.SCALAR, None)
    return assemble(context)


class _Forward:
    """Records the forward pass, and keeps each layer's backward function."""

    def __init__(self, context: Context, images: Tensor) -> None:
        self._context, wiring = context, context.wiring
        self._outputs, self._rounded = {wiring.input: images}, {wiring.input: images}
        self.backward: dict[Layer, Backward] = {}
        for layer in wiring.layers[1:]:
            output, self.backward[layer] = self._layer(layer)
            if wiring.rounds_output(layer):
                self._rounded[layer] = context.round(Site(layer, Role.OUTPUT), output)
            self._outputs[layer] = self._rounded[layer] if wiring.is_fork(layer) else output
        self.logits = self._outputs[wiring.logits]

    def _layer(self, layer: Layer) -> tuple[Tensor, Backward]:
        context, x = self._context, self._outputs[layer.source]
        match layer:
            case layers.Conv():
                return formulas.convolve(context, layer, self._rounded[layer.source])
            case layers.Scale():
                return formulas.scale(context, layer, self._rounded[layer.source])
            case layers.BatchNorm():
                return formulas.batch_norm(context, layer, x, lambda: self._rounded[layer])
            case layers.Relu():
                return formulas.relu(context, x)
            case layers.MaxPool():
                return formulas.max_pool(context, layer, x)
            case layers.MeanPool():
                return formulas.mean_pool(context, layer, x)
        total = formulas.add(context, x, self._outputs[layer.inputs[1]], Site(layer, Role.SUM))
        # Two layers will read its gradient.
        return total, lambda g: replace(g, value=context.keep(g.value, g.domain))


def _read_images(context: Context, pixels: Buffer, data: DataSet | None) -> Tensor:
    """As centred int8. Without a data set, they are taken in order and not augmented."""
    layer = context.wiring.input
    _, width, channels = layer.shape
    size, is_flat = math.prod(layer.shape), reads_flat_input(layer, context.wiring)
    if is_flat:
        position = minimum(CHANNEL, size - 1) // channels
        image, row, column = PIXEL, position // width, position % width
    else:
        image, row, column = split_pixel(layer.extent)
    if data:
        row, column = _augmented(context, image, row, column)
        image = data.chosen(context, image)
    start = image.times_wide(constant(size)) + (row * width + column) * channels
    if is_flat:
        value = if_less(CHANNEL, size, pixels.gather(start + CHANNEL % channels), PIXEL_MEAN)
    else:
        value = constant(PIXEL_MEAN)
        for channel in reversed(range(channels)):
            value = if_less(channel, CHANNEL, value, pixels.gather(start + channel))
    domain = context.domain(1, size) if is_flat else context.domain_of(layer)
    centred = context.keep(maximum(value - PIXEL_MEAN, -INT8), domain, "int8")
    return Tensor(centred, constant(PIXEL_EXPONENT), INT8, domain)


def _augmented(context: Context, image: Value, row: Value, column: Value) -> tuple[Value, Value]:
    """The row and column that a pixel comes from, in an image that is shifted and mirrored."""
    layer, recipe = context.wiring.input, context.recipe
    key, first = context.key(Site(layer, Role.CROP)), (image + context.shard.first) * CROP_DRAWS
    *moves, flip = (mix(key + (first + i) * draws.GOLDEN) for i in range(CROP_DRAWS))
    row, column = (
        clamp(
            at + (move.shift_unsigned(16) * (2 * recipe.shift + 1) >> 16) - recipe.shift, 0, end - 1
        )
        for at, move, end in zip((row, column), moves, layer.extent, strict=True)
    )
    return row, if_less(flip, 0, layer.extent[1] - 1 - column, column) if recipe.flip else column


def _cross_entropy(context: Context, logits: Tensor, label: Value) -> Tensor:
    """Returns the gradient, and adds the loss to the state's."""
    domain, classes = logits.domain, logits.domain.channels
    # Reductions run over pixels, so a sample's classes become pixels, and the samples channels.
    across = Domain(classes, domain.pixels)
    index = minimum(CHANNEL, domain.pixels - 1) * padded(classes) + PIXEL
    transposed = context.buffer_of(logits.value, domain).gather(index).cast(64) + INT32
    tops = context.maximum(transposed, across, Level.CHANNEL)
    powers = _power(_halvings(tops - transposed, logits.exponent))
    totals = context.sum(powers, across, Level.CHANNEL, _ONE << 14)

    top, total = (context.buffer_of(x, across).gather(PIXEL) for x in (tops, totals))
    halvings = _halvings(abs(top - INT32 - logits.value), logits.exponent)
    probability = if_less(CHANNEL, classes, divide(_power(halvings) << 16, total).cast(32), 0)
    is_label = if_less(0, abs(CHANNEL - label), 0, 1)
    gradient = context.keep(probability - is_label * _ONE, domain)
    loss = context.sum((halvings + _log2(total)) * is_label, domain, Level.SCALAR, 2**23)
    with context.separately():
        context.write("loss", context.read("loss") + loss)
    return Tensor(gradient, constant(SOFTMAX_EXPONENT), _ONE, domain)


def _halvings(gap: Value, exponent: Value) -> Value:
    """A logit's distance below the largest, times log2(e): how often its power is halved."""
    aligned = round_wide(gap, exponent - SOFTMAX_EXPONENT)
    return minimum(aligned, numbers.SOFTMAX_REACH) * numbers.LOG2_E >> 16


def _power(halvings: Value) -> Value:
    """2**-halvings, at the exponent 30."""
    f, (a, b) = halvings & _ONE - 1, numbers.POWER_PARABOLA
    return _ONE - (f * (a - (f * b >> 16)) >> 16) << 14 >> (halvings >> 16)


def _log2(total: Value) -> Value:
    """Of a number at the exponent 30, which is at least 1."""
    whole = total.bit_length() - 31
    f, (a, b) = (total >> whole + 14) - _ONE, numbers.LOG_CUBIC
    return f + whole * _ONE + ((f * (_ONE - f) >> 16) * (a - (f * b >> 16)) >> 16)
