"""Operators of other domains, against their own runtimes or definitions."""

import numpy as np
import onnx
import pytest
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.transformation.channels_last import ConvertToChannelsLastAndClean
from qonnx.util.cleanup import cleanup_model

from tests.formats.onnx.graphs import Sketch, assert_as_runtime, imported, runtime_outputs
from tests.support import assert_close

FILTERS = np.random.default_rng(0).normal(size=(4, 4, 3, 3)).astype(np.float32)
BIAS, MATRIX = FILTERS[:, 0, 0, 0], FILTERS.reshape(-1, 4)[:5]
BYTES = np.uint8(40 * MATRIX + 128)


def in_domain(s, y, domain):
    s.nodes[-1].domain = domain
    proto = s.model(y)
    proto.opset_import.append(onnx.helper.make_opsetid(domain, 1))
    return proto


def fused_conv(activation, *values, adds=False):
    settings = {"activation": activation} | ({"activation_params": values} if values else {})
    return lambda s, x: s.FusedConv(x, FILTERS, BIAS, *[x] * adds, pads=[1] * 4, **settings)


@pytest.mark.parametrize(
    "write",
    [
        fused_conv("Tanh", adds=True),
        fused_conv("LeakyRelu", 0.2),
        fused_conv("Clip", -1.0, 2.0),
        fused_conv("HardSigmoid", 0.1, 0.3),
        lambda s, x: s.FusedGemm(
            s.Reshape(x, [-1, 5]), MATRIX, BIAS, alpha=0.5, activation="Elu", activation_alpha=0.3
        ),
        lambda s, x: s.FusedMatMul(x, x, transB=1, alpha=0.5),
        lambda s, x: s.FusedMatMul(x, x, transA=1, transBatchA=1, transBatchB=1),
        lambda s, x: s.QuickGelu(x),
        lambda s, x: s.BiasGelu(x, MATRIX[:, 0]),
        lambda s, x: s.FastGelu(x),
        lambda s, x: s.DynamicQuantizeMatMul(x, BYTES, np.abs(BIAS), BYTES[0], BIAS),
    ],
)
def test_what_onnx_runtime_fuses(write):
    s = Sketch()
    proto = in_domain(s, write(s, s.input(2, 4, 3, 5)), "com.microsoft")
    assert_as_runtime(proto, s.normal(2, 4, 3, 5))


def test_channels_last():
    s = Sketch(13)
    window = {"kernel_shape": [3, 3], "pads": [1, 0, 1, 0], "strides": [1, 1]}
    x = s.Conv(s.input(1, 4, 6, 9), FILTERS, BIAS, group=1, dilations=[1, 1], **window)
    proto = s.model(s.MaxPool(s.BatchNormalization(x, BIAS, -BIAS, BIAS, BIAS**2), **window))
    proto.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    images = s.normal(1, 4, 6, 9)
    (expected,) = runtime_outputs(proto, images)
    turned = cleanup_model(ModelWrapper(proto)).transform(ConvertToChannelsLastAndClean()).model
    assert sum("channels_last" in node.domain for node in turned.graph.node) == 3
    assert_close(imported(turned).compile("reference")(images), expected, tolerance=2e-5)


@pytest.mark.parametrize(
    ("low", "high", "levels"),
    [([-1, -2, 0], [1, 0.5, 3], 255), ([0.5, 0, -1], [0.5, 0, -1], 2), ([1, 0, -1], [-1, 0, 1], 5)],
)
def test_fake_quantize(low, high, levels):
    s, (low, high) = Sketch(), np.float32([low, high])[:, :, None]
    y = s.FakeQuantize(s.input("n", 3, 40), low, high, -3.0, high + 4, levels=levels)
    x = s.normal(2, 3, 40)
    with np.errstate(all="ignore"):
        expected = np.round((x - low) / (high - low) * (levels - 1)) / (levels - 1) * (high + 7) - 3
    expected = np.where(x > np.maximum(low, high), high + 4, expected)
    expected = np.where(x <= np.minimum(low, high), np.float32(-3), expected)
    engine = imported(in_domain(s, y, "org.openvinotoolkit")).compile("reference")
    assert_close(engine(x), expected, tolerance=1e-6)
