"""Chains of operators that meet each other's views in every order, against ONNX Runtime."""

import math

import numpy as np
import pytest

from popcnn.runtime.model import network_of
from tests.formats.onnx.graphs import Sketch, assert_as_runtime, runtime_outputs

_BATCH = 3


class Chain:
    """Each step leaves the first axis alone. Its name says what it adds to the tensor `x`."""

    def __init__(self, seed, batch):
        self.s = Sketch(opset=22, seed=seed)
        self.random = self.s.random
        shape = self.random.choice([1, 2, 3, 4, 6], self.random.integers(1, 5)).tolist()
        self.data = self.s.normal(_BATCH if batch == "N" else batch, *shape)
        self.x, self.shape = self.s.input(batch, *shape), shape
        self.earlier = []

    def grow(self):
        steps = [name for name in vars(Chain) if name.startswith("add_")]
        self.earlier.append((self.x, self.shape))
        self.x = getattr(self, self.random.choice(steps))() or self.x
        self.shape = list(runtime_outputs(self.s.model(self.s.Abs(self.x)), self.data)[0].shape[1:])

    def axis(self):
        return self.number(1, len(self.shape))

    def number(self, low, high):
        return int(self.random.integers(low, high + 1))

    def one_of(self, *choices):
        return choices[self.number(0, len(choices) - 1)]

    def broadcastable(self):
        shape = [self.one_of(1, 1, length) for length in self.shape]
        return self.s.normal(*shape[self.number(0, len(shape)) :])

    def add_transpose(self):
        return self.s.Transpose(self.x, perm=[0, *self.random.permutation(len(self.shape)) + 1])

    def add_reshape(self):
        size, shape = math.prod(self.shape), []
        for _ in range(self.number(0, 3)):
            shape.append(self.one_of(*(n for n in range(1, 13) if size % n == 0)))
            size //= shape[-1]
        return self.s.Reshape(self.x, [0, *shape, size])

    def add_trip_through_the_batch(self):
        order = self.random.permutation(len(self.shape) + 1)
        away = self.s.Mul(self.s.Relu(self.s.Transpose(self.x, perm=order)), 1.5)
        return self.s.Transpose(away, perm=np.argsort(order))

    def add_slice(self):
        axis, step = self.axis(), self.one_of(1, 1, 2, -1, -2)
        start = self.number(0, self.shape[axis - 1] - 1)
        end = self.number(start + 1, 9 + start) if step > 0 else -99
        return self.s.Slice(self.x, [start], [end], [axis], [step])

    def add_gather(self):
        axis = self.axis()
        indices = self.random.integers(-1, self.shape[axis - 1], self.number(1, 4))
        return self.s.Gather(self.x, indices, axis=axis)

    def add_tile(self):
        return self.s.Tile(self.x, [1, *(self.one_of(1, 1, 2) for _ in self.shape)])

    def add_expand(self):
        return self.s.Expand(self.x, [3 if length == 1 else 1 for length in self.shape])

    def add_pad(self):
        pads = [self.number(0, 2), self.number(0, 2)]
        return self.s.Pad(self.x, pads, 0.5, [self.axis()], mode=self.one_of("constant", "edge"))

    def add_constant(self):
        pair = (self.x, self.broadcastable())[:: self.one_of(1, -1)]
        return getattr(self.s, self.one_of("Add", "Sub", "Mul", "Max", "Min"))(*pair)

    def add_prelu(self):
        return self.s.PRelu(self.x, self.broadcastable())

    def add_activation(self):
        return getattr(self.s, self.one_of("Tanh", "Elu", "HardSwish", "Neg"))(self.x)

    def add_where(self):
        truth = self.s.Greater(self.x, self.broadcastable())
        return self.s.Where(truth, *(self.x, self.broadcastable())[:: self.one_of(1, -1)])

    def add_shortcut(self):
        alike = [x for x, shape in self.earlier if math.prod(shape) == math.prod(self.shape)]
        other = self.s.Reshape(self.one_of(*alike), [0, *self.shape])
        return getattr(self.s, self.one_of("Add", "Sub", "Mul"))(self.x, other)

    def add_reduction(self):
        axes = sorted({self.axis() for _ in range(self.number(1, 3))})
        kind = self.one_of("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2")
        return getattr(self.s, kind)(self.x, axes)

    def add_gate(self):
        pair = (self.x, self.add_reduction())[:: self.one_of(1, -1)]
        return getattr(self.s, self.one_of("Add", "Sub", "Mul"))(*pair)

    def add_concatenation(self):
        axis = self.axis()
        first = self.s.Slice(self.s.Tanh(self.x), [0], [2], [axis])
        return self.s.Concat(*(first, self.x)[:: self.one_of(1, -1)], axis=axis)

    def add_softmax(self):
        return getattr(self.s, self.one_of("Softmax", "LogSoftmax"))(self.x, axis=self.axis())

    def add_top(self):
        axis = self.axis()
        return self.s.TopK(self.x, [self.number(1, self.shape[axis - 1])], axis=axis, outputs=2)[0]

    def add_resize(self):
        scales = [1] * (len(self.shape) + 1)
        scales[self.axis()] = self.one_of(2, 1.5, 3)
        return self.s.Resize(self.x, "", np.float32(scales))

    def add_matmul(self):
        return self.s.MatMul(self.x, self.s.normal(self.shape[-1], self.number(1, 4)))

    def add_matmul_from_the_left(self):
        if len(self.shape) == 1:
            return None
        last = len(self.shape)
        own = self.s.Transpose(self.x, perm=[*range(last - 1), last, last - 1])
        return self.s.MatMul(self.one_of(own, self.s.normal(2, self.shape[-2])), self.x)

    def windows(self):
        rank = len(self.shape) - 1
        sizes = [self.number(1, min(length, 3)) for length in self.shape[1:]]
        pads = [self.number(0, size - 1) for size in sizes * 2]
        strides = [self.number(1, 3) for _ in range(rank)]
        return {"kernel_shape": sizes, "pads": pads, "strides": strides}

    def add_convolution(self):
        if len(self.shape) == 1:
            return None
        window, groups = self.windows(), self.one_of(1, self.shape[0])
        weights = self.s.normal(2 * groups, self.shape[0] // groups, *window["kernel_shape"])
        return self.s.Conv(self.x, weights, self.s.normal(2 * groups), group=groups, **window)

    def add_transposed_convolution(self):
        if len(self.shape) == 1:
            return None
        window, groups = self.windows(), self.one_of(1, self.shape[0])
        window["dilations"] = [self.number(1, 2) for _ in window["strides"]]
        window["pads"] = [pad // 2 for pad in window["pads"]]
        window["output_padding"] = [self.number(0, stride - 1) for stride in window["strides"]]
        weights = self.s.normal(self.shape[0], 2, *window["kernel_shape"])
        bias = self.s.normal(2 * groups)
        return self.s.ConvTranspose(self.x, weights, bias, group=groups, **window)

    def add_pool(self):
        if len(self.shape) == 1:
            return None
        window = self.windows() | {"ceil_mode": self.number(0, 1)}
        if self.number(0, 1):
            return self.s.MaxPool(self.x, **window)
        return self.s.AveragePool(self.x, count_include_pad=self.number(0, 1), **window)


def check_chain(seed, device):
    batch = ("N", 1, 2)[seed % 3]
    chain = Chain(seed, batch)
    while len(chain.earlier) < 8 and math.prod(chain.shape) < 2000:
        chain.grow()
    proto = chain.s.model(chain.s.Identity(chain.x))
    model = assert_as_runtime(proto, chain.data, device=device, tolerance=1e-4)
    assert network_of(model).interface is None, "the first axis is a batch"


@pytest.mark.parametrize("first", range(0, 120, 60))
def test_on_the_reference(first):
    for seed in range(first, first + 60):
        check_chain(seed, "reference")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(6))
def test_compiled(seed, device):
    check_chain(seed, device)
