import numpy as np
import pytest

from popcnn.graph import operations as ops
from popcnn.graph.weights import Weights
from popcnn.transforms.rounding import (
    ByteGrid,
    Moments,
    Ranges,
    RoundedFilters,
    clipped_range,
    with_headroom,
)


def dense(weights):
    filters = np.float32(weights)[:, None, None]
    return ops.Conv(Weights.of(filters), None, bias=np.zeros(len(filters), "f"))


def test_statistics_do_not_depend_on_the_batches():
    x = np.random.default_rng(0).normal(5, 2, (9, 3, 4, 4)).astype("f")
    moments, ranges = (
        kind().including(x[:1]).including(x[1:7]).including(x[7:]) for kind in (Moments, Ranges)
    )
    np.testing.assert_equal(ranges.low, x.min((0, 2, 3), initial=0))
    np.testing.assert_equal(ranges.high, x.max((0, 2, 3)))
    np.testing.assert_equal(ranges.runner_up, np.sort(abs(x).max((2, 3)), axis=0)[-2])
    np.testing.assert_equal(ranges.histogram, Ranges().including(x).histogram)
    np.testing.assert_allclose(moments.mean, x.mean((0, 2, 3)), 1e-6)
    np.testing.assert_allclose(moments.variance, x.var((0, 2, 3)), 1e-5)


def test_a_range_is_clipped_only_where_that_lowers_the_error():
    def error(x, low, high):
        grid = ByteGrid.covering(low, high)
        levels = np.rint(x / grid.step).clip(-grid.zero, 255 - grid.zero)
        return np.square(levels * grid.step - x).mean()

    random = np.random.default_rng(0)
    tailed, flat = np.float32([random.laplace(size=(1, 10**6)), random.uniform(-1, 3, (1, 10**6))])
    clipped = clipped_range([Ranges().including(tailed[None])])
    assert error(tailed, *clipped) < 0.8 * error(tailed, tailed.min(), tailed.max())
    assert clipped_range([Ranges().including(flat[None])]) == (flat.min(), flat.max())


@pytest.mark.parametrize(
    ("runner_up", "highs"),
    [
        ([64, 8, 1], [64, 8, 1]),
        ([64, 4, 1], [64, 16, 2]),  # one image doubled a range, so another might
        ([64, 8, 0], [64, 8, 1]),  # the floor covers a channel that only one image has stirred
        ([0, 0, 0], [64, 64, 64]),  # a single image says nothing of the others
    ],
)
def test_headroom_covers_what_a_left_out_image_would_have_needed(runner_up, highs):
    channels = Ranges(np.zeros(3), np.array([64.0, 8, 1]), np.array(runner_up))
    np.testing.assert_equal(with_headroom(channels, (0, 64)), (np.zeros(3), highs))


def test_the_bias_takes_back_what_rounded_weights_shift():
    conv = dense([[1, *[0.003] * 99]])  # the small weights round to 0
    rounded = RoundedFilters(conv, ByteGrid.covering(0, 8))
    _, scaling = rounded.operations(Moments().including(np.full((3, 100), 2.0)))
    np.testing.assert_allclose(scaling.bias, 99 * 0.003 * 2, rtol=1e-5)


@pytest.mark.parametrize("by_channel", [False, True])
def test_the_estimate_of_noise_is_near_the_noise(by_channel):
    random = np.random.default_rng(0)
    weights, x = random.normal(size=(24, 64)), random.normal(size=(2000, 64)) * np.arange(1, 65)
    grid = (
        ByteGrid.by_channel(x.min(0), x.max(0))
        if by_channel
        else ByteGrid.covering(x.min(), x.max())
    )
    exact, rounded = x @ weights.T, RoundedFilters(dense(weights), grid)
    source, result = Moments().including(x), Moments().including(exact)
    _, scaling = rounded.operations(source)
    rough = np.rint(x / grid.step) @ rounded.weights[:, 0, 0].T * scaling.scale + scaling.bias
    measured = np.sqrt(np.mean((rough - exact).var(0) / result.variance))
    assert rounded.noise(source, result) == pytest.approx(measured, 0.1)
