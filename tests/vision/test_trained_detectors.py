"""Against the boxes that Darknet itself recorded."""

import functools
import json

import numpy as np
import pytest

import popcnn
from benchmarks import coco
from benchmarks.darknet import TRAINED, trained
from popcnn.runtime.model import network_of
from popcnn.vision import Detector
from tests.support.detectors import assert_same_boxes

pytestmark = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@functools.cache
def detector_of(shared, name, where):
    """The boxes were recorded with plain suppression, whatever the cfg says."""
    return Detector(trained(shared, name), distance_iou=False, device=where)


def in_pixels(recorded, image):
    """From Darknet's rows of (class, score, x, y, width, height)."""
    classes, scores, centres, sizes = np.hsplit(np.reshape(recorded, (-1, 6)), [1, 2, 4])
    corners = np.hstack([centres - sizes / 2, centres + sizes / 2]) * (image.shape[1::-1] * 2)
    return np.hstack([corners, scores, classes])


@pytest.mark.parametrize("name", TRAINED)
def test_the_boxes_are_darknets(shared, name, where):
    """The faces' network is not square. No scale is named: the model's own 1/255 applies."""
    stem = shared / "data/darknet/detectors" / name
    recorded = json.loads(stem.with_name(f"{name}.boxes.json").read_text())["darknet"]
    with np.load(stem.with_name(f"{name}.raw.npz")) as file:
        images = {key.removesuffix("_input"): file[key] for key in file if key.endswith("_input")}
    found = detector_of(shared, name, where)(list(images.values()))
    assert any(found)
    for (photo, image), detections in zip(images.items(), found, strict=True):
        assert_same_boxes(detections, in_pixels(recorded[photo], image), pixels=0.02, score=1e-4)


@pytest.mark.parametrize("name", TRAINED)
def test_so_are_those_of_photographs_that_opencv_resized(shared, name, where):
    cv2 = pytest.importorskip("cv2")
    record = json.loads((shared / f"data/darknet/detectors/{name}.boxes.json").read_text())
    for photo, recorded in record["darknet"].items():
        image = cv2.imread(str(shared / f"data/darknet/photos/{photo}.jpg"))
        image = cv2.resize(image, (record["width"], record["height"]))
        found = detector_of(shared, name, where)(image, bgr=True)
        assert_same_boxes(found, in_pixels(recorded, image), pixels=0.02, score=1e-4)


def test_a_yolo_layer_gives_darknets_candidates(shared, where):
    stem = shared / "data/darknet/layers/yolo"
    model = popcnn.load(stem.with_suffix(".cfg"), weights=stem.with_suffix(".weights"))
    with np.load(stem.with_suffix(".npz")) as case:
        image = case["input"][0].transpose(1, 2, 0)
        found = Detector(model.with_preprocessing(scale=1), iou=1, device=where)(image)
        assert_same_boxes(found, in_pixels(case["boxes"], image), pixels=0.02, score=1e-4)


def test_a_region_layer_gives_darknets_candidates(shared, where):
    """Its input has 125 channels, so it comes as a tall grey image."""
    stem, b = shared / "data/darknet/layers/region", popcnn.Builder()
    (head,) = network_of(popcnn.load(stem.with_suffix(".cfg"))).heads
    raw = b.reshape(b.input((1, 125 * 13, 13)), (125, 13, 13))
    model = b.build(b.decode_boxes(raw, **vars(head.operation))).with_preprocessing(scale=1)
    with np.load(stem.with_suffix(".npz")) as case:
        image = case["input"].reshape(-1, 13)
        found = Detector(model, iou=1, device=where)(image)
        assert_same_boxes(found, in_pixels(case["boxes"], image), pixels=0.1, score=1e-4)


def test_the_mean_average_precision_is_darknets(shared, where):
    detector = detector_of(shared, "yolo-fastest-1.1", where)
    found = detector(coco.photographs(shared), threshold=coco.THRESHOLD)
    map50, _ = coco.mean_average_precision(shared, found)
    assert map50 == pytest.approx(coco.recorded_map50(shared), abs=0.02)


def test_a_letterbox_finds_the_same_objects_in_the_same_pixels(shared, where):
    model = trained(shared, "yolo-fastest-1.1")
    boxed = model.with_preprocessing(resize="letterbox", interpolation="align_corners")
    photograph = shared / "data/darknet/photos/person.jpg"
    found = Detector(boxed, device=where)(photograph)
    for expected in detector_of(shared, "yolo-fastest-1.1", where)(photograph)[:2]:
        boxes = found.boxes[found.class_ids == expected.class_id]
        assert coco.overlaps(expected.box, boxes).max() > 0.7
