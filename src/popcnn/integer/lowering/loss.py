"""Softmax cross-entropy."""

from __future__ import annotations

from popcnn.integer import numbers
from popcnn.integer.lowering.arithmetic import divide, round_wide
from popcnn.integer.lowering.context import Context
from popcnn.integer.lowering.tensors import Tensor
from popcnn.integer.numbers import INT32, SOFTMAX_EXPONENT
from popcnn.integer.program.kernel import Level, padded
from popcnn.integer.program.recorder import Domain
from popcnn.integer.program.values import CHANNEL, PIXEL, Value, constant, if_less, minimum

_ONE = 1 << SOFTMAX_EXPONENT


def cross_entropy(context: Context, logits: Tensor, label: Value) -> Tensor:
    """Returns the gradient, and adds the loss to the state's."""
    domain, classes = logits.domain, logits.domain.channels
    # Reductions run over pixels, so a sample's classes become pixels, and the samples channels.
    across = Domain(classes, domain.pixels)
    index = minimum(CHANNEL, domain.pixels - 1) * padded(classes) + PIXEL
    turned = context.buffer_of(logits.value, domain).gather(index).cast(64) + INT32
    tops = context.maximum(turned, across, Level.CHANNEL)
    powers = _power(_halvings(tops - turned, logits.exponent))
    totals = context.sum(powers, across, Level.CHANNEL, _ONE << 14)

    top, total = (context.buffer_of(x, across).gather(PIXEL) for x in (tops, totals))
    halvings = _halvings(abs(top - INT32 - logits.value), logits.exponent)
    probability = if_less(CHANNEL, classes, divide(_power(halvings) << 16, total).cast(32), 0)
    is_label = if_less(0, abs(CHANNEL - label), 0, 1)
    gradient = context.keep(probability - is_label * _ONE, domain)
    loss = context.sum((halvings + _log2(total)) * is_label, domain, Level.SCALAR, 2**23)
    with context.apart():
        context.write("loss", context.read("loss") + loss)
    return Tensor(gradient, constant(SOFTMAX_EXPONENT), _ONE, domain)


def _halvings(gap: Value, exponent: Value) -> Value:
    aligned = round_wide(gap, exponent - SOFTMAX_EXPONENT)
    return minimum(aligned, numbers.SOFTMAX_REACH) * numbers.LOG2_E >> 16


def _power(halvings: Value) -> Value:
    f, (a, b) = halvings & _ONE - 1, numbers.POWER_PARABOLA
    return _ONE - (f * (a - (f * b >> 16)) >> 16) << 14 >> (halvings >> 16)


def _log2(total: Value) -> Value:
    whole = total.bit_length() - 31
    f, (a, b) = (total >> whole + 14) - _ONE, numbers.LOG_CUBIC
    return f + whole * _ONE + ((f * (_ONE - f) >> 16) * (a - (f * b >> 16)) >> 16)
