"""Other people's binary, int8 and float models give what their own runtimes recorded."""

import gzip

import numpy as np
import pytest

import popcnn
from popcnn.runtime.model import network_of
from tests.formats.onnx.graphs import stages_of
from tests.support import assert_close

BINARY, TERNARY, INT8 = "bits x bits", "uint2 x ternary", "int8 x int8"
PRECISIONS = {
    "qonnx/TFC_1W1A.onnx": [BINARY] * 4,
    "qonnx/TFC_2W2A.onnx": [TERNARY] * 4,
    "qonnx/finn_tfc_w1a1.onnx": [BINARY] * 4,
    "qonnx/espcn_nn_resize_quant.onnx": [INT8, "uint4 x int4", "uint4 x int4", INT8],
    "bnn-pynq/cnvW1A1.onnx.gz": [INT8] + [BINARY] * 8,
    "bnn-pynq/cnvW2A2.onnx.gz": [INT8] + [TERNARY] * 8,
    "onnx/mnist-8.int8-qdq.onnx": [INT8] * 3,
    "onnx/mnist-8.int8-qlinear.onnx": [INT8] * 3,
}
on_every_device = pytest.mark.parametrize(
    "device", ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@pytest.fixture(scope="module")
def digits(shared):
    content = gzip.decompress((shared / "data/mnist/t10k-images-idx3-ubyte.gz").read_bytes())
    return np.frombuffer(content, np.uint8, offset=16).reshape(-1, 1, 28, 28).astype(np.float32)


def load(shared, name, device):
    """The engine, with every layer on its kernel, and the recorded arrays."""
    engine = popcnn.load(shared / "data" / name).compile(device)
    stages = engine.summary().stages
    if device != "reference":  # which runs no passes
        for stage, wanted in zip((x for x in stages if x.macs), PRECISIONS[name], strict=True):
            assert stage.precision == wanted or f"{wanted} is widened to int8" in stage.note
        others = 2 if "finn" in name else 1  # the input's stage, and TopK's
        assert len(stages) == len(PRECISIONS[name]) + others
    with np.load(shared / "data" / f"{name.partition('.onnx')[0]}.expected.npz") as file:
        return engine, dict(file)


def first(expected, device):
    """The reference is slow."""
    return expected[:4] if device == "reference" else expected


def assert_within_a_step(result, expected, step):
    assert (np.abs(result - expected) <= step * 1.001).mean() >= 0.99


@on_every_device
@pytest.mark.parametrize("name", ["qonnx/TFC_1W1A.onnx", "qonnx/TFC_2W2A.onnx"])
def test_brevitas_digit_classifiers(shared, digits, name, device):
    engine, recorded = load(shared, name, device)
    expected = first(recorded["logits"], device)
    logits = engine(digits[: len(expected)] / 255)
    np.testing.assert_array_equal(logits.argmax(1), expected.argmax(1))
    np.testing.assert_allclose(logits, expected, 0, 1e-6 * np.abs(expected).max())


@on_every_device
def test_finn_gives_its_labels(shared, digits, device):
    engine, recorded = load(shared, "qonnx/finn_tfc_w1a1.onnx", device)
    np.testing.assert_array_equal(engine(digits[:300]), recorded["top1"][:, None], strict=True)


@on_every_device
@pytest.mark.parametrize("name", ["bnn-pynq/cnvW1A1.onnx.gz", "bnn-pynq/cnvW2A2.onnx.gz"])
def test_cifar_scores_are_exact(shared, name, device):
    engine, recorded = load(shared, name, device)
    expected = first(recorded["scores"], device)
    with np.load(shared / "data/cifar10/cifar10-test-1000.npz") as file:
        images = file["images"][: len(expected)].transpose(0, 3, 1, 2).astype(np.float32)
    np.testing.assert_array_equal(engine(images / 255), expected)


@on_every_device
def test_a_qdq_digit_classifier(shared, digits, device):
    engine, recorded = load(shared, "onnx/mnist-8.int8-qdq.onnx", device)
    expected = first(recorded["logits"], device)
    logits = engine(digits[: len(expected)] / 255)
    np.testing.assert_array_equal(logits.argmax(1), expected.argmax(1))
    assert_within_a_step(logits, expected, 0.25014)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_qlinear_digit_classifier(shared, digits, device):
    """Its record is of ONNX Runtime on AVX2, whose sums of two products saturate at 16 bits.

    `test_quantized.py` holds the reference to that runtime's exact kernels.
    """
    engine, recorded = load(shared, "onnx/mnist-8.int8-qlinear.onnx", device)
    logits = engine(digits[:1000] / 255)
    assert (logits.argmax(1) == recorded["logits"].argmax(1)).mean() >= 0.99
    reference, _ = load(shared, "onnx/mnist-8.int8-qlinear.onnx", "reference")
    np.testing.assert_array_equal(logits[:50], reference(digits[:50] / 255))


@on_every_device
def test_super_resolution(shared, device):
    engine, recorded = load(shared, "qonnx/espcn_nn_resize_quant.onnx", device)
    assert_within_a_step(engine(recorded["input"]), recorded["output"], 1 / 255)


def test_a_saved_model_takes_pixels_and_a_bit_a_weight(shared, digits, tmp_path):
    model = popcnn.load(shared / "data/qonnx/TFC_1W1A.onnx")
    model.with_preprocessing().save(tmp_path / "tfc.popcnn")
    weights = 784 * 64 + 2 * 64 * 64 + 64 * 10
    assert (tmp_path / "tfc.popcnn").stat().st_size < weights / 8 + 8500
    engine = popcnn.load(tmp_path / "tfc.popcnn").compile("cpu")
    assert len(engine.summary().stages) == 5
    expected = model.compile("reference")(digits[:100] / 255)
    np.testing.assert_array_equal(engine(digits[:100, 0].astype(np.uint8)), expected)


@on_every_device
def test_mnist(shared, digits, device):
    expected = first(np.load(shared / "data/onnx/mnist-8.expected.npz")["logits"], device)
    engine = popcnn.load(shared / "data/onnx/mnist-8.onnx").compile(device)
    logits = engine(digits[: len(expected)] / 255)
    assert_close(logits, expected, tolerance=1e-4)
    np.testing.assert_array_equal(logits.argmax(1), expected.argmax(1))


@on_every_device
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
