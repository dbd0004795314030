"""The reference, against PyTorch and against values worked out by hand."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

import popcnn
from popcnn.graph import operations as ops
from popcnn.graph.tensor import BINARY, FLOAT32, UINT8, Format, TensorType
from popcnn.graph.weights import Weights
from popcnn.graph.window import Window
from tests.support import assert_close
from tests.support.number_cases import NumberSketch


def apply(make, *arrays):
    b = NumberSketch()
    arrays = [np.asarray(x, np.float32) for x in arrays]
    model = b.build(make(b, *(b.input(x.shape[1:]) for x in arrays)))
    return model.compile("reference")(*arrays)


def signs(x):
    return torch.tensor(np.where(x >= 0, 1.0, -1.0))


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_convolution(seed, binary):
    random = np.random.default_rng(seed)
    size, stride = random.integers(1, 6, 2), random.integers(1, 4, 2).tolist()
    top, left, bottom, right = padding = random.integers(0, [*size, *size]).tolist()
    x, weights = random.integers(-99, 99, (2, 3, 9, 7)) / 64, random.integers(-2, 2, (5, 3, *size))

    def make(b, x):
        return b.binary_conv(b.sign(x) if binary else x, weights, stride=stride, padding=padding)

    padded = functional.pad(signs(x) if binary else torch.tensor(x), (left, right, top, bottom))
    result = apply(make, x)
    assert result.dtype == (np.int32 if binary else np.float32)
    np.testing.assert_array_equal(result, functional.conv2d(padded, signs(weights), stride=stride))


def test_a_dense_layer_flattens_channels_first():
    random = np.random.default_rng(0)
    x, weights = random.integers(-99, 99, (2, 4, 3, 3)) / 64, random.normal(size=(5, 36))
    result = apply(lambda b, x: b.binary_dense(x, weights), x)
    np.testing.assert_array_equal(result, x.reshape(2, 36) @ signs(weights).numpy().T)


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_max_pool(ceil_mode):
    x = np.random.default_rng(0).normal(-3, size=(2, 2, 7, 10)).astype(np.float32)
    for size, stride in itertools.product([1, 2, 3, (4, 2), 7], [None, 1, 2, (3, 5)]):
        b = popcnn.Builder()
        pooled = b.max_pool(b.input(x.shape[1:]), size, stride=stride, ceil_mode=ceil_mode)
        expected = functional.max_pool2d(torch.tensor(x), size, stride, ceil_mode=ceil_mode)
        np.testing.assert_array_equal(b.build(pooled).compile("reference")(x), expected)


def test_a_tie_is_positive_and_nan_is_negative():
    x = [[0.0, -0.0, np.nan, 0.5, 0.49, np.inf, -np.inf]]
    bits = apply(lambda b, x: b.sign(x, [0, 0, -np.inf, 0.5, 0.5, np.inf, -np.inf]), x)
    assert bits.tolist() == [[1, 1, -1, 1, -1, 1, 1]]


def test_affine_rounds_the_product_before_it_adds():
    near_one = 1 + 2**-12  # its square is 1 + 2**-11 + 2**-24, and float32 drops the last term
    assert apply(lambda b, x: b.affine(x, near_one, -1), [[near_one]]).item() == 2**-11


def test_add_takes_the_first_channels():
    total = apply(lambda b, x, y: b.add(x, y, channels=2), [[1, 2, 3]], [[10, 20, 30, 40]])
    assert total.tolist() == [[11, 22, 3]]


def test_truncate_goes_toward_zero_and_saturates():
    integers = apply(lambda b, x: b.truncate(x), [[1.9, -1.9, np.nan, np.inf, -1e30]])
    assert integers.tolist() == [[1, -1, 0, 2**24, -(2**24)]]


def test_pixels_are_normalised_by_channel():
    b = popcnn.Builder()
    model = b.build(b.affine(b.input((2, 1, 2)))).with_preprocessing(mean=[1, 2], scale=[2, -1])
    floats = model.compile("reference")(np.uint8([[[[0, 10], [255, 20]]]]))
    assert floats.tolist() == [[[[-2, 508]], [[-8, -18]]]]


def draw(*shape):
    return torch.tensor(np.random.default_rng(shape).normal(0, 3, shape), dtype=torch.float32)


def rows_first(x):
    """From PyTorch's pixel_unshuffle, whose channel is the slowest axis of a block."""
    return x.unflatten(1, (-1, 4)).transpose(1, 2).flatten(1, 2)


