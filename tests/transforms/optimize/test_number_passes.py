"""The passes on the operations that recognition writes."""

import numpy as np
import pytest

from popcnn.backends.reference import evaluate
from popcnn.graph import operations as ops
from popcnn.graph.upgrades import upgrade_graph
from popcnn.graph.weights import Weights
from popcnn.runtime.model import network_of
from popcnn.transforms.optimize import optimize
from popcnn.transforms.optimize.magnitudes import magnitudes
from tests.support.number_cases import NumberSketch
from tests.transforms.recognize.plain import Plain, quarters


def optimized_kinds(graph, x=None):
    x, optimized = quarters(graph) if x is None else x, optimize(graph)
    for result, expected in zip(evaluate(optimized, [x]), evaluate(graph, [x]), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)
    return [type(node.operation) for node in optimized.nodes]


def dense(g, x, filters=4):
    source = g.types[x]
    positive = g.random.random((filters, *source.extent, source.channels)) < 0.5
    return g.apply(ops.Conv(Weights.of(positive), None), x)


@pytest.mark.parametrize(
    ("mean", "scale", "bound", "widened"),
    [(3, 1, 252 * 9, True), (3, 1, 5, False), (3.5, 1, 9999, False), (3, 2, 9999, False)],
)
def test_old_files_convolve_uint8_directly_only_where_the_sums_are_the_same(
    mean, scale, bound, widened
):
    g = Plain((9,))
    codes = g.apply(ops.Quantize(4.0, 8), "x")
    centred = g.apply(ops.Normalize(g.each(codes, mean), g.each(codes, scale)), codes)
    graph = g.graph(g.apply(ops.Truncate(bound), dense(g, centred)))
    upgraded, x = upgrade_graph(graph), quarters(graph)
    np.testing.assert_array_equal(evaluate(upgraded, [x]), evaluate(graph, [x]), strict=True)
    assert len(upgraded.nodes) == (2 if widened else 4)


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


@pytest.mark.parametrize(("scale", "last"), [([1, 2], ops.MaxPool), ([1, -2], ops.Affine)])
def test_only_a_rising_scale_moves_before_a_max_pool(scale, last):
    g = Plain((2, 4, 4))
    assert optimized_kinds(g.graph(g.affine(g.max_pool("x"), scale)))[-1] is last


def test_arithmetic_on_bounded_values_is_bounded_unless_it_divides_by_them():
    g = Plain((2, 4, 4))
    x = g.apply(ops.AsFloat(), g.apply(ops.Quantize(1.0, 0), "x"))
    bounded = g.where(
        g.above(x, 3), g.subtract(x, g.constant("divide", x, 0.5)), g.curve("round", x)
    )
    padded, quotient = g.pad(bounded, -9000), g.constant("divide", x, 1, first=True)
    bounds = magnitudes(g.graph(padded, quotient))
    assert 3 * 255 <= bounds[bounded] < 4 * 255
    assert 9000 <= bounds[padded] < 9999
    assert bounds[quotient] == np.inf


def merged_count(b, *outputs):
    """How many rescalings are left. The input reaches every byte."""
    graph = network_of(b.build(*outputs)).graph
    x = np.float32(np.linspace(-3, 4, 600).repeat(2).reshape(-1, 2))
    return optimized_kinds(graph, x).count(ops.Rescale)


@pytest.mark.parametrize(
    ("first", "second", "left"),
    [
        (([70, -9], [5, 999], 3, -200, 900), (1, 6, 2, -10, 150), 1),
        (([70, -9], [5, 999], 0, -200, 900), (8, -3, 1, -5000, 2000), 1),
        ((1, 0, 0, 100, 200), (1, 0, 0, 0, 50), 1),
        ((3, 0, 1), (2,), 2),
        ((3, 0, 0, 9, 99), (-1,), 2),
        ((3, 0, 0, 9, 99), (1, [1, 2]), 2),
        ((2**20,), (2**20, 0, 20), 2),
        ((2**30, 0, 32), (1, 2**30, 2), 2),
        ((2**30, -(2**37), 32), (1, 0, 32), 2),
    ],
)
def test_rescalings_merge_only_where_one_step_is_exact(first, second, left):
    b = NumberSketch()
    assert merged_count(b, b.rescale(b.rescale(b.quantize(b.input((2,))), *first), *second)) == left


def test_a_rescaling_that_others_see_stays():
    b = NumberSketch()
    first = b.rescale(b.quantize(b.input((2,))), 3)
    assert merged_count(b, first, b.rescale(first, 2)) == 2


@pytest.mark.parametrize(("mean", "keeps_floats"), [(128, False), ([128, 127], True)])
def test_a_rescaling_reads_pixels_if_the_quantiser_gives_them_back(mean, keeps_floats):
    b = NumberSketch()
    model = b.build(b.rescale(b.raw(ops.Quantize(64.0, 128), b.input((2, 1, 1))), 3))
    graph = network_of(model.with_preprocessing(mean=mean, scale=1 / 64)).pixel_graph
    pixels = np.arange(256, dtype=np.uint8).reshape(-1, 1, 1, 2)
    assert (ops.Quantize in optimized_kinds(graph, pixels)) == keeps_floats
