import numpy as np
import pytest

from popcnn import Builder, ModelError
from tests.support import precisions

FILTERS = np.ones((4, 3, 3, 3))


def test_layers_are_numbered_by_kind_and_know_their_shapes():
    b = Builder()
    x = b.sign(b.binary_conv(b.input((3, 8, 9)), FILTERS, stride=(1, 2), padding=1))
    y = b.sign(b.binary_dense(x, np.ones((6, 160)), name="head"))
    assert (x.name, x.shape, y.name, y.shape) == ("sign1", (4, 8, 5), "sign2", (6,))
    assert b.build(x, y).output_shapes == ((4, 8, 5), (6,))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda b, x: b.binary_conv(x, FILTERS * np.nan), "'conv1': its weights hold NaN"),
        (lambda b, x: b.binary_conv(x, FILTERS[0]), r"\(out, in, height, width\)"),
        (lambda b, x: b.binary_conv(x, FILTERS[:, :2]), "3 input channels"),
        (lambda b, x: b.binary_conv(x, FILTERS[:0]), "empty"),
        (lambda b, x: b.binary_conv(x, np.ones((1, 3, 9, 9))), "larger than its 8x8 input"),
        (lambda b, x: b.binary_conv(x, FILTERS, stride=0), "size and stride"),
        (lambda b, x: b.binary_conv(x, FILTERS, stride=1.5), "whole numbers"),
        (lambda b, x: b.binary_conv(x, FILTERS, padding="same"), "whole numbers"),
        (lambda b, x: b.binary_conv(x, FILTERS, padding=(1, 1, 1)), "one, two or four"),
        (lambda b, x: b.binary_conv(x, FILTERS, padding=3), "less than the window's size"),
        (lambda b, x: b.binary_dense(x, np.ones((2, 5))), "take 5 values.*has 192"),
        (lambda b, x: b.binary_dense(x, [[1], [1, 2]]), "not an array"),
        (lambda b, x: b.binary_dense(x, "weights.npy"), "real numbers"),
        (lambda b, x: b.integer_conv(x, FILTERS / 2), "whole numbers from -128 to 127.*0.5"),
        (lambda b, x: b.integer_conv(x, FILTERS * 128), "whole numbers from -128 to 127.*128"),
        (lambda b, x: b.integer_conv(x, FILTERS[:0]), "empty"),
        (lambda b, x: b.integer_conv(b.quantize(x, high=3), FILTERS, zero=4), "0 to 3, not 4"),
        (lambda b, x: b.quantize(x, high=256), "highest level is from 1 to 255"),
        (lambda b, x: b.multi_threshold(x, range(16)), "1 to 15 rows of thresholds"),
        (lambda b, x: b.multi_threshold(x, np.ones((2, 3))), "3 float32 thresholds"),
        (lambda b, x: b.sign(x, [1, 2]), "3 float32 thresholds"),
        (lambda b, x: b.sign(x, [0, np.nan, 0]), "nan at channel 1"),
        (lambda b, x: b.sign(b.sign(x)), "its input is bits"),
        (lambda b, x: b.affine(x, 1e39), "inf at channel 0"),
        (lambda b, x: b.max_pool(b.input((5,)), 1), "needs a map"),
        (lambda b, x: b.add(x, b.max_pool(x, 2)), r"\(3, 4, 4\).*\(3, 8, 8\)"),
        (lambda b, x: b.add(x, x, channels=4), "adds 4 channels"),
        (lambda b, x: b.add(x, x, channels=[]), "one number"),
        (lambda b, x: b.truncate(b.truncate(x)), "only floats"),
        (lambda b, x: b.sign(x, name=x.name), "same name"),
        (lambda b, x: b.sign(np.ones(3)), "this builder"),
        (lambda b, x: b.sign(Builder().input((3, 8, 8))), "this builder"),
        (lambda b, x: b.input((1, 3, 8, 8)), "channels, height, width"),
        (lambda b, x: b.input((3, 10**5, 10**5)), "past the limit"),
        (lambda b, x: b.binary_conv(x, FILTERS, pad_value=-1), "numbers with 0"),
        (lambda b, x: b.binary_conv(b.sign(x), FILTERS, pad_value=2), "-1, 0 or 1"),
        (lambda b, x: b.conv(x, FILTERS * np.inf), "'conv1': its weights hold NaN or infinity"),
        (lambda b, x: b.conv(x, FILTERS, [1, 2]), "4 float32 biases"),
        (lambda b, x: b.conv(x, FILTERS[:, :1], groups=3), "3 groups do not divide.*4 filters"),
        (lambda b, x: b.conv(x, FILTERS, groups=0), "0 groups"),
        (lambda b, x: b.conv(x, FILTERS, dilation=4), "9x9 window is larger than its 8x8"),
        (lambda b, x: b.conv(x, FILTERS, dilation=0), "dilation is from 1"),
        (lambda b, x: b.conv(x, FILTERS, padding=-1), "padding is at least 0"),
        (lambda b, x: b.conv(b.input((3,)), FILTERS), "needs a map"),
        (lambda b, x: b.depthwise_conv(x, FILTERS[:3]), "taps of 1 input channels"),
        (lambda b, x: b.dense(x, np.ones((2, 5))), "take 5 values.*has 192"),
        (lambda b, x: b.clip(x), "a low limit, a high one, or both"),
        (lambda b, x: b.clip(x, 6, 0), "in order"),
        (lambda b, x: b.clip(x, np.nan), "must be finite"),
        (lambda b, x: b.clip(x, [0, 1]), "low is one number"),
        (lambda b, x: b.leaky_relu(x, [1, 2]), "3 float32 slopes"),
        (
            lambda b, x: b.multiply(x, b.max_pool(x, 2)),
            r"\(3, 8, 8\) with one of shape \(3, 4, 4\)",
        ),
        (lambda b, x: b.mean_pool(x, 2, padding=2), "less than the window's size"),
        (lambda b, x: b.max_pool(x, 2, padding=(0, 0, 2, 2), ceil_mode=True), "less than the"),
        (lambda b, x: b.global_pool(b.input((3,))), "needs a map"),
        (lambda b, x: b.concatenate(), "at least one tensor"),
        (lambda b, x: b.concatenate([x, x]), "this builder"),
        (lambda b, x: b.concatenate(x, b.upsample(x)), r"\(3, 8, 8\).*\(3, 16, 16\)"),
        (lambda b, x: b.slice(x, 1, 4), "channels 1 up to 4, but its input has 3"),
        (lambda b, x: b.upsample(x, 0), "at least 1"),
        (lambda b, x: b.upsample(x, 10**5), "past the limit"),
        (lambda b, x: b.reshape(x, (5, 5)), r"cannot take the shape \(5, 5\)"),
        (lambda b, x: b.reshape(x, (-3, -64)), "all at least 1"),
        (lambda b, x: b.space_to_depth(x, 3), "stride 3 must divide"),
        (lambda b, x: b.reorg(x), "3 input channels must be a multiple of 4"),
        (lambda b, x: b.decode_boxes(x, [[1, 1]]), r"3 channels, but 1 anchors need"),
        (lambda b, x: b.decode_boxes(x, [1, 1]), "pairs of float32"),
        (lambda b, x: b.decode_boxes(x, [[1, np.nan]]), "anchors must be finite"),
        (lambda b, x: b.decode_boxes(x, [[1, 1]], class_scores="max"), "class scores are one of"),
        (lambda b, x: b.build(), "at least one output"),
        (lambda b, x: b.build(x), "not the name of a layer"),
        (lambda b, x: b.build([b.sign(x)]), "this builder"),
    ],
)
def test_errors_name_the_cause(make, message):
    b = Builder()
    with pytest.raises(ModelError, match=message):
        make(b, b.input((3, 8, 8)))


