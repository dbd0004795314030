"""Against Darknet's recorded outputs, and against OpenCV."""

import functools
import hashlib

import cv2
import numpy as np
import pytest

import popcnn
from benchmarks import darknet
from popcnn.runtime.model import network_of
from tests.support import assert_close

TOLERANCE = 1e-4
LAYER_CASES = """
    avgpool_softmax connected conv_bn conv_groups maxpool_2x2_stride1 maxpool_odd mish region reorg
    route_multi scale_channels shortcut shortcut_unequal upsample xnor_c16 xnor_c32 yolo
""".split()  # noqa: SIM905

every_device = pytest.mark.parametrize(
    "device", ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def scored_boxes(decoded, threshold):
    """Rows of class, score, x, y, width and height."""
    rows = decoded.reshape(-1, decoded.shape[-1])
    scores = rows[:, 4:5] * rows[:, 5:]
    box, class_id = np.nonzero(scores > threshold)
    return np.column_stack([class_id, scores[box, class_id], rows[box, :4]]).astype(np.float32)


def test_no_layer_case_is_left_out(shared):
    assert sorted(p.stem for p in (shared / "data/darknet/layers").glob("*.cfg")) == LAYER_CASES


@every_device
@pytest.mark.parametrize("name", LAYER_CASES)
def test_layer_cases(shared, name, device):
    cfg = shared / f"data/darknet/layers/{name}.cfg"
    weights, recorded = cfg.with_suffix(".weights"), np.load(cfg.with_suffix(".npz"))
    model = popcnn.load(cfg, weights=weights if weights.exists() else None)
    output = model.compile(device)(recorded["input"])
    if "output" in recorded:
        expected = recorded["output"]
        expected = expected[:, :, 0, 0] if name == "connected" else expected
        assert_close(output, expected, tolerance=TOLERANCE)
        return
    boxes, expected = scored_boxes(output, 0.25), recorded["boxes"]
    assert boxes.shape == expected.shape
    nearest = np.abs(expected[:, None] - boxes).sum(-1).argmin(1)
    assert len(set(nearest)) == len(boxes)
    np.testing.assert_allclose(boxes[nearest], expected, TOLERANCE, 1e-6)


@pytest.fixture(scope="module")
def seeded_model(shared, tmp_path_factory):
    @functools.lru_cache(1)
    def load(name):
        cfg = darknet.shared_cfg(shared, name)
        recorded = np.load(cfg.with_suffix(".seeded.npz"))
        content = darknet.seeded_weights(cfg, int(recorded["seed"]))
        assert hashlib.sha256(content).hexdigest() == recorded["weights_sha256"]
        weights = tmp_path_factory.mktemp("seeded") / "net.weights"
        weights.write_bytes(content)
        model = popcnn.load(cfg, weights=weights, input_shape=(3, 96, 128))
        weights.unlink()
        return model, recorded

    return load


@every_device
@pytest.mark.parametrize("name", darknet.SEEDED)
def test_seeded_networks(seeded_model, name, device):
    model, recorded = seeded_model(name)
    layers = [key for key in recorded if key.removeprefix("layer").isdigit()]
    traced = model.compile(device).trace(recorded["input"][None], layers=layers)
    assert len(traced) == len(model.output_shapes)
    for layer, output in traced.items():
        assert_close(output, recorded[layer], layer, TOLERANCE)
    graph = network_of(model).graph
    for index, shape in enumerate(recorded["layer_shapes"]):
        if f"layer{index}" not in graph.outputs:
            assert graph.types[f"layer{index}"].shape == tuple(shape)


@every_device
@pytest.mark.parametrize("name", darknet.TRAINED)
def test_trained_detectors(shared, name, device):
    recorded = np.load(shared / f"data/darknet/detectors/{name}.raw.npz")
    photos = [key.removesuffix("_input") for key in recorded if key.endswith("_input")]
    layers = sorted({key.rpartition("_")[2] for key in recorded} - {"input"})
    pixels = np.stack([recorded[f"{photo}_input"] for photo in photos])
    model = darknet.trained(shared, name)
    traced = model.compile(device).trace(pixels, layers=layers)
    assert len(traced) == len(model.output_shapes)
    for layer, outputs in traced.items():
        for photo, output in zip(photos, outputs, strict=True):
            assert_close(output[None], recorded[f"{photo}_{layer}"], layer, TOLERANCE)


@pytest.fixture(scope="module")
def mobilenet():
    """The model, three images, and what OpenCV makes of them before and after the head."""
    weights = darknet.seeded_weights(darknet.MOBILENET_YOLOV2, epsilon=darknet.OPENCV_EPSILON)
    pixels = np.random.default_rng(0).integers(0, 256, (3, 416, 416, 3), np.uint8)
    # A threshold of 0 keeps OpenCV from dropping boxes.
    cfg = np.frombuffer(darknet.MOBILENET_YOLOV2.read_bytes() + b"\nthresh=0\n", np.uint8)
    peer = cv2.dnn.readNetFromDarknet(cfg, np.frombuffer(weights, np.uint8))
    peer.setInput(pixels.transpose(0, 3, 1, 2) / np.float32(255))
    raw, boxes = peer.forward(["conv_33", "detection_out"])
    return darknet.seeded(darknet.MOBILENET_YOLOV2), pixels, raw, boxes


@every_device
def test_mobilenet_matches_opencv(mobilenet, device):
    model, pixels, raw, boxes = mobilenet
    engine = model.compile(device)
    for batch in [1] if device == "reference" else [1, 3]:  # the reference is slow
        traced = engine.trace(pixels[:batch], layers=["layer33", "layer34"])
        assert_close(traced["layer33"], raw[:batch], tolerance=TOLERANCE)
        decoded = traced["layer34"].reshape(batch, -1, 6)
        assert_close(decoded[..., :5], boxes[:batch, :, :5], tolerance=TOLERANCE)
        assert (decoded[..., 5] == 1).all()
