import numpy as np
import pytest

import popcnn
from popcnn.graph import operations as ops
from popcnn.graph.tensor import FLOAT32
from popcnn.graph.weights import Weights
from popcnn.runtime.model import network_of
from popcnn.transforms.optimize import optimize
from popcnn.transforms.thresholds import fold_into_threshold
from tests.support import HAND_MADE, Case
from tests.support.every_case import graphs_and_inputs
from tests.support.hand_made import Sketch
from tests.transforms.comparing import assert_same_outputs, operations, optimized_kinds
from tests.transforms.recognize.plain import Plain, quarters


def dense(g, x, filters=4):
    source = g.types[x]
    positive = g.random.random((filters, *source.extent, source.channels)) < 0.5
    return g.apply(ops.Conv(Weights.of(positive), None), x)


def test_a_folded_norm_gives_the_same_bit_for_every_reachable_sum():
    fan_in, channels, random = 200, 3000, np.random.default_rng(0)
    # Biases that put the boundary within rounding of an integer, where algebra is off by one.
    scales = random.normal(size=channels).astype(np.float32)
    biases = -scales * random.integers(-fan_in, fan_in + 1, channels) + np.float32(0.1)
    scales[:3], biases[:3] = 0, (0, 0.1, 1)
    b = popcnn.Builder()
    sums = b.binary_dense(b.sign(b.input((fan_in,))), np.ones((channels, fan_in)))
    graph = network_of(b.build(b.sign(b.affine(sums, scales, biases), 0.1))).graph
    folded = fold_into_threshold(graph)
    assert operations(folded) == "Threshold Conv Threshold"
    assert_same_outputs(graph, folded, [np.tri(fan_in + 1, fan_in, -1, np.float32) - 0.5])


def test_a_norm_of_floats_folds_to_the_last_bit():
    b, random = popcnn.Builder(), np.random.default_rng(0)
    scaled = b.affine(b.input((500,)), random.uniform(0.01, 3, 500), random.normal(size=500))
    graph = network_of(b.build(b.sign(scaled, random.normal(size=500)))).graph
    folded = fold_into_threshold(graph)
    assert operations(folded) == "Threshold"
    levels = folded.nodes[0].operation.levels
    odd = [np.full_like(levels, value) for value in (np.nan, np.inf, -np.inf)]
    assert_same_outputs(graph, folded, [np.stack([levels, np.nextafter(levels, -np.inf), *odd])])


@pytest.mark.parametrize("scale", [0, -1])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_rewrites_keep_what_infinities_and_nan_give(scale, value):
    b = Sketch()
    x = b.input((2, 4, 4))
    first, second = b.sign(b.affine(x, scale, 1)), b.sign(b.max_pool(x, 2))
    graph = network_of(b.build(b.conv(first, 3), second)).graph
    floats = np.ones((1, 2, 4, 4), np.float32)
    floats[0, 0, 1, 1] = value
    assert_same_outputs(graph, optimize(graph), [floats])


@pytest.mark.parametrize("order", ["norm pool sign", "pool norm sign", "bias norm sign pool"])
def test_every_spelling_of_a_block_becomes_a_threshold_and_an_or(order):
    b = Sketch()
    steps = {
        "bias": lambda x: b.affine(x, bias=0.3),
        "norm": b.mixed_affine,
        "pool": lambda x: b.max_pool(x, 2),
        "sign": b.sign,
    }
    x = b.input((3, 12, 12))
    for _ in range(2):  # from pixels, then from bits
        x = b.conv(x, 20)
        for step in order.split():
            x = steps[step](x)
    case = Case(b.finish(b.dense(x, 10)))
    graph = network_of(case.model).pixel_graph
    assert operations(optimize(graph)) == "Normalize " + "Conv Threshold MaxPool " * 2 + "Conv"
    assert_same_outputs(graph, optimize(graph), [case.pixels(8)])


def test_binarised_pixels_need_no_floats():
    graph = optimize(network_of(HAND_MADE["binarised_pixels"]().model).pixel_graph)
    assert FLOAT32 not in {tensor.format for tensor in graph.types.values()}


@pytest.mark.parametrize("activation", ["relu", "leaky_relu"])
def test_an_activation_folds_into_a_threshold(activation):
    b = Sketch()
    x = getattr(b, activation)(b.mixed_affine(b.conv(b.stem(), 40)))
    case = Case(b.finish(b.sign(x, np.linspace(-0.5, 2, 40))))
    for graph, inputs in graphs_and_inputs(case):
        assert operations(optimize(graph)).endswith("Conv Threshold")
        assert_same_outputs(graph, optimize(graph), inputs)


def test_a_quotient_of_integer_sums_folds_into_their_threshold():
    g = Plain((9,))
    sums = dense(g, g.apply(ops.Threshold(g.each("x", 0)), "x"))
    quotients = g.constant("divide", g.apply(ops.AsFloat(), sums), [3, -3, 0.7, -10])
    graph = g.graph(g.apply(ops.Threshold(g.each(sums, [1 / 3, 1, 0, 0.1])), quotients))
    assert optimized_kinds(graph, quarters(graph, 64)) == [ops.Threshold, ops.Conv, ops.Threshold]


def test_a_threshold_that_not_even_infinity_passes_keeps_its_clip():
    g = Plain((2,))
    graph = g.graph(g.apply(ops.Threshold(g.each("x", [0, 5])), g.clip("x")))
    assert ops.Clip in optimized_kinds(graph, np.full((1, 2), np.inf, np.float32))
