"""Commands on ONNX models whose outputs are not one score a class."""

import gzip

import numpy as np
import pytest
from onnx import numpy_helper, parser, save

import popcnn


@pytest.fixture(scope="module")
def digits(shared):
    content = gzip.decompress((shared / "data/mnist/t10k-images-idx3-ubyte.gz").read_bytes())
    return np.frombuffer(content, np.uint8, 2 * 784, 16).reshape(2, 1, 28, 28).astype(np.float32)


def test_run_prints_the_class_that_a_model_names_itself(shared, digits, popcnn_command):
    np.save("digits.npy", digits)
    result = popcnn_command("run", shared / "data/qonnx/finn_tfc_w1a1.onnx", "digits.npy")
    assert [line.split(": ")[-1] for line in result.out.splitlines()] == ["class 7", "class 2"]


def test_run_does_not_take_a_column_of_scores_for_classes(shared, popcnn_command):
    np.save("blank.npy", np.zeros((1, 3, 320, 320), np.float32))
    result = popcnn_command("run", shared / "data/onnx/yunet_s_320_320.onnx", "blank.npy")
    assert "1600x1 values from" in result.out


def test_a_model_with_integer_outputs_can_be_calibrated(tmp_path):
    proto = parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 13]> g (float[N, 20] x) => (int64[N] y)'
        "{ s = MatMul(x, w)  y = ArgMax<axis = 1, keepdims = 0>(s) }"
    )
    weights = np.eye(20, dtype=np.float32) + np.random.default_rng(0).random((20, 20), "f") / 9
    proto.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    save(proto, tmp_path / "best.onnx")
    x = np.eye(20, dtype=np.float32)
    model = popcnn.quantize(popcnn.load(tmp_path / "best.onnx"), x, device="reference").model
    np.testing.assert_array_equal(model.compile("reference")(x), np.arange(20), strict=True)
