import numpy as np

from popcnn.graph.monotone import least_passing


def test_it_finds_each_boundary_or_one_past_the_range():
    boundaries = np.arange(-9, 10)
    found = least_passing(lambda x: x >= boundaries, np.full(19, -5), np.full(19, 6))
    np.testing.assert_array_equal(found, boundaries.clip(-5, 7))
