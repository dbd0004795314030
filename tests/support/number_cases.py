"""Small graphs with float32 and int8 weights. `FLOAT_CASES[name]()` is a `Case`.

Back ends match the reference closely on `FLOAT_CASES`, and exactly on `EXACT_CASES`.
"""

import numpy as np

import popcnn
from popcnn.graph import arguments
from popcnn.graph import operations as ops
from popcnn.graph.builder import add_operation
from popcnn.graph.operations.elementwise import ARITHMETIC
from popcnn.graph.operations.indexing import REDUCTIONS
from popcnn.graph.weights import Weights
from tests.support.cases import Case

FLOAT_CASES, EXACT_CASES = {}, {}

EXACT_ACTIVATIONS = ("sqrt", "abs", "floor", "ceil", "round", "sign")


class NumberSketch(popcnn.Builder):
    """A builder that draws the weights."""

    def __init__(self, seed=0):
        super().__init__()
        self.random = np.random.default_rng(seed)

    def floats(self, x, channels, size=3, groups=1, **options):
        shape = (channels, x.shape[0] // groups, *np.broadcast_to(size, 2))
        weights = self.random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        options.setdefault("padding", [length // 2 for length in shape[2:]])
        return self.conv(x, weights, self.random.normal(size=channels), groups=groups, **options)

    def depthwise(self, x, size=3, **options):
        return self.floats(x, x.shape[0], size, groups=x.shape[0], **options)

    def scores(self, x, channels=10):
        weights = self.random.normal(size=(channels, np.prod(x.shape))) / np.sqrt(np.prod(x.shape))
        return self.dense(x, weights, self.random.normal(size=channels))

    def stem(self, channels=20, extent=(9, 11)):
        return self.leaky_relu(self.floats(self.input((3, *extent)), channels))

    def raw(self, operation, *operands):
        return add_operation(self, self._name(None, "raw"), operation, *operands)

    def quantize(self, x, zero=100):
        return self.raw(ops.Quantize(41.5, zero), x)

    def sums(self, x, channels, size=3, zero=100, groups=1, stride=1, padding=None, dilation=1):
        """An int8 convolution, or with no `size` a dense layer."""
        taps = (size, size) if size else self._types[x.name].extent
        weights = self.random.integers(-128, 128, (channels, *taps, x.shape[0] // groups), np.int8)
        padding = taps[0] // 2 if padding is None else padding
        window = arguments.window(size, stride, padding, dilation) if size else None
        return self.raw(ops.Conv(Weights.of(weights), window, groups, zero=zero), x)

    def scaled(self, sums):
        bound, channels = self._types[sums.name].bound, sums.shape[0]
        scales = self.random.uniform(10, 20, channels) / bound
        return self.affine(sums, scales, self.random.normal(size=channels) / 4)

    def requantized(self, x, channels, size=3, **options):
        return self.quantize(self.leaky_relu(self.scaled(self.sums(x, channels, size, **options))))

    def rescale(self, x, factors=1, biases=0, shift=0, low=1 - 2**31, high=2**31 - 1, bytes=False):
        tables = np.array(factors, np.int32, ndmin=1), np.array(biases, np.int64, ndmin=1)
        return self.raw(ops.Rescale(*tables, shift, low, high, bytes), x)

    def rescale_to_fill(self, x, limit):
        """By factors of both signs, so that some values saturate. A limit of 255 gives bytes."""
        shift = 26 + self._types[x.name].bound.bit_length() - limit.bit_length()
        factors, biases = self.random.integers(-(2**29), 2**29, (2, x.shape[0]))
        low, centre = (0, 128 << shift) if limit == 255 else (-limit, 0)
        return self.rescale(x, factors, 99 * biases + centre, shift, low, limit, limit == 255)

    def integer_mean(self, x, size, stride=1):
        return self.raw(ops.IntegerMean(arguments.window(size, stride, 0)), x)

    def finish(self, *outputs):
        return self.build(*outputs).with_preprocessing(mean=[128, 120, 99], scale=1 / 64)


def _in(cases):
    def register(sketch):
        cases[sketch.__name__] = lambda: Case(sketch(NumberSketch()))
        return sketch

    return register


@_in(FLOAT_CASES)
def convolutions_with_pools(b):
    x = b.max_pool(b.relu(b.floats(b.input((3, 18, 21)), 33, 5)), 2, ceil_mode=True)
    y = b.sigmoid(b.floats(x, 64, flip=True))
    x = b.mean_pool(y, 2, padding=(0, 0, 1, 1), count_padding=False)
    return b.finish(b.softmax(b.scores(b.mean_pool(b.floats(x, 130, 1), 2))), y)


@_in(FLOAT_CASES)
def every_activation(b):
    x = b.affine(b.floats(b.input((3, 5, 7)), 13), np.resize([1, 5, 40, 1e-3], 13))
    curves = [b.sigmoid(x), b.tanh(x), b.swish(x), b.mish(x)]
    slopes = b.random.normal(size=13)
    return b.finish(*curves, b.clip(x, -1, 6), b.clip(x, high=0.5), b.leaky_relu(x, slopes))


@_in(FLOAT_CASES)
def strides_dilations_and_odd_padding(b):
    x = b.floats(b.stem(32, (13, 12)), 24, dilation=(2, 3), padding=(2, 0, 1, 4))
    return b.finish(b.floats(x, 7, (1, 5), stride=(2, 3)), b.floats(x, 40, 1, padding=2))


@_in(FLOAT_CASES)
def grouped_convolutions(b):
    x = b.floats(b.floats(b.stem(48), 96, groups=3), 36, groups=12)
    return b.finish(b.floats(b.floats(x, 72, groups=36), 10, 1, groups=2))


@_in(FLOAT_CASES)
def depthwise_blocks(b):
    x = b.floats(b.leaky_relu(b.depthwise(b.stem(8, (19, 22)))), 4, 1)
    y = b.depthwise(b.relu(b.floats(x, 136, 1)), 5)
    x = b.add(b.floats(b.relu(y), 4, 1), x)
    y = b.depthwise(b.floats(x, 64, 1), stride=2)
    return b.finish(b.max_pool(b.depthwise(y, dilation=2, padding=2), 2), y)


@_in(FLOAT_CASES)
def depthwise_on_the_input(b):
    return b.finish(b.depthwise(b.input((3, 9, 11)), (2, 7), stride=(3, 1)))


@_in(FLOAT_CASES)
def wide_and_grey_inputs(b):
    wide, grey, vector = b.input((40, 6, 7)), b.input((1, 12, 13)), b.input((77,))
    first = b.max_pool(b.relu(b.floats(grey, 6, 5, padding=0)), 2)
    return b.build(b.floats(wide, 9), first, b.scores(b.tanh(b.scores(vector, 130))))


@_in(FLOAT_CASES)
def long_windows(b):
    x = b.floats(b.stem(200, (3, 4)), 150)
    return b.finish(b.scores(x, 70), b.floats(x, 300, 1))


@_in(FLOAT_CASES)
def gates_and_large_pools(b):
    x = b.stem(24, (13, 10))
    gate = b.sigmoid(b.floats(b.relu(b.floats(b.global_pool(x), 7, 1)), 24, 1))
    y = b.multiply(x, gate)
    pools = [b.max_pool(y, size, stride=1, padding=size // 2) for size in (3, 9)]
    means = [b.mean_pool(y, 3, stride=1, padding=1, count_padding=count) for count in (0, 1)]
    late = b.multiply(b.floats(b.concatenate(*pools, *means, y), 24, 1), b.reshape(gate, 24))
    return b.finish(b.multiply(late, x), b.softmax(b.reshape(b.global_pool(late), 24)))


@_in(FLOAT_CASES)
def routes(b):
    x = b.stem(32, (8, 12))
    small = b.floats(b.max_pool(x, 2), 18, 1)
    joined = b.concatenate(b.upsample(small), b.slice(x, 16, 32), b.floats(x, 5))
    again = b.concatenate(b.slice(joined, 3, 29), b.relu(joined), x)
    pooled = b.max_pool(b.concatenate(x, b.floats(again, 8)), 2)
    return b.finish(b.floats(pooled, 9), joined, b.upsample(b.concatenate(small, pooled), (1, 3)))


@_in(FLOAT_CASES)
def detector_heads(b):
    x = b.stem(16, (8, 12))
    y = b.concatenate(b.reorg(x), b.floats(x, 9, stride=2), b.space_to_depth(x))
    anchors = b.random.uniform(0.1, 0.9, (3, 2))
    return b.finish(
        b.decode_boxes(b.floats(y, 3 * 25, 1), anchors, class_scores="softmax"),
        b.decode_boxes(b.floats(x, 3 * 6, 1), anchors, scale_xy=1.1),
        b.decode_boxes(b.sigmoid(b.floats(y, 21)), anchors, class_scores="linear", squared=True),
        b.softmax(b.floats(x, 11)),
    )


@_in(EXACT_CASES)
def glue_on_the_input(b):
    x = b.input((3, 4, 6))
    joined = b.concatenate(x, b.slice(x, 1, 2), b.max_pool(b.upsample(x), 2))
    mirrored = b.raw(ops.Rearrange((4, 3, 3), (4, 3, 3), (6, 24, -2), 5), x)
    return b.finish(
        joined, mirrored, b.reshape(joined, (2, 7, 3, 4)), b.reorg(b.slice(joined, 2, 6))
    )


@_in(EXACT_CASES)
def signs_in_the_padding(b):
    x = b.input((3, 7, 9))
    for channels, pad_value in ((33, -1), (64, 1), (16, -1)):
        weights = b.random.normal(size=(channels, x.shape[0], 3, 3))
        sums = b.binary_conv(b.sign(x), weights, padding=1, pad_value=pad_value)
        x = b.affine(sums, np.resize([0.5, -0.25], channels), 0.75)
    return b.finish(b.leaky_relu(sums), x)


@_in(EXACT_CASES)
def floats_from_bits(b):
    bits = b.sign(b.binary_conv(b.input((3, 5, 7)), b.random.normal(size=(40, 3, 3, 3))))
    whole = b.random.integers(-9, 10, (12, 40, 2, 2))
    sums = b.conv(b.max_pool(bits, 2, stride=1), whole)
    return b.finish(b.binary_dense(b.sign(sums), b.random.normal(size=(5, 36))), b.relu(bits))


@_in(EXACT_CASES)
def int8_convolutions(b):
    x = b.max_pool(b.requantized(b.quantize(b.input((3, 13, 15))), 16), 2, ceil_mode=True)
    x = b.requantized(b.requantized(x, 70, 5, stride=2), 64, 1)
    x = b.max_pool(b.requantized(x, 33, dilation=2, padding=(2, 1, 2, 3)), 2, stride=1)
    return b.finish(b.scaled(b.sums(x, 10, None)), b.sums(x, 9, zero=0), b.sums(x, 9, zero=255))


@_in(EXACT_CASES)
def int8_groups_and_shortcuts(b):
    x = b.requantized(b.quantize(b.input((3, 9, 11))), 24)
    y = b.requantized(b.requantized(x, 24, 5, groups=24), 48, groups=3)
    shortcut = b.raw(ops.Normalize(np.full(24, 100, "f"), np.full(24, 0.02, "f")), x)
    total = b.quantize(b.relu(b.add(b.scaled(b.sums(y, 24, 1)), shortcut)), zero=0)
    return b.finish(b.sums(total, 24, zero=0, groups=24, stride=2))


@_in(EXACT_CASES)
def int8_routes(b):
    x = b.requantized(b.quantize(b.input((3, 8, 6))), 20)
    small = b.requantized(b.max_pool(x, 2), 13, 1)
    joined = b.raw(
        ops.Concatenate(), b.raw(ops.Upsample((2, 2)), small), b.raw(ops.Slice(4, 20), x)
    )
    turned = b.raw(ops.Rearrange.transposing((29, 8, 6), (0, 2, 1), (29, 6, 8)), joined)
    return b.finish(b.sums(joined, 40), b.sums(turned, 8), joined)


@_in(EXACT_CASES)
def int8_sums_that_would_saturate_in_pairs(b):
    full = b.quantize(b.affine(b.input((64, 3, 3)), 0, 1000))
    weights = np.repeat(np.int8([127, -128]), 64).reshape(2, 1, 1, 64)
    return b.build(b.raw(ops.Conv(Weights.of(weights), arguments.window(1, 1, 0)), full))


@_in(EXACT_CASES)
def arithmetic_and_comparisons(b):
    x = b.input((3, 6, 7))
    y, gate = b.raw(ops.Activation("round"), b.affine(x, -1.5, 0.25)), b.max_pool(x, (6, 7))
    results = [b.raw(ops.Activation(name), x) for name in EXACT_ACTIVATIONS]
    for number, name in enumerate(sorted(set(ARITHMETIC) - {"power"})):
        results.append(b.raw(ops.Combine(name), x, gate if number % 3 == 0 else y))
        results.append(b.raw(ops.WithConstant(name, np.float32([0, -1, 0.7]), number % 2 == 1), y))
    return b.finish(b.concatenate(*results), b.raw(ops.Select(), y, x, results[0]))


@_in(FLOAT_CASES)
def powers_and_logarithms(b):
    x = b.stem(11)
    positive = b.raw(ops.Activation("softplus"), b.affine(x, 3))
    curves = [b.raw(ops.Activation(name), x) for name in ("exp", "erf", "sin", "cos")]
    cubes = b.raw(ops.WithConstant("power", np.resize(np.float32([3, 2, 0, 1]), 11)), x)
    powers = b.raw(ops.Combine("power"), b.affine(positive, 0.1, 0.5), x)
    return b.finish(*curves, b.raw(ops.Activation("log"), positive), cubes, powers)


@_in(EXACT_CASES)
def resamplings_and_ranks(b):
    x = b.raw(ops.Activation("round"), b.input((37, 5, 6)))
    results = [b.raw(ops.TopK(count, numbers), x) for count, numbers in ((1, True), (5, False))]
    results.append(b.raw(ops.TopK(9, True), b.reshape(x, 37 * 30)))
    for axis, length in enumerate(x.shape):
        positions = b.random.integers(-1, length, (9, 3), np.int32)
        weights = b.random.normal(size=(9, 3)).astype(np.float32)
        results.append(b.relu(b.raw(ops.Resample(axis, positions, weights, 0.5), x)))
        results.append(b.raw(ops.Resample(axis, positions[:, axis:], None, -np.inf), x))
    rows = ops.Resample(2, np.int32([[2], [0], [-1], [1]]), None, 7.0)
    return b.build(*results, b.raw(rows, b.reshape(x, (37, 2, 3, 5))))


@_in(EXACT_CASES)
def gathers_and_scatters(b):
    """About a fifth of the positions name no pixel, and many name the same one."""
    x = b.affine(b.input((3, 5, 7)), 1.5)
    wide = b.concatenate(*(b.affine(x, scale) for scale in (1, -2, 0.7, 3)))
    each = b.affine(b.max_pool(wide, 2, stride=1), 3, 8)
    shared = b.slice(each, 1, 2)
    updates = b.max_pool(b.affine(wide, -0.5, 0.25), 2, stride=1)
    results = [b.raw(ops.Gather(), wide, positions) for positions in (each, shared)]
    for number, reduction in enumerate(REDUCTIONS):
        results.append(b.raw(ops.Scatter(reduction), wide, (each, shared)[number % 2], updates))
    return b.build(b.concatenate(*results[:2]), b.slice(results[2], 3, 11), *results[3:])


@_in(EXACT_CASES)
def suppressions(b):
    x = b.input((3, 9, 11))
    low, scores = b.slice(x, 0, 2), b.raw(ops.Activation("round"), b.affine(x, 4))
    boxes = b.concatenate(low, b.add(b.affine(low, 1, 0.5), b.relu(b.slice(x, 1, 3))))
    some = b.raw(ops.Activation("sqrt"), scores)  # NaN where it is negative
    return b.build(
        b.raw(ops.Suppress(99, 0.3), boxes, some), b.raw(ops.Suppress(40, 0.5), boxes, scores)
    )


@_in(EXACT_CASES)
def grouped_and_dilated_signs(b):
    def signs(x, channels, groups=1, size=3, **options):
        weights = b.random.normal(size=(channels, x.shape[0] // groups, size, size))
        return b.binary_conv(x, weights, groups=groups, **options)

    def bits(sums):
        return b.sign(b.affine(sums, np.resize([1, -1, 0.5], sums.shape[0]), 0.5))

    x = bits(signs(b.input((3, 9, 10)), 192, groups=3, dilation=(1, 2), padding=(1, 2)))
    x = bits(signs(x, 128, groups=2, padding=1, pad_value=1))
    x = bits(signs(x, 256, groups=4, size=1))
    x = bits(signs(x, 256, groups=2, dilation=2, padding=2, pad_value=-1))
    x = bits(signs(x, 33, dilation=(3, 1), padding=(3, 1), stride=(1, 2)))
    narrow = [signs(x, 33, groups=11, padding=1, pad_value=value) for value in (-1, 0, 1)]
    return b.finish(*narrow, signs(x, 33, groups=33))


@_in(FLOAT_CASES)
def stems_with_overlapping_pools(b):
    x = b.input((3, 22, 26))
    pooled = b.max_pool(b.relu(b.floats(x, 40, 7, stride=2)), 3, stride=2, padding=1)
    means = b.mean_pool(b.floats(x, 9, (2, 3), dilation=2), 3, stride=2, padding=1, count_padding=0)
    unpadded = b.max_pool(b.floats(x, 5), 3, stride=2, ceil_mode=True)
    after = b.floats(b.leaky_relu(b.affine(pooled, -0.5, 1)), 8)
    return b.finish(after, pooled, b.tanh(means), unpadded)


@_in(FLOAT_CASES)
def blurred_pools(b):
    x = b.stem(44, (10, 13))
    plain = b.depthwise(b.max_pool(x, 2, stride=1), stride=2)
    padded = b.depthwise(b.max_pool(x, (1, 3), stride=1, padding=(0, 1)), padding=(0, 0, 1, 1))
    return b.finish(plain, padded)


@_in(EXACT_CASES)
def fixed_point_blocks(b):
    x = b.rescale(b.raw(ops.Quantize(64.0, 128), b.input((3, 9, 11))), 1, 0, 0, 1, 255, True)
    x = b.rescale_to_fill(b.rescale_to_fill(b.sums(x, 37), 2**15 - 1), 255)
    total = b.add(b.rescale_to_fill(b.sums(x, 37), 2**29), b.rescale(x, 2**21, -(2**28)))
    y = b.rescale(
        b.max_pool(b.rescale(total, low=0), 2, ceil_mode=True), 1, 2**19, 20, 0, 255, True
    )
    rising = b.rescale(b.sums(y, 9), np.arange(9), np.arange(9) - 4, 3, -20_000, 90_000)
    return b.finish(b.max_pool(rising, 2), b.integer_mean(y, 2, 1), b.integer_mean(total, (9, 11)))


@_in(EXACT_CASES)
def fixed_point_extremes(b):
    x, most = b.quantize(b.input((3, 6, 7))), 2**31 - 1
    full = b.rescale_to_fill(sums := b.sums(x, 11), most)
    factors, biases = np.resize([most, -most - 1, 0], 11), np.resize([2**61, -(2**61), -1, 0], 11)
    shifted = [b.rescale(full, factors, biases, shift) for shift in (0, 31, 33, 62)]
    narrow = [b.rescale(sums, -1, 0, 40), b.rescale(x, 2**24 - 1, -(2**31) + 1)]
    means = [b.integer_mean(full, 2, 2), b.integer_mean(sums, (3, 2), (1, 2))]
    return b.finish(*shifted, *narrow, *means, b.max_pool(full, 3, stride=2, padding=1))


@_in(EXACT_CASES)
def int8_depthwise_windows(b):
    x = b.requantized(b.quantize(b.input((3, 15, 6))), 43, 1)
    narrow = b.requantized(b.raw(ops.Slice(0, 12), x), 12, 7, groups=12, stride=(1, 2))
    return b.finish(
        b.sums(x, 43, groups=43),
        b.sums(x, 43, 5, groups=43, stride=2, padding=(2, 1, 0, 3)),
        b.max_pool(b.sums(narrow, 12, 2, groups=12, dilation=(2, 1)), 2),
        b.sums(narrow, 12, 4, groups=12, dilation=(1, 2), padding=(0, 4, 1, 2)),
    )


@_in(EXACT_CASES)
def bytes_that_several_stages_widen(b):
    x = b.requantized(b.quantize(b.input((3, 4, 6))), 12)
    wide = b.raw(ops.Normalize(np.full(12, 100, "f"), np.full(12, 2**-5, "f")), x)
    gate = b.scaled(b.sums(b.max_pool(x, (4, 6)), 12, 1))
    late = b.add(b.add(b.scaled(b.sums(x, 12, 1)), wide), b.multiply(wide, wide))
    return b.finish(b.multiply(wide, gate), b.mean_pool(wide, 2), late)
