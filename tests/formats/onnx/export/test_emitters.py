"""The corners where ONNX's nearest operator, or a runtime's rewrite of it, would differ."""

import numpy as np
import pytest

from popcnn.formats.onnx.export import to_onnx
from popcnn.formats.onnx.export.emitters import PRIMITIVE_OPERATORS
from popcnn.graph import operations as ops
from popcnn.graph.expressions import PRIMITIVES, call
from popcnn.graph.operations.elementwise import ACTIVATIONS, ARITHMETIC
from popcnn.graph.weights import Weights
from popcnn.graph.window import Window
from popcnn.runtime.model import network_of
from tests.formats.onnx.graphs import imported
from tests.support.exported import run_exported
from tests.support.number_cases import NumberSketch

SPECIAL = np.float32([[0, -0.0, np.nan, np.inf, -np.inf, 0.5, 1.5, 2.5, -0.5, -1.5, 3e9, -3e9, 1]])


@pytest.fixture
def b():
    return NumberSketch()


def assert_same(model, *inputs, tolerance=0):
    expected = model.compile("reference").trace(*inputs)
    for name, array in run_exported(model, inputs).items():
        np.testing.assert_allclose(
            array, expected[name], tolerance, tolerance, err_msg=name, strict=True
        )


def operators(model):
    return [node.op_type for node in to_onnx(network_of(model)).graph.node]


def noise(x, batch=2):
    return np.random.default_rng(0).normal(size=(batch, *x.shape)).astype(np.float32)


def test_zero_ties_infinity_and_nan(b):
    x = b.input(SPECIAL.shape[1:])
    steps = [b.sign(x), b.sign(x, -np.inf), b.truncate(x), b.raw(ops.Quantize(1.0, 3), x)]
    limits = [b.relu(x), b.clip(x, low=1), b.clip(x, high=1), b.clip(x, -1, 1), b.leaky_relu(x)]
    picks = [
        b.raw(ops.TopK(13, True), x),
        b.raw(ops.Select(), x, b.affine(x, 2), b.affine(x, 0, 1)),
    ]
    assert_same(b.build(*steps, *limits, *picks), SPECIAL)


@pytest.mark.parametrize("function", ACTIVATIONS)
def test_activations(b, function):
    model = b.build(b.raw(ops.Activation(function), b.input(SPECIAL.shape[1:])))
    assert_same(model, SPECIAL, tolerance=1e-6)


def test_every_primitive_has_an_operator():
    assert set(PRIMITIVES) <= set(PRIMITIVE_OPERATORS)


def test_an_activation_without_an_operator_is_written_from_its_expression(b, monkeypatch):
    def formula(x):
        soft = call("fast_divide", x, call("abs", x) + 1)
        return call("where", call("less", x, 0), soft - call("fast_exp", x), call("at_most", -x, 2))

    monkeypatch.setitem(ACTIVATIONS, "new", formula)
    x = b.input((3, 4, 5))
    model, values = b.build(b.raw(ops.Activation("new"), x)), noise(x)
    assert_same(model, values, tolerance=1e-6)
    expected = np.where(values < 0, values / (1 - values) - np.exp(values), -values)
    again = imported(to_onnx(network_of(model)))
    np.testing.assert_allclose(again.compile("reference")(values), expected, 1e-6)


@pytest.mark.parametrize("function", ["multiply", "second"])
@pytest.mark.parametrize("shape", [(3,), (3, 1, 1)])
def test_a_gate_broadcasts_over_the_pixels(b, function, shape):
    x, gate = b.input((3, 2, 3)), b.input(shape)
    assert_same(b.build(b.raw(ops.Combine(function), x, gate)), noise(x), noise(gate))


@pytest.mark.parametrize("function", ARITHMETIC)
def test_arithmetic_on_every_pair_of_special_values(b, function):
    x, y = b.input(SPECIAL.shape[1:]), b.input(SPECIAL.shape[1:])
    constants = [b.raw(ops.WithConstant(function, SPECIAL[0], first), y) for first in (False, True)]
    model = b.build(b.raw(ops.Combine(function), x, y), *constants)
    assert_same(model, *np.meshgrid(SPECIAL, SPECIAL), tolerance=1e-6 if function == "power" else 0)


