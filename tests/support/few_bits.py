"""Small graphs with weights and activations of a few bits. Back ends match them exactly."""

import functools
import itertools

import numpy as np

from popcnn.graph import arguments
from popcnn.graph import operations as ops
from popcnn.graph.tensor import BINARY, INT8, TERNARY, Format
from popcnn.graph.weights import Weights
from tests.support.cases import Case
from tests.support.number_cases import NumberSketch

WEIGHTS = {
    "1": BINARY,
    "t": TERNARY,
    "2": Format(-2, 1),
    "2odd": Format(-3, 3, 2),
    "3": Format(-4, 3),
    "4": Format(-8, 7),
    "8": INT8,
}
# The highest level and the zero point.
ACTIVATIONS = {
    "1": (1, 0),
    "t": (2, 1),
    "2": (3, 0),
    "2signed": (3, 2),
    "3": (7, 0),
    "3signed": (7, 4),
    "4": (15, 0),
    "4signed": (15, 8),
    "8": (255, 0),
}


class FewBitSketch(NumberSketch):
    """All its layers have one pair of widths, unless a call names another."""

    def __init__(self, weights, activations, seed=0):
        super().__init__(seed)
        self.weights, (self.high, self.zero) = WEIGHTS[weights], ACTIVATIONS[activations]

    def levels(self, x):
        """From floats of about unit size."""
        return self.raw(ops.Quantize((self.high + 1) / 3, self.zero, self.high), x)

    def sums(self, x, channels, size=3, groups=1, format=None, values=None, **window):
        """A convolution, or with no `size` a dense layer."""
        format, source = format or self.weights, self._types[x.name]
        taps = np.broadcast_to(size, 2) if size else source.extent
        shape = (channels, *map(int, taps), source.channels // groups)
        if values is None:
            values = format.low + format.step * self.random.integers(0, format.count, shape)
        window = {"stride": 1, "padding": [n // 2 for n in shape[1:3]], "dilation": 1} | window
        conv = ops.Conv(
            Weights.packed(np.broadcast_to(values, shape), format),
            arguments.window(size, *window.values()) if size else None,
            groups,
            zero=self.zero if source.format.is_unsigned else 0,
        )
        return self.raw(conv, x)

    def scaled(self, sums):
        """By factors of both signs, to about unit size."""
        size = self._types[sums.name].bound ** 0.5 * self.high**0.5
        scales = self.random.choice([-1, 1, 1, 1], sums.shape[0]) / size
        return self.affine(sums, scales, self.random.normal(size=sums.shape[0]) / 2)

    def layer(self, x, channels, size=3, **options):
        return self.levels(self.scaled(self.sums(x, channels, size, **options)))


def mixed_layers(weights, activations):
    """Odd shapes, a pool, a shortcut, a stride, a 1x1 layer and a dense one."""
    b = FewBitSketch(weights, activations)
    x = b.max_pool(b.layer(b.levels(b.input((37, 10, 13))), 70), 2, ceil_mode=True)
    sums = b.sums(x, 64)
    shortcut = b.scaled(sums)
    x = b.levels(b.add(b.scaled(b.sums(b.levels(shortcut), 64)), shortcut))
    x = b.layer(b.layer(x, 130, stride=2), 33, 1)
    return Case(b.build(b.sums(x, 10, None), sums, x))


def extreme_sums(weights, activations, channels=520):
    """Every input at one end of its range meets every weight at one end of its own."""
    b = FewBitSketch(weights, activations)
    x = b.input((channels, 3, 4))
    ends = np.resize([b.weights.low, b.weights.high], 64)[:, None, None, None]
    flat = (b.affine(x, np.zeros(channels), np.full(channels, level)) for level in (-9.0, 9.0))
    return Case(b.build(*(b.sums(b.levels(each), 64, values=ends) for each in flat)))


def other_inputs(weights):
    """The weights on bits and on floats, and counted thresholds."""
    b = FewBitSketch(weights, "2")
    x = b.input((21, 6, 7))
    sums = b.sums(b.sign(x), 50)
    thresholds = np.sort(b.random.integers(-20, 20, (3, 50)), axis=0).astype(np.float32)
    counts = b.raw(ops.Quantize(1.0, 0, 3), b.raw(ops.MultiThreshold(thresholds), sums))
    whole = b.raw(ops.Activation("round"), x)
    return Case(b.build(b.sums(counts, 9), b.sums(whole, 9, 1)))


FEW_BIT_CASES = {
    **{
        f"{make.__name__}-w{weights}-a{activations}": functools.partial(make, weights, activations)
        for make in (mixed_layers, extreme_sums)
        for weights, activations in itertools.product(WEIGHTS, ACTIVATIONS)
    },
    **{f"other_inputs-w{weights}": functools.partial(other_inputs, weights) for weights in WEIGHTS},
}
