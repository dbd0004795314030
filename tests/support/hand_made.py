"""One small graph for each corner that SBNN cannot state. `HAND_MADE[name]()` is a `Case`."""

import numpy as np

import popcnn
from tests.support.cases import Case

HAND_MADE = {}


class Sketch(popcnn.Builder):
    """A builder that draws the weights."""

    def __init__(self):
        super().__init__()
        self.random = np.random.default_rng(0)

    def conv(self, x, channels, size=3, **options):
        weights = self.random.normal(size=(channels, x.shape[0], size, size))
        return self.binary_conv(x, weights, **{"padding": size // 2, **options})

    def dense(self, x, channels):
        return self.binary_dense(x, self.random.normal(size=(channels, np.prod(x.shape))))

    def bits(self, x):
        return self.sign(x, self.random.integers(-4, 5, x.shape[0]) / 2)

    def stem(self, channels=33, extent=(9, 11)):
        return self.bits(self.conv(self.input((3, *extent)), channels))

    def mixed_affine(self, x):
        scales = np.resize([-0.37, 0.81, 0.0, -1.0, 1.0], x.shape[0])
        return self.affine(x, scales, self.random.normal(size=x.shape[0]))

    def finish(self, *outputs, mean=128, scale=1 / 64):
        return self.build(*outputs).with_preprocessing(mean=mean, scale=scale)


def _case(sketch):
    HAND_MADE[sketch.__name__] = lambda: Case(sketch(Sketch()))
    return sketch


@_case
def overlapping_pools(b):
    x = b.max_pool(b.stem(), 3, stride=2)
    sums = b.max_pool(b.conv(x, 48), (3, 2), stride=1, ceil_mode=True)
    return b.finish(b.dense(b.bits(sums), 10))


@_case
def windows_and_strides_far_past_the_map(b):
    sums = b.conv(b.stem(), 9, stride=(1, 2**28))
    return b.finish(b.max_pool(b.bits(sums), 2**27, ceil_mode=True), sums)


@_case
def pools_that_drop_the_edge(b):
    x = b.max_pool(b.stem(64, (13, 15)), 2)
    return b.finish(b.dense(b.bits(b.max_pool(b.conv(x, 130), (4, 3))), 10))


@_case
def pool_that_drops_wanted_sums(b):
    sums = b.conv(b.stem(), 20)
    return b.finish(b.max_pool(b.bits(sums), 2), sums)


@_case
def mixed_scales_before_sign(b):
    x = b.sign(b.mixed_affine(b.conv(b.input((3, 9, 11)), 48)))
    x = b.max_pool(b.sign(b.mixed_affine(b.conv(x, 64))), 2)
    return b.finish(b.mixed_affine(b.dense(b.sign(b.mixed_affine(b.dense(x, 70))), 10)))


@_case
def mixed_scales_before_pool(b):
    x = b.sign(b.max_pool(b.mixed_affine(b.conv(b.stem(), 40)), 2, ceil_mode=True))
    return b.finish(b.dense(x, 10))


@_case
def mixed_scales_after_pool(b):
    x = b.sign(b.mixed_affine(b.max_pool(b.conv(b.stem(), 40), 2)))
    return b.finish(b.dense(b.bits(b.conv(x, 17)), 10))


@_case
def pixel_means_by_channel(b):
    return b.finish(b.dense(b.stem(), 10), mean=[125, 123, 114])


@_case
def pixel_scales_by_channel(b):
    return b.finish(b.dense(b.stem(), 10), mean=[125, 123, 114], scale=[1 / 64, -1 / 32, 1 / 128])


@_case
def pixel_strides_of_whole_words(b):
    x = b.input((3, 13, 20))
    wide = b.conv(x, 40, size=7, stride=4)
    skewed = b.conv(x, 9, size=5, stride=(1, 4), padding=(1, 2, 4, 3))
    return b.finish(b.bits(wide), b.truncate(wide), b.max_pool(b.bits(skewed), 2))


@_case
def pixel_rows_of_whole_words(b):
    return b.finish(b.dense(b.stem(extent=(7, 12)), 16))


@_case
def binarised_pixels(b):
    x = b.conv(b.sign(b.input((3, 9, 11)), [0, 0.5, -0.25]), 32)
    return b.finish(b.dense(b.bits(x), 10), scale=[1 / 64, -1 / 64, 1 / 32])


@_case
def dense_on_pixels(b):
    return b.finish(b.dense(b.bits(b.dense(b.input((3, 5, 7)), 70)), 10))


@_case
def product_of_inner_floats(b):
    x = b.conv(b.affine(b.conv(b.stem(8), 5), 0.25, 1.5), 19, stride=2)
    return b.finish(b.dense(b.bits(x), 10))


@_case
def product_of_integers(b):
    return b.finish(b.dense(b.conv(b.conv(b.stem(8), 5), 6, size=1), 10))


@_case
def float_shortcuts(b):
    x = b.conv(b.input((3, 8, 10)), 64)
    for _ in range(2):
        x = b.add(b.mixed_affine(b.conv(b.sign(x), 64)), x)
    return b.finish(b.max_pool(x, 2))


@_case
def branches_of_different_scales(b):
    x = b.stem()
    total = b.add(b.affine(b.conv(x, 48), 0.3), b.affine(b.conv(x, 20, size=1), -1.7))
    return b.finish(b.dense(b.sign(total), 10))


@_case
def readers_with_different_padding(b):
    x = b.stem(64)
    return b.finish(b.conv(x, 8, size=5), b.conv(x, 9, padding=(0, 2, 1, 0)), b.dense(x, 10), x)


@_case
def several_inputs_and_outputs(b):
    first, second, vector = b.input((3, 7, 6)), b.input((2, 7, 6)), b.input((12,))
    sums = b.conv(b.bits(b.conv(b.add(first, second), 33)), 16)
    scores = b.add(b.dense(b.bits(sums), 12), vector)
    return b.build(scores, sums, b.truncate(scores), scores)


@_case
def vector_input(b):
    x = b.input((77,))
    return b.build(b.dense(b.bits(b.dense(b.sign(x), 130)), 10), b.dense(x, 5))


@_case
def infinite_thresholds(b):
    levels = np.resize([np.inf, -np.inf, 0, 1e30, -1e30, 0.5], 36)
    x = b.sign(b.conv(b.input((3, 6, 7)), 36), levels)
    return b.finish(b.dense(b.sign(b.conv(x, 36), levels), 10))


@_case
def no_product(b):
    x = b.max_pool(b.mixed_affine(b.input((5, 7, 9))), 2, ceil_mode=True)
    return b.finish(x, b.sign(x), b.truncate(x))


@_case
def sums_past_16_bits(b):
    x = b.sign(b.input((520, 8, 8)), -np.inf)
    sums = b.binary_dense(x, np.repeat([[1], [-1], [1]], 520 * 64, axis=1))
    return b.build(sums, b.sign(sums, [33280, -33279, 33281]))
