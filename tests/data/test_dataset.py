import numpy as np
import pytest
from PIL import Image

from popcnn import InputError
from popcnn.data import read_dataset
from tests.support.datasets import shaded, write_folders, write_npz

NAMES = ("bus", "car", "train")
PIXELS, CLASSES = shaded(48)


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
