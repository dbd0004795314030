"""The forms that operators had in earlier opsets, and settings that the node tests leave out."""

import itertools

import numpy as np
import pytest

from popcnn.backends.reference import evaluate
from popcnn.formats.onnx import import_onnx
from tests.formats.onnx.graphs import Sketch, assert_as_runtime, stages_of

SCALES = [1.0, 1.0, 2.0, 1.5]
FORMS = {
    "clip by attributes": (7, lambda s, x: s.Clip(x, min=-0.5, max=0.25)),
    "slice by attributes": (9, lambda s, x: s.Slice(x, starts=[1, -4], ends=[3, 99], axes=[1, 3])),
    "pad by attributes": (10, lambda s, x: s.Pad(x, pads=[0, 1, 2, -1, 0, 0, 1, 3], value=2.0)),
    "split by attribute": (11, lambda s, x: s.Split(x, axis=2, split=[2, 3], outputs=2)[1]),
    "squeeze by attribute": (11, lambda s, x: s.Squeeze(s.Unsqueeze(x, axes=[1, -1]), axes=[1])),
    "sum by attribute": (11, lambda s, x: s.ReduceSum(x, axes=[1, 3], keepdims=0)),
    "top by attribute": (9, lambda s, x: s.TopK(x, k=2, axis=2, outputs=2)[1]),
    "softmax over the last axes": (11, lambda s, x: s.Softmax(x, axis=2)),
    "log softmax over the last axes": (7, lambda s, x: s.LogSoftmax(x)),
    "dropout by attribute": (7, lambda s, x: s.Neg(s.Dropout(x, ratio=0.5))),
    "upsample by attribute": (7, lambda s, x: s.Upsample(x, scales=SCALES)),
    "linear upsample": (9, lambda s, x: s.Upsample(x, np.float32(SCALES), mode="linear")),
    "first linear resize": (10, lambda s, x: s.Resize(x, np.float32(SCALES), mode="linear")),
    "first resize, down": (10, lambda s, x: s.Resize(x, np.float32([1, 1, 0.6, 0.7]))),
    "batch norm by position": (
        7,
        lambda s, x: s.BatchNormalization(x, *np.abs(s.normal(4, 4, 5, 6)), spatial=0),
    ),
    "a pool of a pool's padding": (
        12,
        lambda s, x: s.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], auto_pad="SAME_LOWER"),
    ),
    "transposed, cropped past its filter": (
        11,
        lambda s, x: s.ConvTranspose(x, s.normal(4, 2, 2, 3), strides=[3, 2], pads=[3, 4, 2, 1]),
    ),
    "short integers wrap": (
        14,
        lambda s, x: s.Mul(s.Cast(s.Cast(s.Mul(x, 999.0), to=6), to=3), np.int8(7)),
    ),
    "lp pool": (11, lambda s, x: s.GlobalLpPool(x, p=3)),
}


@pytest.mark.parametrize("name", FORMS)
def test_form(name):
    opset, write = FORMS[name]
    s = Sketch(opset)
    assert_as_runtime(s.model(write(s, s.input("N", 4, 5, 6))), s.normal(2, 4, 5, 6))


@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_resizes(coordinates):
    rules = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
    modes = [{"mode": "linear"}, {"mode": "cubic"}, *({"nearest_mode": rule} for rule in rules)]
    for mode, sizes in itertools.product(modes, [(10, 12), (3, 4), (7, 9), (1, 13)]):
        s = Sketch(13)
        settings = {"coordinate_transformation_mode": coordinates, **mode}
        y = s.Resize(s.input(1, 2, 5, 6), "", "", [1, 2, *sizes], **settings)
        assert_as_runtime(s.model(y), s.normal(1, 2, 5, 6))


def test_a_whole_repetition_and_swish_cost_no_stage():
    s = Sketch()
    x = s.Conv(s.input("N", 2, 3, 3), s.normal(4, 2, 1, 1))
    y = s.Resize(s.Mul(x, s.Sigmoid(x)), "", np.float32([1, 1, 2, 3]))
    model = assert_as_runtime(
        s.model(s.Split(y, [1, 3], axis=1, outputs=2)[1]), s.normal(2, 2, 3, 3)
    )
    assert stages_of(model) == ["conv1x1 swish"]


@pytest.mark.parametrize("op_type", ["Add", "Sub", "Mul", "Div"])
def test_arithmetic_rounds_as_the_source_does(op_type):
    s = Sketch()
    x, step = s.input("N", 8, 9), getattr(s, op_type)
    proto = s.model(step(x, s.normal(8, 1)), step(s.normal(9), x))
    assert_as_runtime(proto, s.normal(3, 8, 9), tolerance=0)


def test_batch_norm_gives_its_bias_at_its_mean():
    s = Sketch()
    scale, bias, mean = s.normal(3, 50)
    y = s.BatchNormalization(s.input("N", 50), scale, bias, mean, np.abs(s.normal(50)))
    (result,) = evaluate(import_onnx(s.model(y), "sketch").graph, [mean[None]])
    np.testing.assert_array_equal(result[0], bias)
