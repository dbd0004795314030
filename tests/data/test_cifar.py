import pickle

import numpy as np
import pytest

from popcnn import InputError
from popcnn.data import read_dataset
from tests.support.datasets import write_cifar

NAMES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
PICKLE = pickle.dumps({"labels": [1]}, protocol=2)


@pytest.fixture
def folder(tmp_path):
    write_cifar(tmp_path / "cifar-10-batches-bin", NAMES)
    return tmp_path / "cifar-10-batches-bin"


def test_the_folder_or_its_parent_is_read(folder):
    pixels, classes = write_cifar(folder, NAMES)
    for data in map(read_dataset, (folder, folder.parent)):
        assert (data.labels, data.input_shape) == (NAMES, (3, 32, 32))
        np.testing.assert_array_equal(data.train.pixels, pixels[:40])
        np.testing.assert_array_equal(data.test.pixels, pixels[40:])
        assert [*data.train.classes, *data.test.classes] == classes.tolist()


def test_names_are_replaced_saved_by_windows_or_absent(folder):
    assert read_dataset(folder, labels=list("abcdefghij")).labels == tuple("abcdefghij")
    (folder / "batches.meta.txt").write_bytes(" \r\n".join(NAMES).encode("utf-8-sig"))
    assert read_dataset(folder).labels == NAMES
    (folder / "batches.meta.txt").unlink()
    assert read_dataset(folder).labels == tuple("0123456789")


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
def test_a_damaged_file_is_named(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_dataset(folder)


def test_a_missing_file_is_named(folder):
    (folder / "data_batch_1.bin").unlink()
    with pytest.raises(InputError, match=r"no data_batch_1\.bin"):
        read_dataset(folder)


def test_the_python_version_is_refused_unless_the_binary_one_is_beside_it(tmp_path):
    (pickles := tmp_path / "cifar-10-batches-py").mkdir()
    (pickles / "data_batch_1").write_bytes(PICKLE)
    for path in (pickles, tmp_path):
        with pytest.raises(InputError, match=r"Python version.*cifar-10-binary\.tar\.gz"):
            read_dataset(path)
    write_cifar(tmp_path / "cifar-10-batches-bin")
    assert len(read_dataset(tmp_path).train) == 40
