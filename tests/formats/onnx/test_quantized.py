"""The int8 operators, beside ONNX Runtime."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

from popcnn.errors import ModelError
from popcnn.runtime.model import network_of
from tests.formats.onnx.graphs import Sketch, imported, runtime_outputs
from tests.transforms.recognize.plain import precisions

INT8 = "int8 x int8"


def exact_runtime(proto, x):
    """Without this setting, its kernels for AVX2 saturate. It needs the graph optimiser."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    name = session.get_inputs()[0].name
    return np.concatenate([session.run(None, {name: image[None]})[0] for image in x])


def with_runtime_domain(sketch, output):
    proto = sketch.model(output)
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return proto


def float_network():
    s = Sketch(opset=17)
    x = s.Relu(s.Conv(s.input(1, 3, 8, 8), s.normal(8, 3, 3, 3) / 5, s.normal(8), pads=[1] * 4))
    padded = s.Pad(x, [0, 0, 1, 1, 0, 0, 1, 1])
    branch = s.LeakyRelu(s.Conv(padded, s.normal(8, 1, 3, 3) / 3, group=8), alpha=0.1)
    gate = s.Sigmoid(s.Conv(s.GlobalAveragePool(branch), s.normal(8, 8, 1, 1) / 3))
    joined = s.Concat(s.Add(s.Mul(branch, gate), x), x, axis=1)
    pooled = s.AveragePool(
        s.MaxPool(joined, kernel_shape=[2, 2], strides=[2, 2]), kernel_shape=[3, 3]
    )
    hidden = s.MatMul(s.Flatten(pooled), s.normal(64, 16) / 8)
    proto = s.model(s.Softmax(s.Gemm(hidden, s.normal(10, 16) / 8, s.normal(10), transB=1)))
    proto.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return proto


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(
    ("activations", "weights", "per_channel"),
    [("QInt8", "QInt8", True), ("QUInt8", "QInt8", False), ("QUInt8", "QUInt8", True)],
)
def test_what_quantize_static_writes(tmp_path, form, activations, weights, per_channel):
    x = np.random.default_rng(1).standard_normal((40, 3, 8, 8), np.float32)
    feeds = ({"x0": image[None]} for image in x)
    onnx.save(float_network(), tmp_path / "float.onnx")
    quantization.quantize_static(
        tmp_path / "float.onnx",
        tmp_path / "int8.onnx",
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        quantization.QuantFormat[form],
        per_channel=per_channel,
        activation_type=quantization.QuantType[activations],
        weight_type=quantization.QuantType[weights],
    )
    proto = onnx.load(tmp_path / "int8.onnx")
    model = imported(proto)
    assert set(precisions(network_of(model).graph)) == {INT8}
    if form == "QDQ" or activations == "QInt8":
        expected = np.concatenate([runtime_outputs(proto, image[None])[0] for image in x])
    else:
        expected = exact_runtime(proto, x)
    errors = np.abs(model.compile("cpu" if per_channel else "reference")(x) - expected)
    assert (errors <= 1.001 / 255).mean() >= 0.99
    assert expected.std(axis=0).max() > 5 / 255


def test_the_trained_qlinear_model_equals_the_runtimes_exact_kernels(shared):
    proto = onnx.load(shared / "data/onnx/mnist-8.int8-qlinear.onnx")
    x = np.random.default_rng(0).random((30, 1, 28, 28), np.float32) ** 4
    np.testing.assert_array_equal(imported(proto).compile("reference")(x), exact_runtime(proto, x))


def _bytes(s, *shape):
    return s.random.integers(0, 256, shape, np.uint8)


def _grid(scale, zero):
    return np.float32(scale), np.uint8(zero)


RUNTIME = {"domain": "com.microsoft"}
LAYERS = {
    "integer convolution": lambda s, x: s.ConvInteger(
        x, _bytes(s, 4, 2, 3, 3), np.uint8(7), np.uint8(200), group=2, pads=[1, 0, 2, 1]
    ),
    "integer matrices": lambda s, x: s.MatMulInteger(x, _bytes(s, 4, 5), np.uint8(9), _bytes(s, 5)),
    "channels last": lambda s, x: s.QLinearConv(
        *(x, *_grid(0.1, 120), _bytes(s, 3, 4, 3, 3), *_grid(0.01, 128), *_grid(0.9, 100)),
        s.random.integers(-999, 999, 3, np.int32),
        channels_last=1,
        **RUNTIME,
    ),
    "pool with channels last": lambda s, x: s.QLinearGlobalAveragePool(
        x, *_grid(0.1, 3), *_grid(0.13, 5), channels_last=1, **RUNTIME
    ),
    "gemm to floats": lambda s, x: s.QGemm(
        *(s.Flatten(x), *_grid(0.5, 3), _bytes(s, 3, 64), np.float32([1, 2, 4]), _bytes(s, 3)),
        np.int32([5, -600, 7000]),
        transB=1,
        alpha=0.25,
        **RUNTIME,
    ),
    "where": lambda s, x: s.QLinearWhere(
        *(s.normal(1, 4, 4, 4) > 0, x, *_grid(0.1, 3), _bytes(s, 1, 4, 4, 4), *_grid(0.21, 90)),
        *_grid(0.17, 40),
        **RUNTIME,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_on_a_uint8_input_are_exact(name):
    s = Sketch(opset=17)
    proto = with_runtime_domain(s, LAYERS[name](s, s.input(1, 4, 4, 4, dtype=np.uint8)))
    x, model = _bytes(s, 1, 4, 4, 4), imported(proto)
    expected = runtime_outputs(proto, x)[0]
    np.testing.assert_array_equal(model.compile("reference")(x), expected, strict=True)
    assert set(precisions(network_of(model).graph)) <= {INT8}


def test_a_float8_grid_is_refused_by_name():
    s = Sketch(opset=21)
    y = s.QuantizeLinear(s.input(1, 4), 1.0, output_dtype=onnx.TensorProto.FLOAT8E5M2)
    with pytest.raises(ModelError, match=r"sketch.onnx.*quantizelinear0.*float8"):
        imported(s.model(s.DequantizeLinear(y, 1.0)))
