"""A batch's images and classes, from the data set on the device."""

from __future__ import annotations

import math
from dataclasses import dataclass

from popcnn.integer import draws
from popcnn.integer.feed import CROP_DRAWS
from popcnn.integer.lowering.context import Context, mix
from popcnn.integer.lowering.pools import split_pixel
from popcnn.integer.lowering.stored import reads_flat_input
from popcnn.integer.lowering.tensors import Tensor
from popcnn.integer.numbers import INT8, PIXEL_EXPONENT, PIXEL_MEAN
from popcnn.integer.program import values
from popcnn.integer.program.values import CHANNEL, PIXEL, Buffer, Value, if_less, maximum, minimum
from popcnn.integer.wiring import Role, Site


@dataclass(frozen=True)
class DataSet:
    pixels: Buffer
    classes: Buffer
    order: Buffer

    def chosen(self, context: Context, image: Value) -> Value:
        """The index of one of this worker's images."""
        batch = context.recipe.batch
        position = context.step % values.setting(self.order.count // batch) * batch
        return self.order.gather(position + context.share.first + image)


def read_images(context: Context, pixels: Buffer, data: DataSet | None) -> Tensor:
    """Without a data set, they are taken in order and as they are."""
    layer = context.wiring.input
    _, width, channels = layer.shape
    size, is_flat = math.prod(layer.shape), reads_flat_input(layer, context.wiring)
    if is_flat:
        position = minimum(CHANNEL, size - 1) // channels
        image, row, column = PIXEL, position // width, position % width
    else:
        image, row, column = split_pixel(layer.extent)
    if data:
        row, column = _moved(context, image, row, column)
        image = data.chosen(context, image)
    start = image.times_wide(values.constant(size)) + (row * width + column) * channels
    if is_flat:
        value = if_less(CHANNEL, size, pixels.gather(start + CHANNEL % channels), PIXEL_MEAN)
    else:
        value = values.constant(PIXEL_MEAN)
        for channel in reversed(range(channels)):
            value = if_less(channel, CHANNEL, value, pixels.gather(start + channel))
    domain = context.domain(1, size) if is_flat else context.domain_of(layer)
    centred = context.keep(maximum(value - PIXEL_MEAN, -INT8), domain, "int8")
    return Tensor(centred, values.constant(PIXEL_EXPONENT), INT8, domain)


def _moved(context: Context, image: Value, row: Value, column: Value) -> tuple[Value, Value]:
    layer, recipe = context.wiring.input, context.recipe
    key, first = context.key(Site(layer, Role.CROP)), (image + context.share.first) * CROP_DRAWS
    *moves, flip = (mix(key + (first + i) * draws.GOLDEN) for i in range(CROP_DRAWS))
    row, column = (
        values.clamp(
            at + (move.shift_unsigned(16) * (2 * recipe.shift + 1) >> 16) - recipe.shift, 0, end - 1
        )
        for at, move, end in zip((row, column), moves, layer.extent, strict=True)
    )
    return row, if_less(flip, 0, layer.extent[1] - 1 - column, column) if recipe.flip else column
