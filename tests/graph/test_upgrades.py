import numpy as np
import pytest

from popcnn.backends.reference import evaluate
from popcnn.graph import operations as ops
from popcnn.graph.upgrades import upgrade_graph
from popcnn.graph.weights import Weights
from tests.transforms.recognize.plain import Plain, quarters


@pytest.mark.parametrize(
    ("mean", "scale", "bound", "widened"),
    [(3, 1, 252 * 9, True), (3, 1, 5, False), (3.5, 1, 9999, False), (3, 2, 9999, False)],
)
def test_old_files_convolve_uint8_directly_only_where_the_sums_are_the_same(
    mean, scale, bound, widened
):
    g = Plain((9,))
    levels = g.apply(ops.Quantize(4.0, 8), "x")
    centred = g.apply(ops.Normalize(g.each(levels, mean), g.each(levels, scale)), levels)
    sums = g.apply(ops.Conv(Weights.of(g.random.random((4, 1, 1, 9)) < 0.5), None), centred)
    graph = g.graph(g.apply(ops.Truncate(bound), sums))
    upgraded, x = upgrade_graph(graph), quarters(graph)
    np.testing.assert_array_equal(evaluate(upgraded, [x]), evaluate(graph, [x]), strict=True)
    assert len(upgraded.nodes) == (2 if widened else 4)
