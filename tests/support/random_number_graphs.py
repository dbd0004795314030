"""Seeded graphs of float32 or int8 products, pools, glue and heads, in any order.

Odd seeds give int8 graphs, which back ends must match to the bit. Even seeds give float32 graphs.
`check_number_graph(engine, case, inputs)` makes the comparison that suits.
"""

import contextlib
import math

import numpy as np

import popcnn
from popcnn.graph import operations as ops
from tests.support.cases import Case
from tests.support.compare import assert_close_to_reference, assert_matches_reference
from tests.support.number_cases import NumberSketch

_CHANNELS = (1, 3, 4, 8, 13, 24, 32, 42, 72, 136)
_MOST_VALUES = 40_000
# Errors grow through up to a dozen layers, and one may have a single value, itself near 0.
_TOLERANCE = 5e-5


def random_number_graph(seed):
    return Case((_ByteGrower if seed % 2 else _FloatGrower)(seed).grow(), seed)


def check_number_graph(engine, case, inputs):
    if case.seed % 2:
        assert_matches_reference(engine, case.model, inputs)
    else:
        assert_close_to_reference(engine, case.model, inputs, _TOLERANCE)


class _Grower:
    def __init__(self, seed):
        self.b = NumberSketch(seed)
        self.random = self.b.random
        self.input = self.b.input((self.pick((1, 3, 3, 8)), *self.random.integers(3, 26, 2)))
        self.tensors = [self.start()]

    def grow(self):
        wanted = self.random.integers(5, 11)
        while len(self.tensors) < wanted:
            x = self.tensors[-1] if self.random.random() < 0.75 else self.pick(self.tensors)
            with contextlib.suppress(popcnn.ModelError):  # the shapes do not suit this step
                y = self.pick(self.steps())(x)
                if math.prod(y.shape) <= _MOST_VALUES:
                    self.tensors.append(y)
        outputs = [self.head(self.tensors[-1]), self.pick(self.tensors[1:-1])]
        model, channels = self.b.build(*outputs[: self.pick((1, 2))]), self.input.shape[0]
        return model.with_preprocessing(mean=self.random.integers(100, 150, channels), scale=1 / 64)

    def steps(self):
        glue = [self.join, self.slice, self.upsample, self.transpose]
        return [*[self.product] * 6, self.shortcut, self.max_pool, self.max_pool, *glue]

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def filters(self, x):
        """A number of filters, their size, and the other options of a convolution."""
        depth = x.shape[0]
        divisor = self.pick([n for n in range(1, depth + 1) if depth % n == 0])
        groups = self.pick((1, 1, 1, depth, depth, divisor))
        channels = max(self.pick(_CHANNELS) // groups, 1) * groups
        size, dilation = self.pick((1, 1, 2, 3, 3, 3, 5, 6)), self.pick((1, 1, 1, 1, 2, (1, 3)))
        padding = self.pick((size // 2, size // 2, 0, self.random.integers(0, 4, 4).tolist()))
        options = {"stride": self.pick((1, 1, 1, 2, (3, 2))), "padding": padding}
        channels = depth if groups == depth > 1 and self.random.random() < 0.8 else channels
        return channels, size, options | {"groups": groups, "dilation": dilation}

    def window(self):
        size = self.pick((2, 2, 3, (2, 3)))
        return size, self.pick(({}, {"padding": (0, 0, 1, 1)}, {"stride": 1, "padding": 1}))

    def max_pool(self, x):
        size, options = self.window()
        return self.b.max_pool(x, size, **options)

    def join(self, x):
        fitting = [y for y in self.tensors if y.shape[1:] == x.shape[1:]]
        return self.b.raw(ops.Concatenate(), self.pick(fitting), x, self.pick(fitting))

    def slice(self, x):
        start, stop = sorted(self.random.choice(x.shape[0] + 1, 2, replace=False).tolist())
        return self.b.raw(ops.Slice(start, stop), x)

    def upsample(self, x):
        return self.b.raw(ops.Upsample(self.pick(((2, 2), (1, 3)))), x)

    def transpose(self, x):
        order = self.random.permutation(3).tolist()
        shape = [x.shape[axis] for axis in order]
        return self.b.raw(ops.Rearrange.transposing(x.shape, order, shape), x)


class _FloatGrower(_Grower):
    def start(self):
        return self.input

    def steps(self):
        return [*super().steps(), self.mean_pool, self.gate, self.arithmetic, self.resample]

    def product(self, x):
        channels, size, options = self.filters(x)
        b, slopes = self.b, self.random.normal(size=channels)
        activations = [b.relu, b.leaky_relu, b.sigmoid, b.tanh, b.swish, b.mish, lambda y: y]
        activations += [lambda y: b.leaky_relu(y, slopes), lambda y: b.clip(y, -1, 2)]
        activations += [lambda y: b.raw(ops.Activation(self.pick(("softplus", "erf", "abs"))), y)]
        return self.pick(activations)(b.floats(x, channels, size, **options))

    def shortcut(self, x):
        return self.b.add(self.b.floats(x, x.shape[0] + self.pick((0, 0, 5)), self.pick((1, 3))), x)

    def mean_pool(self, x):
        size, options = self.window()
        return self.b.mean_pool(x, size, count_padding=self.pick((False, True)), **options)

    def gate(self, x):
        return self.b.multiply(x, self.b.sigmoid(self.b.scores(self.b.global_pool(x), x.shape[0])))

    def arithmetic(self, x):
        """Only continuous functions, since the operands differ from the reference's by rounding."""
        b, function = self.b, self.pick(("add", "subtract", "multiply", "minimum", "maximum"))
        values = self.random.normal(size=x.shape[0]).astype(np.float32)
        y = b.raw(ops.WithConstant(function, values, self.pick((False, True))), x)
        other = self.pick([t for t in self.tensors if t.shape == x.shape] + [b.global_pool(x)])
        return b.raw(ops.Combine(self.pick(("subtract", "minimum", "maximum"))), y, other)

    def resample(self, x):
        axis = self.pick((0, 1, 2))
        if self.random.random() < 0.2:
            return self.b.raw(ops.TopK(int(self.random.integers(x.shape[0])) + 1), x)
        shape = (self.random.integers(2 * x.shape[axis]) + 1, self.pick((1, 2, 6)))
        positions = self.random.integers(self.pick((-1, 0)), x.shape[axis], shape, np.int32)
        weights = self.pick((None, self.random.random(shape, np.float32)))
        return self.b.raw(ops.Resample(axis, positions, weights, 0.5), x)

    def head(self, x):
        b, anchors = self.b, self.random.uniform(0.1, 0.9, (self.pick((1, 3)), 2))
        if self.pick((False, True)):
            return b.softmax(self.pick((x, b.scores(x, self.pick(_CHANNELS)))))
        raw = b.floats(x, len(anchors) * self.pick((6, 13, 25)), 1)
        scores, squared = self.pick(("sigmoid", "softmax", "linear")), self.pick((False, True))
        boxes = b.decode_boxes(raw, anchors, class_scores=scores, scale_xy=1.1, squared=squared)
        return self.pick((boxes, b.concatenate(boxes, b.slice(boxes, 0, 1))))


class _ByteGrower(_Grower):
    def start(self):
        return self.b.quantize(self.input)

    def steps(self):
        return [*super().steps(), self.signs, self.comparison]

    def signs(self, x):
        b, (channels, size, options) = self.b, self.filters(x)
        weights = self.random.normal(size=(channels, x.shape[0] // options["groups"], size, size))
        pad_value = self.pick((-1, 0, 1))
        sums = b.binary_conv(b.sign(self.widened(x)), weights, pad_value=pad_value, **options)
        return b.quantize(b.scaled(sums))

    def comparison(self, x):
        b, floats = self.b, self.widened(x)
        curve = b.raw(ops.Activation(self.pick(("floor", "ceil", "round", "sign", "sqrt"))), floats)
        truth = b.raw(ops.Combine(self.pick(("less", "less_equal", "equal"))), floats, curve)
        return b.quantize(b.raw(ops.Select(), truth, floats, curve))

    def widened(self, x):
        channels = x.shape[0]
        return self.b.raw(
            ops.Normalize(np.full(channels, 100, "f"), np.full(channels, 0.02, "f")), x
        )

    def product(self, x):
        channels, size, options = self.filters(x)
        zero = self.pick((0, 100, 100, 128, 255))
        return self.b.requantized(x, channels, size, zero=zero, **options)

    def shortcut(self, x):
        b, channels, floats = self.b, x.shape[0], self.widened(x)
        total = b.add(b.scaled(b.sums(x, channels, self.pick((1, 3)))), floats)
        return b.quantize(b.relu(total), zero=self.pick((0, 7)))

    def head(self, x):
        is_short = math.prod(x.shape) < 20_000  # or its sums could pass the limit
        sums = self.b.sums(x, self.pick(_CHANNELS), self.pick((None, 1)) if is_short else 1)
        return self.pick((sums, self.b.sign(sums), self.b.scaled(sums)))
