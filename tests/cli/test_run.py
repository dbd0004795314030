import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import popcnn
from popcnn.demo.samples import MODEL, read_samples
from tests.support import HAND_MADE

PIXELS = read_samples()[0]
FIRST_LABELS = ["Ankle boot", "Pullover", "Trouser"]


@pytest.fixture
def run(popcnn_command):
    Path("photos").mkdir()
    for index in range(3):
        Image.fromarray(PIXELS[index, ..., 0]).save(f"photos/{index}.png")
    return lambda *arguments, model=MODEL: popcnn_command("run", model, "--device=cpu", *arguments)


def records(result):
    return [json.loads(line) for line in result.out.splitlines()]


def test_a_folder_gives_a_line_for_each_image(run):
    result = run("photos")
    assert (result.status, result.err) == (0, "")
    expected = [f"{Path('photos', f'{i}.png')}: {label}" for i, label in enumerate(FIRST_LABELS)]
    assert [line.split(" (score")[0] for line in result.out.splitlines()] == expected


def test_bad_files_are_reported_and_the_rest_still_run(run):
    Path("photos/1.png").write_bytes(Path("photos/1.png").read_bytes()[:100])
    Path("empty").mkdir()
    Path("text.npy").write_text("1 2 3")
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    np.save("shape.npy", np.zeros((2, 3), np.float32))
    np.save("type.npy", np.zeros((2, 1, 28, 28), np.int64))
    np.save("scalar.npy", np.float32(1))
    bad = ["gone.png", "empty", "text.npy", "objects.npy", "shape.npy", "type.npy", "scalar.npy"]
    result = run(*bad, "photos", "--json")
    assert result.status == 1
    assert [record["label"] for record in records(result)] == FIRST_LABELS[::2]
    for name, line in zip([*bad, "1.png"], result.err.splitlines(), strict=True):
        assert line.startswith("error: ")
        assert name in line


@pytest.mark.parametrize(
    ("array", "count"),
    [
        (PIXELS[:300], 300),
        (PIXELS[:3, ..., 0], 3),
        (PIXELS[0], 1),
        (PIXELS[0, ..., 0], 1),
        (PIXELS[:0], 0),
        (np.asfortranarray(PIXELS[:3].transpose(0, 3, 1, 2) / 128), 3),
        (PIXELS[0].transpose(2, 0, 1) / 128, 1),
    ],
)
def test_arrays_give_the_engines_scores(run, array, count):
    np.save("x.npy", array)
    result = run("x.npy", "--json")
    scores = popcnn.load(MODEL).compile("cpu")(PIXELS[:count])
    assert result.status == 0
    assert [(r["index"], r["class_id"], r["outputs"]) for r in records(result)] == [
        (index, row.argmax(), [row.tolist()]) for index, row in enumerate(scores)
    ]


def test_images_need_preprocessing(run):
    b = popcnn.Builder()
    b.build(b.binary_dense(b.input((1, 2, 2)), [[1] * 4, [-1] * 4])).save("bare.popcnn")
    result = run("photos", model="bare.popcnn")
    assert (result.status, result.err.count("error")) == (1, 1)
    assert "--mean and --scale" in result.err
    assert "--resize" in run("photos", "--scale=1", model="bare.popcnn").err
    assert "--mean or --scale" in run("photos", "--resize=crop", model="bare.popcnn").err
    assert "class 1 " in run("photos", "--mean=300", "--resize=Crop", model="bare.popcnn").out


def test_labels_stay_text(run):
    Path("labels.txt").write_text("[bold]\x1b[2J\n" * 10)
    assert r"[bold]\x1b[2J (score" in run("photos", "--labels=labels.txt").out
    assert records(run("photos", "--labels=labels.txt", "--json"))[0]["label"] == "[bold]\x1b[2J"
    Path("labels.txt").write_text("cat,dog\n")
    assert "labels.txt: there are 1 labels for 10" in run("photos", "--labels=labels.txt").err


def test_maps_and_nan_are_valid_json(run):
    HAND_MADE["no_product"]().model.save("maps.popcnn")
    np.save("x.npy", np.full((1, 5, 7, 9), np.nan))
    assert "5x4x5 values from -1 to -1" in run("x.npy", model="maps.popcnn").out
    (record,) = records(run("x.npy", "--json", model="maps.popcnn"))
    assert [output[0][0][0] for output in record["outputs"]] == [None, -1, 0]
    assert "class_id" not in record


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
