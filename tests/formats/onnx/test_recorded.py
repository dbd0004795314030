"""Other people's float models give the outputs that ONNX Runtime recorded."""

import gzip

import numpy as np
import pytest

import popcnn
from popcnn.runtime.model import network_of
from tests.formats.onnx.graphs import stages_of
from tests.support import assert_close

DEVICES = ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_mnist(shared, device):
    content = gzip.decompress((shared / "data/mnist/t10k-images-idx3-ubyte.gz").read_bytes())
    digits = np.frombuffer(content, np.uint8, offset=16).reshape(-1, 1, 28, 28)[:1000]
    expected = np.load(shared / "data/onnx/mnist-8.expected.npz")["logits"]
    logits = popcnn.load(shared / "data/onnx/mnist-8.onnx").compile(device)(digits / 255)
    assert_close(logits, expected, tolerance=1e-4)
    np.testing.assert_array_equal(logits.argmax(1), expected.argmax(1))


@pytest.mark.parametrize("device", DEVICES)
def test_yunet(shared, device):
    expected = dict(np.load(shared / "data/onnx/yunet_s_320_320.expected.npz"))
    image = expected.pop("input_bgr").transpose(2, 0, 1).astype(np.float32)
    model = popcnn.load(shared / "data/onnx/yunet_s_320_320.onnx")
    outputs = model.compile(device)(np.stack([image[::-1], image]))
    assert network_of(model).graph.outputs == tuple(expected)
    for output, (name, recorded) in zip(outputs, expected.items(), strict=True):
        # The recorded sigmoids are off by up to 1e-7, and one output is nowhere above 1e-3.
        assert_close(output[1:], recorded, name, max(1e-4, 2e-7 / np.abs(recorded).max()))


def test_yunet_has_no_needless_stage(shared):
    stages = stages_of(popcnn.load(shared / "data/onnx/yunet_s_320_320.onnx"))
    # The pyramid adds two upsampled maps, and six outputs have their channels last.
    others = [steps for steps in stages if not steps.startswith(("conv", "depthwise"))]
    assert sorted(others) == ["add"] * 2 + ["rearrange"] * 6
