import functools
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import popcnn
from popcnn import InputError, ModelError
from popcnn.runtime.model import network_of
from popcnn.vision import Detection, Detector
from tests.support.detectors import (
    CLASSES,
    assert_same_boxes,
    overlap,
    plain_boxes,
    random_image,
    rows_of,
    toy_detector,
)

MODEL = toy_detector()
LABELS = [f"thing {number}" for number in range(CLASSES)]
IMAGE = random_image(9, 14)
IMAGES = [random_image(7 + seed, 17 - seed, seed=seed) for seed in range(3)]


@pytest.fixture(scope="module")
def detector(device):
    return Detector(MODEL, LABELS, threshold=0.7, device=device)


@functools.cache
def expected_boxes(threshold, iou=0.45, distance_power=None):
    """In IMAGE. They are slow to work out, and every device wants the same."""
    return plain_boxes(MODEL, IMAGE, threshold, iou, distance_power)


def mirror(resize="stretch", interpolation="half_pixel", classes=1):
    """Its raw head is one box, whatever the image: 0.5 x 0.25 of the input, in the middle."""
    b = popcnn.Builder()
    raw = b.conv(
        b.input((3, 8, 16)), np.zeros((5 + classes, 3, 8, 16)), [0] * 4 + [9] * (1 + classes)
    )
    model = b.build(b.decode_boxes(raw, [(0.5, 0.25)]))
    return model.with_preprocessing(resize=resize, interpolation=interpolation)


@pytest.mark.parametrize("threshold", [0.9, 0.6, 0.5, 0.0, 1.0, 0.7])
def test_boxes_are_those_of_plain_greedy_suppression(detector, threshold):
    """At 0, all 1,908 candidates count, which is more than the GPU's first buffers hold."""
    expected = expected_boxes(threshold)
    assert (len(expected) == 0) == (threshold == 1)
    assert_same_boxes(detector(IMAGE, threshold=threshold), expected)


def test_distance_keeps_more_boxes(device):
    found = Detector(MODEL, threshold=0.5, iou=0.2, distance_iou=True, device=device)(IMAGE)
    assert_same_boxes(found, expected_boxes(0.5, 0.2, distance_power=0.6))
    assert len(found) > len(expected_boxes(0.5, 0.2))


def with_distance_power(model, power):
    return popcnn.Model(replace(network_of(model), distance_power=power))


@pytest.mark.parametrize(
    ("own", "distance_iou", "power"),
    [(1.3, None, 1.3), (0.0, None, 0.0), (1.3, True, 0.6), (1.3, False, None)],
)
def test_suppression_is_the_models_unless_overridden(device, own, distance_iou, power):
    model = with_distance_power(MODEL, own)
    detector = Detector(model, iou=0.2, distance_iou=distance_iou, device=device)
    for threshold in (0.7, 0.4):  # a GPU's short list, and its long one
        expected = expected_boxes(threshold, 0.2, power)
        assert_same_boxes(detector(IMAGE, threshold=threshold), expected)
    assert pickle.loads(pickle.dumps(detector))(IMAGE) == detector(IMAGE)


@pytest.mark.parametrize("interpolation", ["align_corners", "antialiased"])
def test_the_distance_is_in_shares_of_a_letterboxed_image(device, interpolation):
    model = with_distance_power(toy_detector("letterbox", interpolation), 0.6)
    images = [random_image(6, 36), random_image(32, 8), random_image(16, 24)]
    everything, detector = (Detector(model, iou=iou, device=device) for iou in (1, 0.2))
    for threshold in (0.7, 0.4):
        results = (run(images, threshold=threshold) for run in (everything, detector))
        for image, candidates, found in zip(images, *results, strict=True):
            rows = rows_of(candidates)
            shares = rows[:, :4] / (image.shape[1::-1] * 2)
            kept = []
            for i, box in enumerate(shares):
                rivals = (shares[j] for j in kept if rows[j, 5] == rows[i, 5])
                kept += [i] * all(overlap(box, rival, 0.6) <= 0.2 for rival in rivals)
            assert_same_boxes(found, rows[kept])
    for found in detector(np.stack([images[0]] * 2)):
        assert_same_boxes(found, rows_of(detector(images[0])))


