import io
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import popcnn
from popcnn import InputError
from popcnn.demo.samples import MODEL, read_samples
from popcnn.graph.interface import Interface, Port
from popcnn.runtime.model import network_of
from popcnn.vision import Classification, Classifier, Detector
from tests.support.detectors import random_image, toy_detector

COLOURS = ["red", "green", "blue"]


def test_the_best_classes_come_first(tmp_path):
    model, pixels = popcnn.load(MODEL), read_samples()[0][:3]
    classifier, scores = Classifier(model, device="cpu"), model.compile("reference")(pixels)
    for found, row in zip(classifier(pixels), scores, strict=True):
        best = np.argsort(-row, kind="stable")[:5]
        assert found == [Classification(row[i], i, model.labels[i]) for i in best]
    Image.fromarray(pixels[0, ..., 0]).resize((84, 56)).convert("RGB").save(tmp_path / "boot.jpg")
    assert classifier(tmp_path / "boot.jpg")[0].label == "Ankle boot"


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("is_detector", [False, True])
def test_bytes_and_open_files_give_what_their_path_gives(tmp_path, kind, is_detector):
    path, written, exif = tmp_path / "image", io.BytesIO(), Image.Exif()
    exif[274] = 6  # the orientation
    Image.fromarray(random_image(31, 40)).save(written, kind, exif=exif)
    path.write_bytes(content := written.getvalue())
    run = Classifier(popcnn.load(MODEL), device="reference")
    if is_detector:
        run = Detector(toy_detector(), device="reference")
    expected = run(path)
    assert len(expected) > 0

    reading, writing = os.pipe()
    os.write(writing, content)
    os.close(writing)
    with path.open("rb") as file, os.fdopen(reading, "rb") as pipe:
        only_reads = SimpleNamespace(read=io.BytesIO(content).read)
        forms = [content, bytearray(content), memoryview(content), written, file]
        for form in (*forms, pipe, only_reads):
            assert run(form) == expected
        assert run(forms) == [expected] * len(forms)
        assert not file.closed and not written.closed


def test_bad_bytes_and_files_are_named(tmp_path):
    classifier, path = Classifier(popcnn.load(MODEL), device="reference"), tmp_path / "a.jpg"
    Image.fromarray(random_image(64, 64)).save(path)
    with pytest.raises(InputError, match="an input of 5 bytes is not an image"):
        classifier(b"a.jpg")
    with pytest.raises(InputError, match=r"cannot read an open file: .*truncated"):
        classifier(io.BytesIO(path.read_bytes()[:1000]))
    with path.open() as text, pytest.raises(InputError, match=r'a\.jpg: .* the mode "rb"'):
        classifier(text)
    with pytest.raises(InputError, match=r"a\.jpg: .*closed file"):
        classifier(text)


def test_images_of_any_size_are_resized_on_the_device(device, to_device):
    b = popcnn.Builder()
    model = b.build(b.global_pool(b.input((3, 4, 6))))
    model = model.with_preprocessing(resize="crop", interpolation="half_pixel")
    classifier = Classifier(model, COLOURS, top=9, device=device)
    orange = np.full((30, 20, 3), (255, 102, 0), np.uint8)
    for image in (orange, to_device(orange)):
        assert [found.label for found in classifier(image)] == COLOURS
        assert [found.score for found in classifier(image)] == pytest.approx([1, 0.4, 0])
        assert classifier([image, image], bgr=True)[1][0].label == "blue"


def test_a_batch_has_a_row_an_image_whatever_shape_the_source_declares():
    b = popcnn.Builder()
    model = b.build(b.global_pool(b.input((3, 1, 1)))).with_preprocessing(scale=1)
    flat = Interface((Port((1, 3, 1, 1), "float32"),), (Port((3,), "float32"),))
    model = popcnn.Model(replace(network_of(model), interface=flat))
    classifier = Classifier(model, top=1, device="reference")
    pixels = np.uint8([[1, 7, 2], [3, 4, 9]]).reshape(2, 1, 1, 3)
    assert classifier(pixels) == [[(7, 1, None)], [(9, 2, None)]]
    assert (classifier(pixels[0]), classifier([])) == ([(7, 1, None)], [])


def test_what_is_not_a_classifier_is_named():
    with pytest.raises(InputError, match="use Detector"):
        Classifier(toy_detector(), device="reference")
    with pytest.raises(InputError, match="top is a whole number"):
        Classifier(popcnn.load(MODEL), top=0, device="reference")
