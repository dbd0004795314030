"""QONNX's operators, beside the functions with which QONNX runs them."""

import numpy as np
import pytest

from popcnn.errors import ModelError
from popcnn.runtime.model import network_of

general = pytest.importorskip("qonnx.custom_op.general")

from tests.formats.onnx.graphs import Sketch, imported  # noqa: E402
from tests.transforms.recognize.plain import precisions  # noqa: E402

DOMAINS = ("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas")
MODES = ("ROUND", "CEIL", "FLOOR", "UP", "DOWN", "HALF_UP", "half_down")
SHAPE = (1, 4, 6, 6)
BY_CHANNEL = np.float32([0.25, 0.5, 0.3, 2]).reshape(4, 1, 1)


def check(op_type, *constants, x=None, runner=None, domain=DOMAINS[0], **attributes):
    """As an activation and as a weight. Gives what a convolution after it would run on."""
    s = Sketch()
    x = s.random.integers(-40, 41, SHAPE).astype(np.float32) / 8 if x is None else x
    source, add = s.input(*x.shape), getattr(s, op_type)
    y, folded = (add(value, *constants, domain=domain, **attributes) for value in (source, x))
    results = imported(s.model(y, folded)).compile("reference")(x)

    node = s.nodes[0]
    arrays = [x, *(np.asarray(value, np.float32) for value in constants)]
    context = dict(zip(node.input, arrays, strict=True)) | {y: results[0]}
    getattr(general, runner or op_type)(node).execute_node(context, None)
    for result in results:
        np.testing.assert_allclose(result, context[y], 0, 1e-6)
    assert np.ptp(context[y]) > 0
    if x.ndim == 4:
        weights = np.where(s.normal(2, results[0].shape[1], 2, 2) > 0, 1, -1).astype(np.float32)
        return precisions(network_of(imported(s.model(s.Conv(y, weights)))).graph)
    return None


@pytest.mark.parametrize("domain", DOMAINS)
def test_bipolar_in_every_domain(domain):
    assert check("BipolarQuant", 0.3, domain=domain) == ["bits x bits"]
    assert check("Quant", 0.5, 0.0, 1.0, signed=1, narrow=0, domain=domain) == ["bits x bits"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("signed", "narrow"), [(0, 0), (1, 1)])
def test_every_rounding_has_its_own_width(mode, signed, narrow):
    settings = {"signed": signed, "narrow": narrow, "rounding_mode": mode}
    assert check("IntQuant", 0.25, 1.0, 4.0, **settings) == ["uint4 x bits"]


@pytest.mark.parametrize(
    ("signed", "narrow", "bits"), [(0, 1, 3.0), (1, 0, 8.0), (0, 0, 1.0), (1, 0, 12.0)]
)
def test_scales_and_zero_points_by_channel(signed, narrow, bits):
    check("Quant", BY_CHANNEL, BY_CHANNEL * 2, bits, signed=signed, narrow=narrow)


@pytest.mark.parametrize("mode", MODES[:3])
def test_both_versions_of_trunc(mode):
    check("Trunc", 0.125, 2.0, 8.0, 6.0, runner="Trunc_v1", rounding_mode=mode)
    second = check("Trunc", 0.125, 4.0, 8.0, 0.5, 3.0, runner="Trunc_v2", rounding_mode=mode)
    assert second == ["uint3 x bits"]


@pytest.mark.parametrize("layout", ["", "NCHW", "NHWC"])
@pytest.mark.parametrize(("count", "precision"), [(1, "bits x bits"), (7, "uint3 x bits")])
def test_multithreshold(layout, count, precision):
    shape = (6 if layout == "NHWC" else 4, count)
    thresholds = np.random.default_rng(0).integers(-8, 8, shape).astype(np.float32) / 2
    settings = {"out_scale": 2.0, "out_bias": -1.0, "out_dtype": "INT8", "data_layout": layout}
    assert check("MultiThreshold", thresholds, **settings) == [precision]
    check("MultiThreshold", thresholds[:1], **settings)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_quantised_average_pool(layout):
    x = np.random.default_rng(0).integers(-8, 8, (1, 5, 5, 5)).astype(np.float32)
    check("QuantAvgPool2d", x=x, kernel=3, stride=2, ibits=4, obits=5, signed=1, data_layout=layout)


def test_xnor_popcount_is_a_binary_layer():
    s = Sketch()
    x, weights = (s.random.integers(0, 2, shape).astype(np.float32) for shape in ((1, 33), (33, 5)))
    check("XnorPopcountMatMul", weights, x=x)
    model = imported(s.model(s.XnorPopcountMatMul(s.input(1, 33), weights, domain=DOMAINS[1])))
    assert precisions(network_of(model).graph) == ["bits x bits"]


@pytest.mark.parametrize(
    ("op_type", "constants", "attributes", "message"),
    [
        ("Quant", (1.0, 0.0, 4.0), {"rounding_mode": "ODD"}, "rounding_mode is 'ODD'"),
        ("Quant", (1.0, 0.0, 2.5), {}, "bit width is 2.5"),
        ("MultiThreshold", (np.zeros((3, 2), "f"),), {}, "each of its 4 channels"),
    ],
)
def test_bad_settings_are_named(op_type, constants, attributes, message):
    s = Sketch()
    y = getattr(s, op_type)(s.input(*SHAPE), *constants, domain=DOMAINS[0], **attributes)
    with pytest.raises(ModelError, match=rf"sketch.onnx: node .*{op_type}.*{message}"):
        imported(s.model(y))
