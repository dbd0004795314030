import re

import numpy as np
import pytest
from PIL import Image

from popcnn import InputError
from popcnn.data import read_dataset
from tests.support.datasets import shaded, write_folders, write_idx, write_npz

NAMES = ("bus", "car", "train")
PIXELS, CLASSES = shaded(48)
COLOUR = shaded(48, (8, 6, 3))[0]


@pytest.fixture
def idx_folder(tmp_path):
    write_idx(tmp_path / "train-images-idx3-ubyte.gz", PIXELS)
    write_idx(tmp_path / "train-labels-idx1-ubyte.gz", CLASSES)
    write_idx(tmp_path / "t10k-images.idx3-ubyte", PIXELS[:5])
    write_idx(tmp_path / "t10k-labels.idx1-ubyte", CLASSES[:5])
    return tmp_path


def test_idx_files_are_plain_or_gzipped(idx_folder):
    write_idx(idx_folder / "train-images-idx3-ubyte", PIXELS)  # as torchvision leaves them
    data = read_dataset(idx_folder, labels=NAMES)
    assert (data.labels, data.input_shape) == (NAMES, (1, 8, 8))
    np.testing.assert_array_equal(data.train.pixels[..., 0], PIXELS)
    np.testing.assert_array_equal(data.test.pixels[..., 0], PIXELS[:5])
    assert data.train.classes.tolist() == CLASSES.tolist()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("t10k-images.idx3-ubyte", lambda old: old[:-1], "319 bytes of data.*promises 320"),
        ("t10k-images.idx3-ubyte", lambda old: old[:9], "not an IDX file"),
        ("t10k-labels.idx1-ubyte", lambda old: b"<html>", "not an IDX file"),
        ("t10k-labels.idx1-ubyte", lambda old: old[:-1] + b"\x09", "label 9.*out of range"),
        ("train-labels-idx1-ubyte.gz", lambda old: old[:-9], "damaged"),
    ],
)
def test_a_damaged_idx_file_is_named(idx_folder, name, damage, message):
    (idx_folder / name).write_bytes(damage((idx_folder / name).read_bytes()))
    with pytest.raises(InputError, match=f"{re.escape(name)}.*{message}"):
        read_dataset(idx_folder)


def test_idx_files_come_in_pairs_of_one_data_set(idx_folder):
    (idx_folder / "t10k-labels.idx1-ubyte").unlink()
    with pytest.raises(InputError, match="no file of labels"):
        read_dataset(idx_folder)
    write_idx(idx_folder / "emnist-train-images-idx3-ubyte", PIXELS)
    with pytest.raises(InputError, match="own folder"):
        read_dataset(idx_folder)


