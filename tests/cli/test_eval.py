import json
import subprocess
import sys

import numpy as np
import pytest

import popcnn
from popcnn.demo.samples import MODEL, read_samples
from tests.support.datasets import write_folders, write_npz

PIXELS, CLASSES = (array[:300] for array in read_samples())


@pytest.fixture(scope="module")
def answers():
    return popcnn.load(MODEL).compile("cpu")(PIXELS).argmax(axis=1)


def test_the_matrix_counts_each_answer_without_pytorch(tmp_path, answers):
    data = write_npz(tmp_path / "a.npz", x_test=PIXELS, y_test=CLASSES)
    code = "import sys; sys.modules['torch'] = None; from popcnn.cli import main; main()"
    command = [sys.executable, "-c", code, "eval", MODEL, "--data", data, "--json"]
    result = json.loads(subprocess.check_output(command))
    expected = np.histogram2d(CLASSES, answers, bins=np.arange(11))[0]
    assert result["confusion"] == expected.tolist()
    assert (result["accuracy"], result["total"]) == (np.mean(answers == CLASSES), 300)
    assert result["labels"][9] == "Ankle boot"


@pytest.mark.parametrize("by_name", [True, False])
def test_folders_match_the_models_names_or_numbers(popcnn_command, tmp_path, answers, by_name):
    names = popcnn.load(MODEL).labels if by_name else "0123456789"
    some = CLASSES > 6
    write_folders(tmp_path / "images", PIXELS[some, ..., 0], CLASSES[some], names)
    (tmp_path / "images" / names[8] / "broken.png").write_text("text")
    result = popcnn_command("eval", MODEL, "--data", "images")
    assert f"({np.sum(answers[some] == CLASSES[some])} of {some.sum()} images)" in result.out
    assert "9  Ankle boot" in result.out
    assert (result.status, "broken.png" in result.err) == (1, True)


def test_classes_that_the_model_lacks_are_refused(popcnn_command, tmp_path):
    write_folders(tmp_path / "images", PIXELS[:2, ..., 0], [0, 1], ["Bag", "Hat"])
    write_npz(tmp_path / "a.npz", y_test=np.arange(12))
    for data, message in [("images", "['Hat']"), ("a.npz", "the model has 10 classes")]:
        result = popcnn_command("eval", MODEL, "--data", data)
        assert (result.status, message in result.err) == (1, True)


def test_many_classes_get_a_list_of_mistakes(popcnn_command, tmp_path):
    builder = popcnn.Builder()
    sums = builder.binary_dense(builder.input((1, 8, 8)), np.ones((40, 64)))
    model = builder.build(builder.affine(sums, 0, np.arange(40)))
    model.with_preprocessing().with_labels(f"[b]\x1b{n}" for n in range(40)).save("m.popcnn")
    result = popcnn_command("eval", "m.popcnn", "--data", write_npz(tmp_path / "a.npz"))
    assert result.out.splitlines()[-1].split() == [r"[b]\x1b2", r"[b]\x1b39", "4"]