def test_an_error_names_its_layer_once():
    b = Builder()
    bits = b.sign(b.input((3, 8, 8)))
    with pytest.raises(ModelError, match=r"^layer 'last': it needs 3 float32 slopes"):
        b.leaky_relu(bits, [1, 2], name="last")


def test_a_model_keeps_its_own_copy_of_the_parameters():
    b, weights, scales = Builder(), np.ones((1, 2)), np.ones(1, np.float32)
    model = b.build(b.affine(b.binary_dense(b.input((2,)), weights), scales))
    weights[:], scales[:] = -1, 5
    assert model.compile("reference")(np.float32([[1, 2]])).item() == 3


def test_few_bit_layers_compute_what_their_docs_say():
    random, b = np.random.default_rng(0), Builder()
    filters, matrix = random.integers(-1, 2, (5, 6, 1, 1)), random.integers(-8, 8, (2, 80))
    thresholds = np.sort(random.integers(-6, 6, (5, 3)))
    levels = b.quantize(b.input((3, 4, 4)), 2, zero=4, high=7)
    sums = b.integer_conv(b.concatenate(levels, levels), filters, zero=4)
    model = b.build(b.integer_dense(b.multi_threshold(sums, thresholds), matrix, zero=1))
    assert precisions(model) == ["uint3 x ternary", "uint2 x int4"]

    x = random.standard_normal((2, 3, 4, 4), np.float32)
    sums = np.einsum(
        "nchw,fc->nfhw", np.tile(np.rint(2 * x).clip(-4, 3), (2, 1, 1)), filters[..., 0, 0]
    )
    counts = (sums[..., None] >= thresholds[:, None, None]).sum(-1)
    np.testing.assert_array_equal(model.compile("cpu")(x), (counts - 1).reshape(2, -1) @ matrix.T)
