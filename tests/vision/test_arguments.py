import numpy as np
import pytest

import popcnn
from popcnn import InputError
from popcnn.bulk import Predictor
from popcnn.vision import Classifier, Detector
from popcnn.vision.arguments import read_labels
from tests.support.detectors import random_image, toy_detector


@pytest.mark.parametrize(
    "text",
    [
        "cat\ntench, Tinca tinca\ndög\n",
        "\ufeffcat\r\ntench, Tinca tinca\r\ndög",
        "cat\rtench, Tinca tinca\rdög\r",
        "\n  cat\t\n\ntench, Tinca tinca \n \ndög\n\n",
        "# pets\r\ncat  # a comment\r\n  ; fish\r\ntench, Tinca tinca\t#\r\n#bird\r\ndög\r\n",
    ],
)
def test_every_way_of_saving_reads_the_same(tmp_path, text):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    assert read_labels(tmp_path / "labels.txt") == ["cat", "tench, Tinca tinca", "dög"]


def test_a_class_may_look_like_a_comment(tmp_path):
    names = ["C#", "#", ";", "#tag", "room #5"]
    (tmp_path / "labels.txt").write_text("\n".join(names))
    assert read_labels(tmp_path / "labels.txt", classes=5) == names


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_floats_from_0_to_1_are_refused(dtype):
    b, pixels = popcnn.Builder(), random_image(9, 13).astype(np.float32)
    model = b.build(b.global_pool(b.input((3, 4, 6))))
    model = model.with_preprocessing(resize="crop", interpolation="half_pixel")
    predictor, unit = Predictor(model, device="reference"), (pixels / 255).astype(dtype)
    for run in (
        model.compile("reference").run_pictures,
        Classifier(model, device="reference"),
        Detector(toy_detector(), device="reference"),
        lambda images: predictor({"image": images}),
    ):
        for images in ([unit], [2 * unit - 1], [pixels, unit], np.stack([pixels, unit])):
            with pytest.raises(InputError, match=r"no value above 1.*Multiply it by 255"):
                run(images)
