import numpy as np
import pytest

import popcnn
from popcnn.bulk import Predictor
from popcnn.demo.samples import MODEL, read_samples
from popcnn.vision import Detector
from tests.support.detectors import random_image, toy_detector


def test_pixels_and_paths_give_the_engines_scores(run):
    model, pixels = popcnn.load(MODEL), read_samples()[0][:5]
    predictor, scores = Predictor(model, "x", device="cpu"), model.compile("cpu")(pixels)
    paths = np.array([f"photos/{n:02}.png" for n in range(5)])
    for column, kept in ((pixels, []), (pixels[..., 0], []), (paths, ["x"])):
        result = predictor({"id": np.arange(5), "x": column})
        assert list(result) == ["id", *kept, "class_id", "label", "score", "outputs"]
        assert result["class_id"].tolist() == scores.argmax(1).tolist()
        assert result["outputs"].tolist() == scores[:, None].tolist()
    assert len(predictor({"x": pixels[:0]})["label"]) == 0


def test_a_detector_takes_images_of_any_size():
    images = [random_image(20, 30), random_image(9, 7, seed=1)]
    result = Predictor(toy_detector(), device="cpu", threshold=0.6)({"image": images})
    found = Detector(toy_detector(), threshold=0.6, device="cpu")(images)
    assert result["width"].tolist() == [30, 7]
    for records, expected in zip(result["detections"], found, strict=True):
        np.testing.assert_allclose([x["box"] for x in records], expected.boxes, atol=0.006)


def test_mistakes_are_named():
    with pytest.raises(popcnn.InputError, match="threshold is for detectors"):
        Predictor(popcnn.load(MODEL), threshold=0.5)
    with pytest.raises(popcnn.InputError, match=r"no column 'image'. The batch has \['a'\]"):
        Predictor(popcnn.load(MODEL), device="cpu")({"a": []})