def test_a_quantiser_multiplies_and_never_divides(b):
    factor = np.float32(41.5)
    ties = (np.arange(255, dtype=np.float32) + 0.5) / factor
    near = np.stack([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
    assert (np.rint(near * factor) != np.rint(near / (1 / factor))).any()
    assert_same(b.build(b.raw(ops.Quantize(float(factor), 0), b.input((255,)))), near)


def test_integers_past_float32(b):
    x = b.input((600, 2, 2))
    weights = np.repeat(np.int8([127, -127]), 600).reshape(2, 1, 1, 600)
    product = ops.Conv(Weights.of(weights), Window((1, 1)))
    sums = b.raw(product, b.raw(ops.Quantize(1.0, 0), x))
    full = np.full((1, *x.shape), 255, np.float32)
    full[0, 0] = [[254, 252], [250, 248]]
    largest = 127 * (600 * 255 - 1)
    assert largest > 2**24
    assert int(np.float32(largest)) == largest + (1 if largest % 4 == 3 else -1)
    signs = [b.sign(sums, [largest + step, -largest + step]) for step in (-1, 1)]
    pooled = b.max_pool(sums, 2)
    model = b.build(*signs, b.add(pooled, pooled), b.sign(sums, [np.inf, -np.inf]), b.relu(sums))
    assert_same(model, full)


@pytest.mark.parametrize("channels", [1, 16])
def test_no_scale_or_shortcut_is_folded_into_exact_sums(b, channels):
    x = b.input((16, 6, 6))
    signs = b.random.normal(size=(channels, 16, 3, 3))
    results = []
    for source in (x, b.sign(x)):
        results.append(b.affine(b.binary_conv(source, signs), 0.37, 0.11))
        results.append(b.affine(b.binary_dense(source, np.resize(signs, (channels, 576))), 0.37, 3))
        norm = ops.Normalize(np.full(channels, 0.11, "f"), np.full(channels, 0.37, "f"))
        results.append(b.raw(norm, b.binary_conv(source, signs)))
    shortcut = b.affine(b.binary_conv(x, signs), 0.1)
    results.append(b.add(b.binary_conv(b.sign(x), signs), shortcut))
    results.append(b.scaled(b.sums(b.quantize(x), channels, None)))
    assert_same(b.build(*results), np.rint(noise(x) * 64) / 64)


def test_zeros_before_a_max_pool_count(b):
    x = b.input((2, 4, 4))
    padded = b.raw(ops.Resample(1, np.int32([[-1], [0], [1], [2], [3], [-1]])), x)
    assert_same(b.build(b.max_pool(padded, 2)), -np.abs(noise(x)))


@pytest.mark.parametrize("counts_padding", [False, True])
def test_pools_that_reach_far_into_the_padding(b, counts_padding):
    x = b.input((2, 4, 5))
    window = {"stride": (2, 3), "padding": (20, 2, 9, 25)}
    means = b.mean_pool(x, 30, count_padding=counts_padding, **window)
    assert_same(b.build(means, b.max_pool(x, 30, **window)), noise(x), tolerance=1e-6)


def test_padding_that_no_window_of_a_pool_reaches(b):
    x = b.input((2, 2, 2))
    assert_same(b.build(b.max_pool(x, 2, stride=3, padding=1)), noise(x))


def column(*positions):
    return np.int32(positions)[:, None]


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (ops.Upsample((3, 7)), ["Resize"]),
        (ops.Rearrange.reshaping((6, 12)), ["Reshape"]),
        (ops.Rearrange.reshaping((3, 4, 6)), ["Identity"]),
        (ops.Rearrange.transposing((3, 4, 6), (1, 2, 0), (4, 6, 3)), ["Transpose"]),
        (
            ops.Rearrange.transposing((3, 2, 2, 3, 2), (2, 4, 0, 1, 3), (12, 2, 3)),
            ["Reshape", "Transpose", "Reshape"],
        ),
        (ops.Rearrange((3, 2, 3), (3, 2, 3), (-24, 12, -2), 59), ["Slice"]),
        (ops.Rearrange((3, 2, 2), (3, 2, 2), (24, 0, 7)), ["Flatten", "Gather"]),
        (ops.Rearrange((2, 3, 2), (12,), (5,)), ["Flatten", "Gather"]),
        (ops.Resample(0, column(-1, 0, 1, 2, -1, -1), None, 2.5), ["Pad"]),
        (ops.Resample(1, column(0, 0, 0, 1, 2, 3, 3)), ["Pad"]),
        (ops.Resample(1, column(2, 1, 0, 1, 2, 3, 2)), ["Pad"]),
        (ops.Resample(0, column(1, 0, 1, 2, 1, 0, 1, 2)), ["Gather"]),
        (ops.Resample(2, np.resize(np.int32([4, 1, 3]), (2, 20))), ["Gather", "ReduceMax"]),
        (
            ops.Resample(1, np.resize(np.int32([2, -1, 0]), (5, 17)), np.eye(5, 17, 1, "f"), 3.0),
            ["Pad", "Gather", "Mul", "ReduceSum"],
        ),
    ],
)
def test_movement_takes_the_plainest_operators(b, operation, expected):
    x = b.input((3, 4, 6))
    model = b.build(b.raw(operation, x))
    assert operators(model) == expected
    assert_same(model, noise(x))


def test_tensors_keep_their_names_whatever_those_are(b):
    x = b.input((3,), name="image")
    first = b.affine(x, 2, name="größe")
    clash = b.affine(first, 3, name="größe/Mul")
    model = b.build(clash, first, b.sign(clash, name="bad\udcff"), first)
    graph = to_onnx(network_of(model)).graph
    names = [tensor.name for tensor in (*graph.input, *graph.output)]
    assert names == ["image", "größe/Mul", "größe", "bad\\udcff", "größe/Identity"]
    assert_same(model, noise(x))