def test_a_model_keeps_its_suppression(tmp_path):
    model = with_distance_power(MODEL, 1.3).with_labels(LABELS).with_preprocessing(resize="crop")
    model = popcnn.quantize(model, random_image()[None], device="reference", max_noise=1).model
    pickle.loads(pickle.dumps(model)).save(tmp_path / "a.popcnn")
    assert network_of(popcnn.load(tmp_path / "a.popcnn")).distance_power == 1.3


def test_a_batch_gives_each_images_boxes(detector):
    stack = np.stack([random_image(seed=seed) for seed in range(5)])
    for batch in (IMAGES, stack, IMAGES[:1], iter(IMAGES[:0]), stack[:0]):
        for found, image in zip(detector(batch), batch, strict=True):
            assert_same_boxes(found, plain_boxes(MODEL, image, 0.7, 0.45))


def test_a_large_batch_runs_in_parts(detector, monkeypatch):
    monkeypatch.setattr(detector._compiled.fitting(), "largest_batch", 2)
    for batch in (IMAGES, np.stack([IMAGE, IMAGE[::-1], IMAGE[:, ::-1]])):
        for found, image in zip(detector(batch), batch, strict=True):
            assert_same_boxes(found, rows_of(detector(image)))


def test_every_form_of_an_image_gives_the_same(detector, tmp_path):
    expected, image = detector(IMAGE), Image.fromarray(IMAGE)
    image.save(tmp_path / "a.png")
    opaque = np.asarray(image.convert("RGBA"))
    for array in (tmp_path / "a.png", str(tmp_path / "a.png"), image, opaque, IMAGE / 1.0):
        assert detector(array) == expected
    for array in (IMAGE[..., ::-1], opaque[..., [2, 1, 0, 3]], image):
        assert detector(array, bgr=True) == expected
    assert detector(IMAGE[..., 0]) == detector(IMAGE[..., [0, 0, 0]])


def test_gpu_arrays_give_what_host_arrays_do(detector, to_device):
    expected, x = detector(IMAGE), to_device(IMAGE)
    strided = to_device(np.ascontiguousarray(IMAGE.transpose(2, 0, 1))).permute(1, 2, 0)
    for image in (x, x.float(), x.half(), strided, x):
        assert detector(image) == expected
    assert detector([to_device(image) for image in IMAGES]) == detector(IMAGES)
    stack = np.stack([IMAGE, IMAGE[::-1]])
    assert detector(to_device(stack), bgr=True) == detector(stack, bgr=True)
    for bad, message in ([x, IMAGE], "some images are on a GPU"), (x.int(), "not of int32"):
        with pytest.raises(InputError, match=message):
            detector(bad)
    with pytest.raises(InputError, match="the engine is on reference"):
        Detector(MODEL, device="reference")(x)


def test_a_stream_of_like_gpu_arrays_gives_each_ones_boxes(detector, to_device):
    """Such an array is started before it is checked. Other calls come between."""
    images = [random_image(seed=seed) for seed in range(3)]
    calls = [(image, bgr) for bgr in (False, True) for image in (*images, IMAGE)]
    calls += [(np.stack(images[start:][:2]), False) for start in (0, 1, 2)]
    expected = [detector(image, bgr=bgr) for image, bgr in calls]
    arrays = [to_device(image) for image, _ in calls]
    assert [detector(x, bgr=bgr) for x, (_, bgr) in zip(arrays, calls, strict=True)] == expected
    for between in (IMAGE, [arrays[1], arrays[2]], arrays[0]):
        assert detector(arrays[0]) == expected[0]
        detector(between)
    with pytest.raises(InputError, match="threshold"):
        detector(arrays[0], threshold=2)
    assert detector(arrays[1]) == expected[1]