def darknet_reorg(x):
    _, channels, height, width = x.shape
    source, groups = x.reshape(len(x), channels // 4, 2 * height, 2 * width), channels // 4
    c, h, w = np.indices(x.shape[1:])
    moved = source[:, c % groups, 2 * h + c // groups // 2, 2 * w + c // groups % 2]
    return moved.reshape(len(x), 4 * channels, height // 2, width // 2)


FILTERS, BIAS, SLOPES, MATRIX = draw(6, 8, 3, 2), draw(6), draw(8), draw(6, 8 * 6 * 10)
EACH = draw(8, 1, 5, 3)
LAYERS = {
    "conv": (
        lambda b, x: b.conv(x, FILTERS, BIAS, stride=(2, 1), padding=(0, 1, 4, 3), dilation=(1, 2)),
        lambda x: functional.conv2d(
            functional.pad(x, (1, 3, 0, 4)), FILTERS, BIAS, (2, 1), 0, (1, 2)
        ),
    ),
    "true convolution": (
        lambda b, x: b.conv(x, FILTERS, padding=(2, 1), flip=True),
        lambda x: functional.conv_transpose2d(x, FILTERS.transpose(0, 1)),
    ),
    "groups": (
        lambda b, x: b.conv(x, FILTERS[:, :4], groups=2),
        lambda x: functional.conv2d(x, FILTERS[:, :4], groups=2),
    ),
    "depthwise": (
        lambda b, x: b.depthwise_conv(x, EACH[:, 0], SLOPES, stride=2, dilation=2),
        lambda x: functional.conv2d(x, EACH, SLOPES, 2, (4, 2), 2, 8),
    ),
    "dense": (
        lambda b, x: b.dense(x, MATRIX, BIAS),
        lambda x: functional.linear(x.flatten(1), MATRIX, BIAS),
    ),
    "signs in the padding": (
        lambda b, x: b.relu(b.binary_conv(b.sign(x), FILTERS, padding=1, pad_value=1)),
        lambda x: functional.conv2d(
            functional.pad(x.sign(), [1] * 4, value=1), FILTERS.sign()
        ).relu(),
    ),
    "relu": (lambda b, x: b.relu(x), torch.relu),
    "clip": (lambda b, x: b.clip(x, -1, 2), lambda x: x.clamp(-1, 2)),
    "clip above": (lambda b, x: b.clip(x, high=2), lambda x: x.clamp(max=2)),
    "leaky": (lambda b, x: b.leaky_relu(x), lambda x: functional.leaky_relu(x, 0.1)),
    "prelu": (lambda b, x: b.leaky_relu(x, SLOPES), lambda x: functional.prelu(x, SLOPES)),
    "sigmoid": (lambda b, x: b.sigmoid(x), torch.sigmoid),
    "tanh": (lambda b, x: b.tanh(x), torch.tanh),
    "swish": (lambda b, x: b.swish(x), functional.silu),
    "mish": (lambda b, x: b.mish(x), functional.mish),
    "multiply": (lambda b, x: b.multiply(x, b.sign(x)), torch.abs),
    "gate": (lambda b, x: b.multiply(x, b.global_pool(x)), lambda x: x * x.mean((2, 3), True)),
    "padded max pool": (
        lambda b, x: b.max_pool(x, 3, stride=2, padding=1, ceil_mode=True),
        lambda x: functional.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    ),
    "mean pool": (
        lambda b, x: b.mean_pool(x, (3, 4), padding=1),
        lambda x: functional.avg_pool2d(x, (3, 4), padding=1),
    ),
    "mean of the inside": (
        lambda b, x: b.mean_pool(x, 3, stride=1, padding=1, count_padding=False),
        lambda x: functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    ),
    "slice and concatenate": (
        lambda b, x: b.concatenate(b.slice(x, 5, 7), x),
        lambda x: torch.cat([x[:, 5:7], x], 1),
    ),
    "upsample": (
        lambda b, x: b.upsample(x, (2, 3)),
        lambda x: functional.interpolate(x, scale_factor=(2, 3)),
    ),
    "reshape": (lambda b, x: b.reshape(x, (4, 3, 40)), lambda x: x.reshape(-1, 4, 3, 40)),
    "space to depth": (
        lambda b, x: b.space_to_depth(x),
        lambda x: rows_first(functional.pixel_unshuffle(x, 2)),
    ),
    "reorg": (lambda b, x: b.reorg(x), darknet_reorg),
    "softmax": (lambda b, x: b.softmax(b.affine(x, 64)), lambda x: (64 * x).softmax(1)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_float_layers(name):
    (make, expected), x = LAYERS[name], draw(2, 8, 6, 10)
    assert_close(apply(make, x), expected(x).numpy())


@pytest.mark.parametrize("scores", ["sigmoid", "softmax"])
def test_decoded_boxes(scores):
    x, anchors = draw(2, 2 * 8, 3, 5), torch.tensor([[0.1, 0.2], [0.5, 0.3]])
    boxes = apply(lambda b, x: b.decode_boxes(x, anchors, class_scores=scores, scale_xy=1.2), x)
    assert boxes.shape == (2, 3, 5, 2, 8)
    for image, row, column, anchor in np.ndindex(boxes.shape[:-1]):
        raw = x[image, 8 * anchor : 8 * anchor + 8, row, column]
        centre = (torch.tensor([column, row]) + 1.2 * raw[:2].sigmoid() - 0.1) / torch.tensor(
            [5, 3]
        )
        classes = raw[5:].softmax(0) if scores == "softmax" else raw[5:].sigmoid()
        box = torch.cat([centre, raw[2:4].exp() * anchors[anchor], raw[4:5].sigmoid(), classes])
        np.testing.assert_allclose(boxes[image, row, column, anchor], box, 1e-5, 1e-7)


def test_bytes_round_to_even_and_saturate():
    x = [[0.25, 0.75, -0.25, -5.3, 122.5, 122.76, np.inf, -np.inf, np.nan]]
    quantized = apply(lambda b, x: b.raw(ops.Quantize(2.0, 10), x), x)
    assert quantized.dtype == np.uint8
    assert quantized.tolist() == [[10, 12, 10, 0, 255, 255, 255, 0, 0]]


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_int8_sums_leave_out_the_zero_point_and_the_padding(groups):
    random = np.random.default_rng(groups)
    x = random.integers(0, 256, (2, 4, 5, 7))
    weights = random.integers(-128, 128, (8, 3, 3, 4 // groups), np.int8)
    product = ops.Conv(Weights.of(weights), Window((3, 3), (1, 2), (1, 1), (1, 1)), groups, zero=77)
    sums = apply(lambda b, x: b.raw(product, b.raw(ops.Quantize(1.0, 0), x)), x)
    filters = torch.tensor(weights).permute(0, 3, 1, 2).long()
    expected = functional.conv2d(torch.tensor(x - 77), filters, None, (1, 2), 1, 1, groups)
    np.testing.assert_array_equal(sums, expected.int().numpy(), strict=True)


def test_a_rescaling_floors_and_saturates():
    def rescaled(b, x):
        return b.rescale(b.truncate(x), [3, -(2**30)], [2, 2**40], 2, -5, 2**31 - 1)

    x = [[1, 1024], [-1, 1023], [-2, 1016], [-9, 1025]]
    assert apply(rescaled, x).tolist() == [[1, 0], [-1, 2**28], [-1, 2**31 - 1], [-5, -5]]


def test_a_mean_of_integers_rounds_ties_up():
    x = [[[[1, 2, -3, -2, -2, 6]]]]
    means = apply(lambda b, x: b.integer_mean(b.truncate(x), (1, 2)), x)
    assert means.tolist() == [[[[2, 0, -2, -2, 2]]]]


def test_a_threshold_takes_30_bits():
    with pytest.raises(popcnn.ModelError, match=r"past the limit of 2\*\*30"):
        ops.Threshold(np.zeros(1, "f")).infer([TensorType(Format.symmetric(2**30), (1,))])


HEAVY = np.full((2, 200, 200, 2), 127, np.int8)
SAME = ops.Rescale(np.int32([1]), np.int64([0]), 0, 0, 255)


@pytest.mark.parametrize(
    ("operation", "kind", "message"),
    [
        (ops.Quantize(0.0, 0), FLOAT32, "factor must be positive"),
        (ops.Quantize(1e39, 0), FLOAT32, "factor must be finite"),
        (ops.Quantize(1.0, 256), FLOAT32, "zero point is from 0 to 255"),
        (ops.Quantize(1.0, 0), BINARY, "needs float32, but its input is bits"),
        (ops.Quantize(1.0, 0, 256), FLOAT32, "highest level is from 1 to 255"),
        (ops.MultiThreshold(np.zeros((16, 2), "f")), FLOAT32, "1 to 15 rows"),
        (ops.Conv(Weights.of(HEAVY.astype("f")), None), UINT8, "needs float32"),
        (ops.Conv(Weights.of(HEAVY > 0), None, zero=3), FLOAT32, "can have no zero point"),
        (ops.Conv(Weights.of(HEAVY), None), UINT8, "sums can reach 2,590,800,000"),
        (SAME, FLOAT32, "needs integer or uint8"),
        (replace(SAME, factors=np.int32([1, 2, 3])), UINT8, "needs 1 or 2 int32 factors"),
        (replace(SAME, biases=np.int64([-(2**63)])), UINT8, "biases must be at most"),
        (replace(SAME, shift=63), UINT8, "shift is from 0 to 62"),
        (replace(SAME, low=-1, gives_bytes=True), UINT8, "from 0 to 255, not -1"),
        (replace(SAME, low=256), UINT8, "limits must be in order"),
        (ops.IntegerMean(Window((2, 2))), FLOAT32, "needs integer or uint8"),
        (ops.IntegerMean(Window((2, 2), pad_after=(0, 1))), UINT8, "cannot be padded"),
        (ops.Activation("gelu"), FLOAT32, "unknown function 'gelu'"),
        (ops.MeanPool(Window((2, 2))), UINT8, "needs float32"),
        (ops.MaxPool(Window((2, 2), dilation=(2, 2))), FLOAT32, "can be dilated"),
        (ops.Rearrange((2,), (2,), (80_000,)), FLOAT32, "cannot arrange"),
        (ops.Rearrange((2,), (2,), (-1,)), FLOAT32, "cannot arrange"),
    ],
)
def test_operations_that_no_builder_method_makes_are_checked_too(operation, kind, message):
    with pytest.raises(popcnn.ModelError, match=message):
        operation.infer([TensorType(kind, (2, 200, 200))])
