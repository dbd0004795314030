"""Writes graphs of plain float arithmetic, as an importer does, and sees what becomes of them."""

import numpy as np

from popcnn.backends.reference import evaluate
from popcnn.graph import operations as ops
from popcnn.graph.graph import Graph, Node
from popcnn.graph.network import Network
from popcnn.graph.tensor import FLOAT32, TensorType
from popcnn.graph.weights import Weights
from popcnn.graph.window import Window
from popcnn.plan.fusion import make_plan
from popcnn.plan.summary import KernelChoice, summarize
from popcnn.runtime.model import Model
from popcnn.transforms.optimize import optimize
from popcnn.transforms.recognize import recognize
from tests.support import assert_close


class Plain:
    """Tensors are their names. The input is "x"."""

    def __init__(self, shape, seed=0):
        self.random = np.random.default_rng(seed)
        self.types = {"x": TensorType(FLOAT32, shape)}
        self.nodes = []

    def graph(self, *outputs):
        return Graph({"x": self.types["x"]}, tuple(self.nodes), outputs)

    def apply(self, operation, *operands):
        node = Node(f"{type(operation).__name__.lower()}{len(self.nodes)}", operation, operands)
        self.types[node.name] = node.infer(self.types)
        self.nodes.append(node)
        return node.name

    def each(self, x, values):
        return np.full(self.types[x].channels, values, np.float32)

    def uniform(self, x, low, high):
        return self.each(x, self.random.uniform(low, high, self.types[x].channels))

    def affine(self, x, scale=1, bias=0):
        return self.apply(ops.Affine(self.each(x, scale), self.each(x, bias)), x)

    def constant(self, function, x, values, first=False):
        return self.apply(ops.WithConstant(function, self.each(x, values), first), x)

    def at_least(self, x, level=0):
        return self.constant("less_equal", x, level, first=True)

    def above(self, x, level=0):
        return self.constant("less", x, level, first=True)

    def where(self, test, *branches):
        filled = (x if isinstance(x, str) else self.constant("second", test, x) for x in branches)
        return self.apply(ops.Select(), test, *filled)

    def activation(self, function, x):
        return self.apply(ops.Activation(function), x)

    def clip(self, x, low=-1.0, high=1.0):
        return self.apply(ops.Clip(low, high), x)

    def add(self, x, y):
        return self.apply(ops.Add(self.types[x].channels), x, y)

    def subtract(self, x, y):
        return self.apply(ops.Combine("subtract"), x, y)

    def sign(self, x):
        return self.where(self.at_least(x), 1, -1)

    def quantize(self, x, step, low, high, zero=0, rounding="round"):
        steps = self.affine(self.activation(rounding, self.constant("divide", x, step)), 1, zero)
        return self.affine(self.affine(self.clip(steps, float(low), float(high)), 1, -zero), step)

    def norm(self, x, spread=1.0):
        """Some of its scales are negative."""
        scale = self.uniform(x, 0.5, 1.5) * np.sign(self.uniform(x, -1, 3)) / np.float32(spread)
        normalized = self.apply(ops.Normalize(self.uniform(x, -spread / 3, spread / 3), scale), x)
        return self.affine(normalized, 1, self.uniform(x, -0.3, 0.3))

    def pad(self, x, fill, rows=(1, 1), columns=(1, 1)):
        for axis, margins in ((1, rows), (2, columns)):
            positions = np.arange(self.types[x].shape[axis], dtype=np.int32)
            table = np.pad(positions, margins, constant_values=-1)[:, None]
            x = self.apply(ops.Resample(axis, table, None, float(fill)), x)
        return x

    def reshape(self, x, *shape):
        return self.apply(ops.Rearrange.reshaping(shape), x)

    def max_pool(self, x):
        return self.apply(ops.MaxPool(Window((2, 2), (2, 2))), x)

    def linear(self, x, filters, window=None, weights="binary", scale=1, bias=0, groups=1):
        """`weights` is "binary", "floats", or the least and greatest of whole numbers."""
        source = self.types[x]
        shape = (filters, *(window.size if window else source.extent), source.channels // groups)
        if weights == "floats":
            values = self.random.normal(size=shape)
        elif weights == "binary":
            values = self.random.choice([-1, 1], shape)
        else:
            values = self.random.integers(*weights, shape, endpoint=True)
        scaled = values.astype(np.float32) * np.asarray(scale, np.float32).reshape(-1, 1, 1, 1)
        biases = np.full(filters, bias, np.float32)
        return self.apply(ops.Conv(Weights.of(scaled), window, groups, biases), x)

    def conv(self, x, filters, size=3, pad=1, stride=1, dilation=1, **options):
        window = Window(*((n, n) for n in (size, stride, pad, pad, dilation)))
        return self.linear(x, filters, window, **options)


def quarters(graph, batch=4, seed=0):
    """Inputs that often lie exactly on a threshold, such as 0."""
    shape = (batch, *graph.inputs["x"].shape)
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(np.float32) / 4


def assert_same_answers(recognized, source, x=None, device="reference", tolerance=0.0):
    x = quarters(source) if x is None else x
    results = Model(Network(recognized)).compile(device)(x)
    results = results if isinstance(results, tuple) else (results,)
    for result, expected in zip(results, evaluate(source, [x]), strict=True):
        assert_close(result, expected, tolerance=tolerance)


def recognized(graph, tolerance=0.0, **options):
    result = recognize(graph, **options)
    assert_same_answers(result, graph, tolerance=tolerance)
    return result


def stages(graph):
    """As a device with every binary kernel would run them."""
    plan = make_plan(optimize(graph))
    return summarize(plan, "", [KernelChoice("")] * len(plan.stages)).stages


def precisions(graph):
    return [stage.precision for stage in stages(graph) if stage.precision != "-"]