def test_gpu_floats_from_0_to_1_are_refused(detector, to_device):
    floats = IMAGE.astype(np.float32)
    good, unit = to_device(floats), to_device(floats / 255)
    detector(good)  # so that `unit` is like the last call's array, and starts before its checks
    for images in (unit, [good, unit], [unit.half()], to_device(np.stack([floats, floats / 255]))):
        with pytest.raises(InputError, match="Multiply it by 255"):
            detector(images)


def test_threads_share_a_detector(detector):
    expected = [detector(image) for image in IMAGES]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(detector, IMAGES * 4)) == expected * 4


def test_results_outlive_later_calls_and_the_detector(device, request):
    gc.freeze()  # so that the collection below is quick
    request.addfinalizer(gc.unfreeze)
    detector = Detector(MODEL, threshold=0.7, device=device)
    found = detector(IMAGE)
    rows = rows_of(found)
    detector(IMAGES[0])
    del detector
    gc.collect()
    np.testing.assert_array_equal(rows_of(found), rows)


def test_an_image_of_nan_has_no_boxes(detector):
    assert detector(np.full((5, 5, 3), np.nan)) == []


@pytest.mark.parametrize(
    ("resize", "interpolation", "size", "box"),
    [
        ("stretch", "asymmetric", (40, 20), (5, 15, 15, 25)),
        ("letterbox", "align_corners", (40, 20), (-10, 15, 30, 25)),
        ("letterbox", "antialiased", (16, 64), (16, 4, 48, 12)),
        ("crop", "half_pixel", (40, 20), (5, 18.75, 15, 21.25)),
    ],
)
def test_boxes_are_in_the_images_own_pixels(device, resize, interpolation, size, box):
    (found,) = Detector(mirror(resize, interpolation), device=device)(random_image(*size))
    assert found.box == pytest.approx(box, abs=1e-4)


def test_equal_scores_come_in_the_order_of_their_classes(device):
    found = Detector(mirror(classes=40), device=device)(IMAGE)
    assert found.class_ids.tolist() == list(range(40))


def test_detections_are_a_sequence_with_arrays(tmp_path):
    (tmp_path / "names.txt").write_text("\n".join(["# things", *LABELS]))
    found = Detector(MODEL, tmp_path / "names.txt", device="reference")(IMAGE)
    best = found[0]
    assert best == Detection(tuple(found.boxes[0]), found.scores[0], best.class_id, best.label)
    assert [one.label for one in found] == [LABELS[number] for number in found.class_ids]
    assert (found[:2], found[-1]) == ([best, found[1]], list(found)[-1])
    assert repr(found[:1]) == repr([best])
    assert Detector(MODEL, device="reference")(IMAGE)[0].label is None


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (None, "an open file, a Pillow image or an array, not NoneType"),
        ("missing.jpg", "cannot read missing.jpg"),
        (IMAGE.astype(np.int64), "not of int64"),
        (IMAGE.transpose(2, 0, 1), "its channels come last"),
        (IMAGE[:0], "sides are 1 to"),
        (IMAGE[0, 0], r"shape \(height, width, 3\)"),
        ([IMAGE[None]], r"shape \(height, width, 3\)"),
        (IMAGE.tolist(), "not list"),
    ],
)
def test_a_bad_image_is_named(image, message):
    with pytest.raises(InputError, match=message):
        Detector(MODEL, device="reference")(image)


def test_bad_arguments_are_named():
    b = popcnn.Builder()
    for arguments, message in (
        ((MODEL, None, 25), "threshold is a number from 0 to 1, not 25"),
        ((MODEL, None, 0.2, np.nan), "iou is a number from 0 to 1"),
        ((MODEL, ["cat"]), "1 labels for 35 classes"),
        (("yolo.cfg",), "popcnn.load"),
        ((b.build(b.relu(b.input((3, 2, 2)))),), "not a detector"),
    ):
        with pytest.raises((InputError, ModelError), match=message):
            Detector(*arguments, device="reference")
    with pytest.raises(InputError, match="14x9 pixels, but the model takes 12x8"):
        Detector(toy_detector(resize=None), device="reference")(IMAGE)
