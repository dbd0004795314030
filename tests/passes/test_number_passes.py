"""The passes on the operations that recognition writes."""

import numpy as np
import pytest

from popcnn.backends.reference import evaluate
from popcnn.graph import operations as ops
from popcnn.graph.bits import Signs
from popcnn.graph.operations.products import SignsAsBytes
from popcnn.passes import optimize
from popcnn.passes.magnitudes import magnitudes
from tests.recognition.plain import Plain, quarters


def optimized_kinds(graph, x=None):
    x, optimized = quarters(graph) if x is None else x, optimize(graph)
    for result, expected in zip(evaluate(optimized, [x]), evaluate(graph, [x]), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)
    return [type(node.operation) for node in optimized.nodes]


def dense(g, x, filters=4):
    source = g.types[x]
    positive = g.random.random((filters, *source.extent, source.channels)) < 0.5
    return g.apply(ops.Dense(Signs.from_positive(positive)), x)


@pytest.mark.parametrize(
    ("mean", "scale", "bound", "widened"),
    [(3, 1, 252 * 9, True), (3, 1, 5, False), (3.5, 1, 9999, False), (3, 2, 9999, False)],
)
def test_signs_meet_bytes_on_int8_kernels_only_where_the_sums_are_the_same(
    mean, scale, bound, widened
):
    g = Plain((9,))
    codes = g.apply(ops.Quantize(4.0, 8), "x")
    centred = g.apply(ops.Normalize(g.each(codes, mean), g.each(codes, scale)), codes)
    graph = g.graph(g.apply(ops.Truncate(bound), dense(g, centred)))
    assert (SignsAsBytes in optimized_kinds(graph)) == widened


def test_a_quotient_of_integer_sums_folds_into_their_threshold():
    g = Plain((9,))
    sums = dense(g, g.apply(ops.Threshold(g.each("x", 0)), "x"))
    quotients = g.constant("divide", g.apply(ops.AsFloat(), sums), [3, -3, 0.7, -10])
    graph = g.graph(g.apply(ops.Threshold(g.each(sums, [1 / 3, 1, 0, 0.1])), quotients))
    assert optimized_kinds(graph, quarters(graph, 64)) == [ops.Threshold, ops.Dense, ops.Threshold]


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
