import numpy as np
import pytest

from popcnn import InputError
from popcnn.data import read_dataset
from tests.support.datasets import write_tree

PETS = ("cat", "dog")


def read(root, **settings):
    """The labels, the count of each class in each split, and what was reported."""
    reasons = []
    data = read_dataset(root, on_error=reasons.append, **settings)
    counts = (np.bincount(split.classes).tolist() for split in (data.train, data.test))
    return data.labels, *counts, reasons


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("trainset", "testset"),
        ("TrainingData", "TestData"),
        ("TRAININGDATA", "VALIDATIONSET"),
        ("train_set", "eval_set"),
        ("trainpictures", "testpictures"),
        ("petsTrain", "petsTest"),
        ("train", "dev"),
        ("Train", "Eval"),
        ("train", "hold-out"),
        ("train2017", "val2017"),
        ("train/train", "test/test"),
        ("training_data/train", "training_data/test"),
        (".", "test"),
    ],
)
def test_splits_are_not_classes(tmp_path, train, test):
    write_tree(tmp_path / train, cat=4, dog=5)
    write_tree(tmp_path / test, Cat=2, dog=3)
    assert read(tmp_path) == (PETS, [4, 5], [2, 3], [])


def test_splits_may_lie_inside_the_classes(tmp_path):
    write_tree(tmp_path / "cat", train=4, test=2)
    write_tree(tmp_path / "dog", train=5, test=3)
    assert read(tmp_path) == (PETS, [4, 5], [2, 3], [])


def test_the_first_labelled_test_set_is_used_and_other_folders_are_reported(tmp_path):
    for split, count in {"train": 5, "dev": 1, "val": 2, "extra": 3}.items():
        write_tree(tmp_path / split, cat=count, dog=count)
    write_tree(tmp_path, test=4)
    write_tree(tmp_path, train=1)
    *found, (unlabelled, stranger, loose) = read(tmp_path)
    assert found == [PETS, [5, 5], [2, 2]]
    assert unlabelled.startswith(f"{tmp_path / 'test'} has no class folders")
    assert stranger.startswith(f"{tmp_path / 'extra'} is neither")
    assert loose.startswith(f"{tmp_path / 'train'} has 1 image")


@pytest.mark.parametrize("test", ["test", "test1", "test/unknown", "Test_Images", "unlabeled"])
def test_an_unlabelled_test_set_is_left_out(tmp_path, test):
    write_tree(tmp_path, **{"train/cat": 4, "train/dog": 5, test: 3})
    *found, (reason,) = read(tmp_path)
    assert (found, "no class folders" in reason) == ([PETS, [3, 4], [1, 1]], True)


def test_an_empty_test_set_is_reported(tmp_path):
    write_tree(tmp_path / "train", cat=4, dog=5)
    (tmp_path / "val" / "cat").mkdir(parents=True)
    assert read(tmp_path)[3] == [f"{tmp_path / 'val'} has no class folders of images"]


@pytest.mark.parametrize(
    "folders",
    [
        "bus car train/steam train/diesel",
        "bus/a bus/b car/c car/d train/e train/f",
        "bus car dev/2020 dev/2021",
        "bus steam_train/a steam_train/b",
        "bus train train/steam",
        "bus/images car/images train/images",
        "bus car test train",
    ],
)
def test_classes_may_have_the_names_of_splits(tmp_path, folders):
    write_tree(tmp_path, **dict.fromkeys(folders.split(), 2))
    labels, train, test, reasons = read(tmp_path)
    assert labels == tuple(sorted({name.split("/")[0] for name in folders.split()}))
    assert (sum(train + test), reasons) == (2 * len(folders.split()), [])


@pytest.mark.parametrize(
    "folders",
    [
        "a/cat a/dog b/cat b/dog",
        "car/day car/night train/day train/night",
        "bus/day bus/night car/day car/night train/day train/night",
        "bus train/steam train/diesel",
        "train1/cat train1/dog train2/cat train2/dog",
        "test train",
    ],
)
def test_ambiguous_folders_are_refused_and_the_remedies_work(tmp_path, folders):
    root = write_tree(tmp_path / "set", **dict.fromkeys(folders.split(), 2))
    with pytest.raises(InputError, match=r"splits or classes.*new folder named train"):
        read_dataset(root)
    names = tuple(sorted(path.name for path in root.iterdir()))
    assert read(root, labels=names)[0] == names
    root.rename(tmp_path / "train")
    assert read(tmp_path)[0] == read(tmp_path / "train")[0] == names


def test_numbered_folders_are_in_numeric_order_unless_labels_give_another(tmp_path):
    write_tree(tmp_path, **{"2": 2, "10": 3, "1": 4})
    assert read(tmp_path)[:2] == (("1", "2", "10"), [3, 1, 2])
    assert read(tmp_path, labels=["1", "10", "2"])[:2] == (("1", "10", "2"), [3, 2, 1])
    with pytest.raises(InputError, match="name its classes"):
        read_dataset(tmp_path, labels=["a", "b", "c"])


def test_labels_match_folders_that_are_spelt_a_little_differently(tmp_path):
    write_tree(tmp_path, **{"cafe\u0301": 2, "Great White": 3})
    labels = ("caf\xe9", "great\xa0white")
    assert read(tmp_path, labels=labels)[:2] == (labels, [1, 2])


def test_links_are_followed_and_dead_ones_reported(tmp_path):
    store = write_tree(tmp_path / "store", **{"cat": 4, "dog": 5, "held/cat": 2, "held/dog": 3})
    (train := tmp_path / "set" / "train").mkdir(parents=True)
    targets = {"cat": store / "cat", "dog": store / "dog", "gone": store / "gone", "up": ".."}
    for name, target in targets.items():
        (train / name).symlink_to(target)
    (train.parent / "val").symlink_to(store / "held")
    *found, (gone, up) = read(train.parent)
    assert found == [PETS, [4, 5], [2, 3]]
    assert (str(train / "gone") in gone, str(train / "up") in up) == (True, True)