@pytest.mark.parametrize("x", [COLOUR, COLOUR.transpose(0, 3, 1, 2), COLOUR.astype(np.float32)])
def test_arrays_come_in_several_forms(tmp_path, x):
    data = read_dataset(write_npz(tmp_path / "a.npz", x_train=x, y_train=CLASSES[:, None] * 1.0))
    np.testing.assert_array_equal(data.train.pixels, COLOUR)
    assert (data.train.classes.tolist(), data.labels) == (CLASSES.tolist(), ("0", "1", "2"))
    assert data.test.pixels.shape == (12, 8, 6, 3)  # from grey images of 8x8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_train": CLASSES[1:]}, "48 images.*47 labels"),
        ({"y_train": CLASSES - 1}, "y_train.*out of range"),
        ({"y_train": np.append(CLASSES[1:], 255)}, "label 255.*out of range"),
        ({"y_test": np.arange(12)}, "y_test.*label 11.*3 classes"),
        ({"y_train": np.eye(3)[CLASSES]}, "one-hot"),
        ({"y_train": CLASSES.astype(str)}, "not whole numbers"),
        ({"y_train": CLASSES * 0}, "only one class"),
        ({"y_train": CLASSES.astype(object)}, "cannot read y_train"),
        ({"x_train": PIXELS / 255}, "without scaling"),
        ({"x_train": PIXELS * np.nan}, "without scaling"),
        ({"x_train": PIXELS.reshape(48, 64)}, "Reshape"),
        ({"x_test": PIXELS[:0]}, "x_test.*no images"),
        ({"y_test": None}, "has no y_test"),
        ({"x_train": None, "y_train": None}, "only a test set"),
    ],
)
def test_wrong_arrays_are_explained(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read_dataset(write_npz(tmp_path / "a.npz", **changes))


def test_what_is_not_a_data_set_is_explained(tmp_path):
    (tmp_path / "a.npz").write_text("text")
    (tmp_path / "a.csv").write_text("text")
    np.savez(tmp_path / "b.npz", images=PIXELS)
    messages = {
        "a.npz": "not an .npz",
        "b.npz": "images.*Save x_train",
        "a.csv": "not a data set",
        "gone": "no file or folder",
        ".": "no folders of images",
    }
    for name, message in messages.items():
        with pytest.raises(InputError, match=message):
            read_dataset(tmp_path / name)


def test_without_a_test_set_a_tenth_of_each_class_is_held_out(tmp_path):
    data = read_dataset(write_folders(tmp_path, PIXELS, CLASSES, NAMES))
    assert (data.labels, data.input_shape) == (NAMES, (1, 8, 8))
    assert data.test.classes.tolist() == [0, 0, 1, 1, 2, 2]
    everything = np.concatenate([data.train.pixels, data.test.pixels])
    assert sorted(p.tobytes() for p in everything) == sorted(p.tobytes() for p in PIXELS)


@pytest.mark.parametrize("split", ["test", "Val"])
def test_splits_share_the_numbers_of_their_classes(tmp_path, split):
    write_folders(tmp_path / "train", PIXELS, CLASSES, NAMES)
    write_folders(tmp_path / split, PIXELS[1:3], CLASSES[1:3], NAMES)
    data = read_dataset(tmp_path)
    assert (len(data.train), data.test.classes.tolist()) == (48, [1, 2])
    write_folders(tmp_path / split, PIXELS[:1], [0], ["boat"])
    with pytest.raises(InputError, match=r"boat.*lacks"):
        read_dataset(tmp_path)


def test_mixed_images_are_fitted_and_bad_ones_reported(tmp_path):
    write_folders(tmp_path, PIXELS, CLASSES, NAMES)
    Image.new("RGB", (50, 30), "red").save(tmp_path / "bus" / "!red.PNG")
    for litter in ("car/broken.jpg", "car/notes.txt", "car/.hidden.png", "__MACOSX/a.png"):
        (tmp_path / litter).parent.mkdir(exist_ok=True)
        (tmp_path / litter).write_text("text")
    (tmp_path / "empty").mkdir()
    reasons = []
    data = read_dataset(tmp_path, largest_size=(12, 10), on_error=reasons.append)
    assert (data.labels, data.input_shape) == (NAMES, (3, 12, 10))
    assert len(data.train) + len(data.test) == 49
    assert (data.train.pixels[0] == (255, 0, 0)).all()
    assert ["empty" in reasons[0], "broken.jpg" in reasons[1], len(reasons)] == [True, True, 2]


def test_normalization_is_exact_in_float32(tmp_path):
    mean, scale = read_dataset(write_npz(tmp_path / "a.npz")).normalization()
    assert (mean, scale) == (round(PIXELS.mean()), 1 / 64)


@pytest.mark.parametrize(
    ("parents", "counts"),
    [
        (["unpacked/set/train", "unpacked/set/test"], (4, 4)),
        (["seg_train/seg_train", "seg_test/seg_test"], (4, 4)),
        (["training set", "Val-2017"], (4, 4)),
        (["unpacked"], (2, 2)),
    ],
)
def test_parts_and_wrappers_are_not_taken_for_classes(tmp_path, parents, counts):
    for folder in (tmp_path / parent / name for parent in parents for name in NAMES[:2]):
        folder.mkdir(parents=True)
        for number in range(2):
            Image.fromarray(PIXELS[number]).save(folder / f"{number}.png")
    data = read_dataset(tmp_path)
    assert (data.labels, len(data.train), len(data.test)) == (NAMES[:2], *counts)
