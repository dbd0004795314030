"""What `train` and `eval` make of their data, and what they say about it."""

import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image

import popcnn
from popcnn.data import read_dataset
from popcnn.training.report import Report
from tests.support.datasets import shaded, write_folders, write_idx, write_npz, write_tree

INTEGER = ("--integer", "--net", "mlp", "--device", "reference")
TRAIN = ("train", "--data", "set", "--out", "m.popcnn", "--batch", "4")


def save_position_model(path, lit, labels=None, **preprocessing):
    """Its class `n` is that of a 4x8 image in which only pixel `lit[n]` is bright."""
    builder = popcnn.Builder()
    sums = builder.binary_dense(builder.input((1, 4, 8)), 2 * np.eye(32)[lit] - 1)
    model = builder.build(builder.affine(sums, 1, 0)).with_preprocessing(**preprocessing)
    (model.with_labels(labels) if labels else model).save(path)


def lit_images(positions):
    return (255 * np.eye(32, dtype=np.uint8)[positions]).reshape(-1, 4, 8)


def evaluated(popcnn_command, data):
    result = popcnn_command("eval", "m.popcnn", "--data", data, "--device", "reference", "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


def test_both_commands_say_what_they_used(popcnn_command, tmp_path):
    for split, count in {"trainset": 4, "testset": 2, "dev_set": 1}.items():
        write_tree(tmp_path / "set" / split, cat=count, dog=count + 1)
    train = "train: 9 images from set/trainset: cat (4), dog (5)"
    rest = ["test: 5 images from set/testset: cat (2), dog (3)", "not used: set/dev_set"]
    command = (*TRAIN, *INTEGER, "--steps", "1")
    assert popcnn_command(*command).out.splitlines()[1:4] == [train, *rest]
    assert popcnn_command("eval", "m.popcnn", "--data", "set").out.splitlines()[1:3] == rest

    _, end = popcnn_command(*command, "--out", "n.popcnn", "--json").out.splitlines()
    expected = {
        "classes": ["cat", "dog"],
        "test": {"source": "set/testset", "total": 5, "counts": [2, 3]},
        "unused": ["set/dev_set"],
    }
    assert evaluated(popcnn_command, "set")["data"] == expected
    expected["train"] = {"source": "set/trainset", "total": 9, "counts": [4, 5]}
    assert json.loads(end)["data"] == expected


def test_beside_an_unlabelled_test_set_no_training_image_is_scored(popcnn_command, tmp_path):
    write_tree(tmp_path / "set", **{"train/0": 12, "train/1": 5, "test": 3})
    save_position_model("m.popcnn", [0, 1], resize="stretch")
    used = evaluated(popcnn_command, "set")["data"]
    assert used["test"] == {"source": "a tenth of set/train", "total": 3, "counts": [2, 1]}


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("order", [str, int])
def test_numeric_labels_match_folders_and_arrays(popcnn_command, tmp_path, first, order):
    numbers = np.arange(first, first + 12)
    labels = sorted(map(str, numbers), key=order)
    save_position_model("m.popcnn", [int(label) for label in labels], labels)
    images = lit_images(numbers)
    write_folders(tmp_path / "set", images, numbers, [f"{n:02}" for n in range(13)])
    for name, classes in {"values.npz": numbers, "ranks.npz": numbers - first}.items():
        write_npz(tmp_path / name, x_train=None, y_train=None, x_test=images, y_test=classes)
    write_idx(tmp_path / "t10k-images-idx3-ubyte", images)
    write_idx(tmp_path / "t10k-labels-idx1-ubyte", numbers)
    for data in ("set", "values.npz", "ranks.npz", "."):
        assert evaluated(popcnn_command, data)["correct"] == 12, data


def test_numbers_that_a_user_gave_as_names_are_not_positions(popcnn_command, tmp_path):
    save_position_model("m.popcnn", [0, 1, 2], ["1", "2", "0"])
    write_npz(tmp_path / "a.npz", x_test=lit_images([0, 1, 2]), y_test=np.arange(3))
    assert evaluated(popcnn_command, "a.npz")["correct"] == 3


@pytest.mark.parametrize("first", [0, 1])
def test_emnist_letters_fit_a_model_of_26_or_27_classes(popcnn_command, tmp_path, first):
    save_position_model("m.popcnn", np.arange(first, 27))
    letters = np.arange(1, 27)
    stored = lit_images(letters).swapaxes(1, 2)
    write_idx(tmp_path / "emnist-letters-test-images-idx3-ubyte", stored)
    write_idx(tmp_path / "emnist-letters-test-labels-idx1-ubyte", letters)
    assert evaluated(popcnn_command, ".")["correct"] == 26


@pytest.mark.parametrize("kind", [INTEGER, ("--net", "mnist-mlp", "--device", "cpu")])
def test_a_checkpoint_keeps_its_text_order(popcnn_command, tmp_path, monkeypatch, kind):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    write_folders(tmp_path / "set", *shaded(12), ["1", "2", "10"])
    (tmp_path / "order.txt").write_text("1\n10\n2\n")
    command = (*TRAIN, *kind, "--epochs", "2")
    with monkeypatch.context() as patch:
        patch.setattr(Report, "tested", interrupt)
        assert popcnn_command(*command, "--labels", "order.txt").status == 130
    result = popcnn_command(*command, "--resume")
    assert (result.status, "after step 2" in result.out) == (0, True), result.err
    assert popcnn.load("m.popcnn").labels == ("1", "10", "2")


@pytest.mark.parametrize("interpolation", ["antialiased", "half_pixel"])
def test_large_photos_are_not_held_together(popcnn_command, tmp_path, monkeypatch, interpolation):
    photo = Image.new("L", (2000, 1000))
    monkeypatch.setattr("popcnn.bulk.inputs.BATCH_BYTES", 10**6)
    for name in "01":
        (tmp_path / "set" / name).mkdir(parents=True)
        for number in range(8):
            photo.save(tmp_path / "set" / name / f"{number}.jpg")
    save_position_model("m.popcnn", [0, 1], resize="stretch", interpolation=interpolation)
    evaluated(popcnn_command, "set")  # so that imports do not count
    tracemalloc.start()
    try:
        assert len(read_dataset("set", largest_size=(4, 8)).train) == 14
        assert tracemalloc.get_traced_memory()[1] < 2 * 10**6
        assert evaluated(popcnn_command, "set")["total"] == 16
        assert tracemalloc.get_traced_memory()[1] < 8 * 2 * 10**6
    finally:
        tracemalloc.stop()
