"""Seeded graphs of the builder's layers in any order, beyond what SBNN can state."""

import numpy as np

import popcnn
from popcnn.graph.tensor import BINARY
from tests.support.cases import Case
from tests.support.random_networks import levels_among

_CHANNELS = (1, 3, 8, 17, 33, 48, 64, 70, 128)
_SCALES = (-2, -1, -0.5, 0, 0.5, 1, 1, 2)


def random_graph(seed):
    return _Grower(seed).grow()


class _Grower:
    """Keeps float sums exact in any order: only inputs and small integers enter a product."""

    def __init__(self, seed):
        self.seed, self.random = seed, np.random.default_rng(seed)
        self.builder = popcnn.Builder()
        extent = self.random.integers(5, 18, 2).tolist()
        count = self.pick((1, 1, 1, 2))
        self.inputs = [self.builder.input((self.pick((1, 3, 4)), *extent)) for _ in range(count)]
        self.preprocessing = None
        if count == 1:
            channels = self.inputs[0].shape[0]
            self.preprocessing = {
                "mean": self.random.integers(100, 150, self.pick((1, channels))),
                "scale": self.random.choice((1 / 32, 1 / 64, -1 / 64), self.pick((1, 1, channels))),
            }
        self.tensors = list(self.inputs)

    def grow(self):
        wanted = len(self.inputs) + self.random.integers(4, 14)
        while len(self.tensors) < wanted:
            x = self.tensors[-1] if self.random.random() < 0.8 else self.pick(self.tensors)
            steps = [self.product] * 4 + [self.pool]
            if self.format(x) != BINARY:
                steps = [self.sign] * 3 + [self.affine, self.add, self.pool, self.truncate]
                steps += [self.product] * (6 if x in self.inputs else 1)
            try:
                if (y := self.pick(steps)(x)) is not None:
                    self.tensors.append(y)
            except popcnn.ModelError:
                continue
        layers = self.tensors[len(self.inputs) :]
        others = [x for x in layers[:-1] if self.random.random() < 0.12]
        return self.case(layers[-1], *others)

    def product(self, x):
        channels = self.pick(_CHANNELS)
        dense = len(x.shape) == 1 or self.random.random() < 0.12
        size = x.shape[1:] if dense else self.random.choice((1, 2, 3, 3, 3, 5), 2).tolist()
        fan_in = x.shape[0] * int(np.prod(size))
        if self.format(x) != BINARY and x not in self.inputs:
            values = self.values(x)
            if (values * 256 % 1).any() or np.abs(values).max() * 256 * fan_in > 2**22:
                return None
        if dense:
            return self.builder.binary_dense(x, self.random.normal(size=(channels, fan_in)))
        weights = self.random.normal(size=(channels, x.shape[0], *size))
        padding = self.random.integers(0, size * 2).tolist()
        stride = self.random.choice((1, 1, 1, 2), 2).tolist()
        return self.builder.binary_conv(x, weights, stride=stride, padding=padding)

    def sign(self, x):
        levels = levels_among(self.values(x), self.random)
        if self.random.random() < 0.2:
            levels[self.random.integers(len(levels))] = self.pick((-np.inf, np.inf))
        return self.builder.sign(x, levels)

    def affine(self, x):
        scales = self.random.choice(_SCALES, x.shape[0])
        return self.builder.affine(x, scales, self.random.integers(-8, 9, x.shape[0]) / 4)

    def pool(self, x):
        size = self.pick((2, 2, 3, (1, 2), (3, 2)))
        stride = self.pick((None, None, None, 1, 2))
        return self.builder.max_pool(x, size, stride=stride, ceil_mode=self.pick((False, True)))

    def add(self, x):
        fitting = [y for y in self.tensors if y.shape[1:] == x.shape[1:]]
        other = self.pick([y for y in fitting if self.format(y) != BINARY])
        most = min(x.shape[0], other.shape[0])
        operands = self.pick(((x, other), (other, x)))
        return self.builder.add(*operands, channels=self.pick((most, most, -(-most // 2))))

    def truncate(self, x):
        return self.builder.truncate(x)

    def case(self, *outputs):
        model = self.builder.build(*outputs)
        if self.preprocessing:
            model = model.with_preprocessing(**self.preprocessing)
        return Case(model, self.seed)

    def values(self, x):
        if x in self.inputs:
            return np.zeros((1, *x.shape), np.float32)
        case = self.case(x)
        return case.model.compile("reference")(*case.floats(2))

    def format(self, x):
        return self.builder._types[x.name].format

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]
