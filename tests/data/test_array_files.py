import pickle
import re

import numpy as np
import pytest

from popcnn import InputError
from popcnn.data import read_dataset
from tests.support.datasets import shaded, write_cifar, write_idx, write_npz

NAMES = ("bus", "car", "train")
PIXELS, CLASSES = shaded(48)
COLOUR = shaded(48, (8, 6, 3))[0]
CIFAR = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
PICKLE = pickle.dumps({"labels": [1]}, protocol=2)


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


def test_emnist_is_upright_with_its_letters_from_a(tmp_path):
    upright = np.random.default_rng(0).integers(0, 256, (26, 6, 6), np.uint8)
    for subset, classes in {"letters": np.arange(1, 27), "digits": np.arange(26) % 10}.items():
        for split in ("train", "test"):
            prefix = tmp_path / f"emnist-{subset}-{split}"
            write_idx(tmp_path / f"{prefix}-images-idx3-ubyte.gz", upright.swapaxes(1, 2))
            write_idx(tmp_path / f"{prefix}-labels-idx1-ubyte.gz", classes)
    with pytest.raises(InputError, match="Name one file"):
        read_dataset(tmp_path)
    assert len(read_dataset(tmp_path / "emnist-digits-test-labels-idx1-ubyte.gz").labels) == 10
    data = read_dataset(letters := tmp_path / "emnist-letters-train-images-idx3-ubyte.gz")
    np.testing.assert_array_equal(data.train.pixels[..., 0], upright)
    np.testing.assert_array_equal(data.test.pixels[..., 0], upright)
    assert "".join(data.labels[n] for n in data.test.classes) == "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
    padded = read_dataset(letters, labels=["none", *data.labels])
    assert padded.train.classes.tolist() == list(range(1, 27))
    for path in [*tmp_path.glob("*digits-train*"), *tmp_path.glob("*letters-test*")]:
        path.unlink()
    with pytest.raises(InputError, match="has both"):
        read_dataset(tmp_path)


@pytest.fixture
def cifar(tmp_path):
    write_cifar(tmp_path / "cifar-10-batches-bin", CIFAR)
    return tmp_path / "cifar-10-batches-bin"


def test_cifars_folder_or_its_parent_is_read(cifar):
    pixels, classes = write_cifar(cifar, CIFAR)
    for data in map(read_dataset, (cifar, cifar.parent)):
        assert (data.labels, data.input_shape) == (CIFAR, (3, 32, 32))
        np.testing.assert_array_equal(data.train.pixels, pixels[:40])
        np.testing.assert_array_equal(data.test.pixels, pixels[40:])
        assert [*data.train.classes, *data.test.classes] == classes.tolist()


def test_cifars_names_are_replaced_saved_by_windows_or_absent(cifar):
    assert read_dataset(cifar, labels=list("abcdefghij")).labels == tuple("abcdefghij")
    (cifar / "batches.meta.txt").write_bytes(" \r\n".join(CIFAR).encode("utf-8-sig"))
    assert read_dataset(cifar).labels == CIFAR
    (cifar / "batches.meta.txt").unlink()
    assert read_dataset(cifar).labels == tuple("0123456789")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("data_batch_2.bin", lambda old: old[:-1], "is truncated.*61,459 bytes"),
        ("test_batch.bin", lambda old: b"", "is truncated.* 0 bytes"),
        ("test_batch.bin", lambda old: old[:3073] + b"\x0a" + old[3074:], "label 10.*out of range"),
        ("data_batch_1.bin", lambda old: PICKLE, "Python version"),
        ("batches.meta.txt", lambda old: b"name\n" + old, "11 names"),
    ],
)
def test_a_damaged_cifar_file_is_named(cifar, name, damage, message):
    (cifar / name).write_bytes(damage((cifar / name).read_bytes()))
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_dataset(cifar)


def test_a_missing_cifar_file_is_named(cifar):
    (cifar / "data_batch_1.bin").unlink()
    with pytest.raises(InputError, match=r"no data_batch_1\.bin"):
        read_dataset(cifar)


def test_the_python_version_is_refused_unless_the_binary_one_is_beside_it(tmp_path):
    (pickles := tmp_path / "cifar-10-batches-py").mkdir()
    (pickles / "data_batch_1").write_bytes(PICKLE)
    for path in (pickles, tmp_path):
        with pytest.raises(InputError, match=r"Python version.*cifar-10-binary\.tar\.gz"):
            read_dataset(path)
    write_cifar(tmp_path / "cifar-10-batches-bin")
    assert len(read_dataset(tmp_path).train) == 40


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
