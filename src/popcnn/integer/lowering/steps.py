"""The programs of a training step and of an evaluation."""

from __future__ import annotations

import functools
from dataclasses import replace

from popcnn.integer import layers
from popcnn.integer.layers import Layer
from popcnn.integer.lowering import arithmetic, normalising, pools, products
from popcnn.integer.lowering.context import Context
from popcnn.integer.lowering.images import DataSet, read_images
from popcnn.integer.lowering.loss import cross_entropy
from popcnn.integer.lowering.tensors import Backward, Tensor
from popcnn.integer.numbers import ADD_BITS, ADD_LIMIT
from popcnn.integer.program.assembly import Program, assemble
from popcnn.integer.program.kernel import Level
from popcnn.integer.program.values import PIXEL, Buffer, Value, clamp, if_less, maximum, minimum
from popcnn.integer.wiring import Role, Site


def training_program(context: Context, data: DataSet) -> Program:
    network, wiring = _Forward(context, read_images(context, data.pixels, data)), context.wiring
    label = data.classes.gather(data.chosen(context, PIXEL))
    arriving = {wiring.logits: [cross_entropy(context, network.logits, label)]}
    for layer in filter(wiring.learning.__contains__, reversed(wiring.layers)):
        g = functools.reduce(functools.partial(_add, context), arriving.pop(layer))
        if wiring.rounds_gradient(layer):
            g = context.round(Site(layer, Role.GRADIENT), g, stochastic=True)
        passed = network.backward[layer](g)
        for source in layer.inputs:
            arriving.setdefault(source, []).append(passed)
    with context.apart():
        context.write("step", context.step + 1)
    return assemble(context)


def evaluation_program(
    context: Context, pixels: Buffer, logits: Buffer, exponent: Buffer
) -> Program:
    result = _Forward(context, read_images(context, pixels, None)).logits
    context.store(logits, result.value, Level.ELEMENT, result.domain)
    context.store(exponent, result.exponent, Level.SCALAR, None)
    return assemble(context)


class _Forward:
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
                return products.convolve(context, layer, self._rounded[layer.source])
            case layers.Scale():
                return normalising.scale(context, layer, self._rounded[layer.source])
            case layers.BatchNorm():
                return normalising.batch_norm(context, layer, x, lambda: self._rounded[layer])
            case layers.Relu():
                return _relu(context, x)
            case layers.MaxPool():
                return pools.max_pool(context, layer, x)
            case layers.MeanPool():
                return pools.mean_pool(context, layer, x)
        total = _add(context, x, self._outputs[layer.inputs[1]], Site(layer, Role.SUM))
        # Two layers will read its gradient.
        return total, lambda g: replace(g, value=context.keep(g.value, g.domain))


def _relu(context: Context, x: Tensor) -> tuple[Tensor, Backward]:
    mask = context.keep(if_less(0, x.value, -1, 0), x.domain, "int8")
    y = replace(x.map(lambda value: maximum(value, 0), x.exponent, x.bound), is_unsigned=True)
    return y, lambda g: Tensor(g.value & mask, g.exponent, g.bound, g.domain)


def _add(context: Context, a: Tensor, b: Tensor, site: Site | None = None) -> Tensor:
    """A site records the exponent, for evaluation."""
    if site and not context.trains:
        exponent, bound = context.read(site.name("exponent")), 2 * ADD_LIMIT
    else:
        room = (x.exponent + ADD_BITS - x.peak(context).bit_length() for x in (a, b))
        exponent = functools.reduce(minimum, room, maximum(a.exponent, b.exponent))
        bound = 2 << ADD_BITS

    def aligned(x: Tensor) -> Value:
        k = x.exponent - exponent
        rounded = arithmetic.shift_nearest(x.value, k, x.bound)
        if context.trains:
            return rounded.cast(32) << clamp(-k, 0, ADD_BITS)
        return arithmetic.shift_left_saturating(rounded, k, ADD_LIMIT)

    total = context.keep(aligned(a) + aligned(b), a.domain)
    if context.trains:
        name = site and site.name("exponent")
        exponent = context.write(name, exponent) if name else context.keep(exponent, a.domain)
    return Tensor(total, exponent, bound, a.domain)
