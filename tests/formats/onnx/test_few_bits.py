"""ONNX files with few-bit layers: ONNX Runtime's answers, narrow kernels and small files."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import popcnn
from tests.formats.onnx.graphs import Sketch, assert_as_runtime, imported
from tests.support import precisions


def stages(model):
    return [stage for stage in model.compile("reference").summary().stages if stage.macs]


def newest(sketch, *outputs):
    proto = sketch.model(*outputs)
    proto.ir_version = onnx.helper.find_min_ir_version_for(proto.opset_import)
    return proto


def levels(s, dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return s.random.integers(limits.min, limits.max + 1, shape).astype(dtype)


def steps(s, *shape):
    return s.random.uniform(0.01, 0.02, shape).astype(np.float32)


def quantized(s, x, dtype, zero=0):
    grid = 0.3, np.array(zero, dtype)
    return s.DequantizeLinear(s.QuantizeLinear(x, *grid), *grid)


def sign(s, x):
    return s.Where(s.GreaterOrEqual(x, 0.0), 1.0, -1.0)


def signs(s, *shape):
    return np.where(s.normal(*shape) > 0, np.float32(0.03), np.float32(-0.03))


def saved_bits(model, tmp_path, weights, filters):
    """For each weight, without the header and 24 bytes a filter. The saved model is the same."""
    model.save(path := tmp_path / "net.popcnn")
    x = np.random.default_rng(0).standard_normal((1, *model.input_shapes[0]), np.float32)
    np.testing.assert_array_equal(*(m.compile("reference")(x) for m in (model, popcnn.load(path))))
    content = path.read_bytes()
    return 8 * (len(content) - int.from_bytes(content[:8], "little") - 24 * filters) / weights


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "uint2"])
def test_qdq_of_four_and_two_bits(name):
    s, dtype, bits = Sketch(opset=25), getattr(ml_dtypes, name), name[-1]
    x = s.input(1, 6, 6, 5)
    for _ in range(2):
        weights = levels(s, getattr(ml_dtypes, f"int{bits}"), 6, 6, 3, 3)
        filters = s.DequantizeLinear(weights, 9 * steps(s, 6), axis=0)
        x = s.Conv(quantized(s, x, dtype, 1), filters, s.normal(6), pads=[1] * 4)
    model = assert_as_runtime(newest(s, x), s.normal(1, 6, 6, 5), device="cpu")
    assert precisions(model) == [f"uint{bits} x int{bits}"] * 2
    assert stages(model)[0].steps == ("conv3x3", "affine", "quantize")


def test_a_quantizer_may_name_its_type_in_place_of_a_zero_point():
    s = Sketch(opset=21)
    whole = s.QuantizeLinear(s.input(1, 9), 0.1, output_dtype=onnx.TensorProto.INT4)
    y = s.MatMul(s.DequantizeLinear(whole, 0.1), signs(s, 9, 3))
    model = assert_as_runtime(newest(s, y), s.normal(1, 9))
    assert precisions(model) == ["uint4 x bits"]


def test_calibration_keeps_weights_that_are_quantised_already(tmp_path):
    s = Sketch(opset=21)
    filters = s.DequantizeLinear(levels(s, ml_dtypes.int4, 16, 64, 3, 3), steps(s, 16), axis=0)
    model, x = imported(newest(s, s.Conv(s.input(1, 64, 5, 5), filters))), s.normal(8, 64, 5, 5)
    int8 = popcnn.quantize(model, x, device="reference").model
    assert precisions(int8) == ["int8 x int8"]
    assert saved_bits(int8, tmp_path, 16 * 576, 16) <= 4
    found, wanted = (each.compile("reference")(x) for each in (int8, model))
    assert np.linalg.norm(found - wanted) < 0.015 * np.linalg.norm(wanted)


@pytest.mark.parametrize("source", ["floats", "levels", "bits"])
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("name", ["uint2", "int4", "uint8"])
def test_weights_are_saved_at_their_own_width(name, has_zeros, source, tmp_path):
    s, dtype = Sketch(opset=25), getattr(ml_dtypes, name, np.uint8)
    x = s.input(1, 64, 3, 3)
    x = {"floats": x, "levels": quantized(s, x, np.uint8, 9), "bits": sign(s, x)}[source]
    zeros = levels(s, dtype, 16) if has_zeros else np.zeros(16, dtype)
    filters = s.DequantizeLinear(levels(s, dtype, 16, 64, 3, 3), steps(s, 16), zeros, axis=0)
    normalized = s.Mul(s.Conv(x, filters, pads=[1] * 4), s.normal(16, 1, 1))
    model = assert_as_runtime(newest(s, normalized), s.normal(1, 64, 3, 3))
    assert saved_bits(model, tmp_path, 16 * 576, 16 + 8) <= 1.02 * int(name[-1])
    assert all(("float" in each) == (source == "floats") for each in precisions(model))


def test_tiny_float_weights_beside_a_large_one_are_not_taken_for_zeros():
    s = Sketch()
    weights = np.float32([0.7, *(1e-7 * s.normal(63))])[:, None]
    assert_as_runtime(s.model(s.MatMul(s.input(1, 64), weights)), np.float32([[0, *[1e7] * 63]]))


def test_weights_with_a_scale_for_each_block(tmp_path):
    s = Sketch(opset=21)
    parts = levels(s, ml_dtypes.uint4, 256, 9), steps(s, 4, 9), levels(s, ml_dtypes.uint4, 4, 9)
    y = s.MatMul(s.input(1, 256), s.DequantizeLinear(*parts, axis=0, block_size=64))
    model = assert_as_runtime(newest(s, y), s.normal(1, 256))
    assert saved_bits(model, tmp_path, 256 * 9, 2 * 9) <= 4
    assert stages(model)[0].note.endswith("16 levels, but a scale for each block of input channels")


@pytest.mark.parametrize(
    ("size", "stride", "pad", "extra", "groups"),
    [(2, 2, 0, 0, 1), (3, 2, 1, 1, 1), (4, 2, 1, 0, 1), (5, 3, 2, 1, 2), (3, 1, 1, 0, 1)],
)
def test_transposed_binary_convolutions_are_binary(size, stride, pad, extra, groups, tmp_path):
    s = Sketch()
    weights = signs(s, 128, 6, size, size)
    geometry = {"strides": [stride] * 2, "pads": [pad] * 4, "output_padding": [extra] * 2}
    x = sign(s, s.input(1, 128, 4, 5))
    y = s.ConvTranspose(x, weights, s.normal(6 * groups), group=groups, **geometry)
    model = assert_as_runtime(s.model(y), s.normal(1, 128, 4, 5), device="cpu")
    assert set(precisions(model)) == {"bits x bits"}
    assert saved_bits(model, tmp_path, weights.size, 6 * groups * stride**2 + 20) <= 1


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_transposed_windows_that_reach_past_the_map_keep_their_answers(size):
    s = Sketch()
    x = sign(s, s.input(1, 9, 3, 4))
    forms = [{"strides": [2, 3]}, {"strides": [2, 2], "dilations": [2, 3], "pads": [0, 1, 1, 0]}]
    outputs = [s.ConvTranspose(x, signs(s, 9, 2, size, size), **form) for form in forms]
    assert_as_runtime(s.model(*outputs), s.normal(1, 9, 3, 4))


def test_a_depthwise_binary_convolution_sums_integers_and_takes_one_bit(tmp_path):
    s = Sketch()
    y = s.Conv(sign(s, s.input(1, 64, 5, 5)), signs(s, 64, 1, 5, 5), group=64, pads=[2] * 4)
    model = assert_as_runtime(s.model(y), s.normal(1, 64, 5, 5), device="cpu")
    assert [stage.parameter_bytes for stage in stages(model)] == [64 * 25 // 8 + 64 * 8]


def _of(s, values):
    return s.random.choice(np.float32(values), (4, 16, 3, 3))


def _two_bits(s, x):
    return s.Clip(s.Round(x), 0.0, 3.0)


UNEVEN = "its weights have 4 values a filter, but they are unevenly spaced"
WIDER = [
    (lambda s, x: (_two_bits(s, x), _of(s, [-1, -0.3, 0.3, 1]) ** 3), UNEVEN),
    (lambda s, x: (_two_bits(s, x), _of(s, [-1, -0.1, 0.1, 1])), UNEVEN),
    (lambda s, x: (x, _of(s, [-1, 0, 1])), "3 levels, but its input is not quantised"),
    (lambda s, x: (_two_bits(s, x), s.normal(4, 16, 3, 3)), "its weights are not quantised"),
    (lambda s, x: (_two_bits(s, x), _of(s, range(-32, 32))), "its weights need 6 bits"),
    (lambda s, x: (quantized(s, x, np.uint8), _of(s, [-1, 0, 1])), "its input has 8 bits"),
    (
        lambda s, x: (s.Mul(_two_bits(s, x), steps(s, 16, 1, 1)), _of(s, [-1, 0, 1])),
        "steps that differ by channel",
    ),
]


@pytest.mark.parametrize(("operands", "reason"), WIDER)
def test_a_layer_that_runs_wider_says_why(operands, reason):
    s = Sketch()
    (stage,) = stages(imported(s.model(s.Conv(*operands(s, s.input(1, 16, 4, 4))))))
    assert stage.note.startswith("not few-bit: ") and reason in stage.note


def test_cnv_of_two_bits_is_small(shared, tmp_path):
    model = popcnn.load(shared / "data/bnn-pynq/cnvW2A2.onnx.gz")
    model.save(tmp_path / "cnv.popcnn")
    assert (tmp_path / "cnv.popcnn").stat().st_size < 350_000
    assert precisions(model)[1:] == ["uint2 x ternary"] * 8
