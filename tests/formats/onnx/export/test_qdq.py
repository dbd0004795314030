"""Calibrated int8 layers are exported in the form that ONNX Runtime runs as int8."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

import popcnn
from popcnn.formats.onnx.export import to_onnx, write_onnx
from popcnn.graph import operations as ops
from popcnn.graph.tensor import INT8
from popcnn.graph.weights import Weights
from popcnn.runtime.model import network_of
from tests.support import FLOAT_CASES, Case
from tests.support.number_cases import NumberSketch


def run(path, inputs):
    """The outputs, and the operators that ONNX Runtime has chosen."""
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.optimized_model_filepath = optimized = str(path.with_name("optimized.onnx"))
    options.add_session_config_entry("session.x64quantprecision", "1")  # or AVX2 saturates
    session = onnxruntime.InferenceSession(path, options)
    feeds = {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return session.run(None, feeds), Counter(x.op_type for x in onnx.load(optimized).graph.node)


def outputs_of(model, inputs):
    outputs = model.compile("reference")(*inputs)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def int8_layers(model):
    return sum(ops.is_conv(node.operation, INT8) for node in network_of(model).graph.nodes)


def exported_and_checked(model, tmp_path):
    """In ONNX Runtime and loaded back, it is about as near to float32 as the int8 model is."""
    inputs, path = Case(model).floats(6), tmp_path / "net.onnx"
    int8 = popcnn.quantize(model, [tuple(inputs)], device="reference", max_noise=1).model
    write_onnx(network_of(int8), path)
    (there, operators), back = run(path, inputs), popcnn.load(path)
    forms = (outputs_of(x, inputs) for x in (model, int8, back))
    for floats, own, *others in zip(*forms, there, strict=True):
        for other in others:
            assert np.linalg.norm(other - floats) <= 2 * np.linalg.norm(own - floats) + 1e-4
    return int8, back, operators


@pytest.mark.parametrize("name", FLOAT_CASES)
def test_every_kind_of_int8_layer_keeps_its_answers(name, tmp_path):
    _, _, operators = exported_and_checked(FLOAT_CASES[name]().model, tmp_path)
    assert "ConvInteger" not in operators


def test_a_residual_network_runs_wholly_as_int8_there_and_comes_back(tmp_path):
    b = NumberSketch()
    x = b.max_pool(b.relu(b.floats(b.input((16, 14, 10)), 16)), 2)
    for _ in range(2):
        x = b.relu(b.add(b.floats(b.relu(b.floats(x, 16)), 16), x))
    model = b.build(b.dense(b.global_pool(x), b.random.normal(size=(300, 16))))
    int8, back, operators = exported_and_checked(model, tmp_path)
    assert int8_layers(back) == int8_layers(int8) == 6
    assert (operators["QLinearConv"], operators["QGemm"]) == (5, 1)


@pytest.mark.parametrize("activation", ["relu", "leaky", "swish"])
def test_steps_for_each_channel_leave_the_layer_int8(activation, tmp_path):
    b, sizes = NumberSketch(), np.float32([60, 4, 4, 12])
    x = b.conv(b.input((8, 9, 7)), b.random.normal(size=(4, 8, 1, 1)) * sizes[:, None, None, None])
    x = (
        b.raw(ops.Leaky(np.full(4, 0.1, "f")), x)
        if activation == "leaky"
        else getattr(b, activation)(x)
    )
    model = b.build(b.depthwise_conv(x, b.random.normal(size=(4, 3, 3)) / sizes[:, None, None]))
    int8, back, operators = exported_and_checked(model, tmp_path)
    assert int8_layers(back) == int8_layers(int8) == 2
    assert operators["QLinearConv"] == 1  # the last one gives floats


def scaled_sums(weights, scale, bias):
    b = NumberSketch()
    conv = ops.Conv(Weights.of(np.int8(weights)[:, None, None]), None, zero=3)
    sums = b.raw(conv, b.raw(ops.Quantize(20.0, 3), b.input((2,))))
    return b.build(b.affine(sums, np.float32(scale), np.float32(bias)))


def test_scales_may_be_negative_or_zero_and_biases_may_dwarf_them(tmp_path):
    model = scaled_sums([[127, -128]] * 4, [-0.01, 0, 1e-20, 0], [0.5, 7, 1000, 0])
    x = np.float32([[0.4, 1.1], [2, 0]])
    write_onnx(network_of(model), tmp_path / "net.onnx")
    (y,), _ = run(tmp_path / "net.onnx", [x])
    np.testing.assert_allclose(y, *outputs_of(model, [x]), atol=0.005)


@pytest.mark.parametrize(
    ("weight", "exact", "operator"),
    [(127, False, "Gemm"), (127, True, "MatMulInteger"), (7, False, "MatMulInteger")],
)
def test_low_bit_weights_and_exact_exports_keep_integer_operators(weight, exact, operator):
    exported = to_onnx(network_of(scaled_sums([[weight, 1]], [1], [0])), exact)
    assert operator in [node.op_type for node in exported.graph.node]
