"""The comparison of float results that benchmarks and tests share."""

import numpy as np


def assert_close(array, expected, message="", tolerance=2e-6):
    """Within a share of the tensor's largest value: float32 sums depend on their order."""
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(
        array, expected, 0, tolerance * largest, err_msg=message, strict=True
    )
