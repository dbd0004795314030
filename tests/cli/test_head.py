import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import popcnn
from popcnn.vision import Detector
from tests.support.detectors import random_image
from tests.support.families import write_export

IMAGE = random_image(29, 71)


@pytest.fixture
def command(popcnn_command, tmp_path):
    Image.fromarray(IMAGE).save("1.png")
    Path("names.txt").write_text("a\nb\nc\nd\ne\n")
    write_export(tmp_path, "yolox")
    return popcnn_command


def boxes_in(result):
    assert result.status == 0
    return [(x["box"], x["label"]) for x in json.loads(result.out)["detections"]]


def test_a_head_gives_boxes_drawings_and_files(command):
    model = ("yolox.onnx", "--head=YOLOX", "--labels=names.txt")
    flags = ("1.png", "--json", "--device=reference")
    found = boxes_in(command("run", *model, *flags, "--draw=drawn", "--coco=boxes.json"))
    expected = Detector(popcnn.load(model[0]).with_head("yolox"), "names.txt", device="reference")
    boxes, labels = zip(*found, strict=True)
    np.testing.assert_allclose(boxes, expected(IMAGE).boxes, atol=0.006)
    assert list(labels) == [x.label for x in expected(IMAGE)]
    assert len(json.loads(Path("boxes.json").read_text())) == len(found)
    assert (np.asarray(Image.open("drawn/1.png")) != IMAGE).any()
    for verb, name in (("convert", "a.popcnn"), ("export", "a.onnx")):
        assert command(verb, *model, name).status == 0
        assert boxes_in(command("run", name, *flags)) == found


def test_a_flag_replaces_its_part_of_the_familys_preprocessing(command):
    assert command("convert", "yolox.onnx", "a.popcnn", "--head=yolox", "--rgb").status == 0
    family = popcnn.load("yolox.onnx").with_head("yolox").preprocessing
    assert vars(popcnn.load("a.popcnn").preprocessing) == vars(family) | {"bgr": False}


@pytest.mark.parametrize(
    "flags", [(), ("--draw=x",), ("--coco=x.json", "--scale=1"), ("--labels=names.txt",)]
)
def test_without_a_head_the_error_names_the_flag(command, flags):
    result = command("run", "yolox.onnx", "1.png", "--device=reference", *flags)
    assert result.status
    assert "--head yolox" in " ".join(result.err.replace("│", " ").split())
    assert "each on its own line" not in result.err


def test_a_wrong_head_names_the_file_and_the_right_head(command):
    result = command("run", "yolox.onnx", "1.png", "--head=yolov8")
    assert result.status == 1
    assert "yolox.onnx: the head yolov8 reads" in result.err
    assert "suits the head yolox" in result.err
