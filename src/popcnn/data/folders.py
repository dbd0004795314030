"""An image folder: a folder a class, perhaps under `train` and `test` or `val`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from popcnn.data.examples import Examples, OnError, Source
from popcnn.errors import InputError
from popcnn.vision.folders import find_pictures
from popcnn.vision.pictures import picture_formats

_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")
_ARCHIVE_LITTER = "__MACOSX"

_Classes = dict[str, list[Path]]


def read_folders(root: Path, on_error: OnError) -> Source:
    root = _unwrapped(root)
    trains, tests = _parts(root)
    # A lone `train` among other folders of pictures is a class, as `bus` and `car` are.
    if not any(map(_subfolders, trains + tests)) and not (trains and tests):
        trains, tests = [root], []
    # A competition's `test` has no labels, and its `val` does.
    tests.sort(key=lambda folder: not _subfolders(folder))
    train, test = (_classes(found[0], on_error) if found else {} for found in (trains, tests))
    names = tuple(train or test)
    if strangers := [name for name in test if name not in names]:
        raise InputError(
            f"{tests[0]} has the classes {strangers[:10]}, which {trains[0]} lacks. "
            f"Give the folders the same names in both"
        )
    return Source(
        _examples(trains[0], train, names) if train else None,
        _examples(tests[0], test, names) if test else None,
        names,
        is_numbered=False,
    )


def common_shape(files: Sequence[Path], largest: tuple[int, ...]) -> tuple[int, ...]:
    """(C, H, W): grey if all are, and their own size if they share one within `largest`."""
    formats, sizes, grey = list(set(picture_formats().values())), set(), True
    for path in files:
        try:
            with Image.open(path, formats=formats) as picture:
                sizes.add(picture.size[::-1])
                grey = grey and Image.getmodebase(picture.mode) == "L"
        except Exception:  # it is reported when it is decoded
            continue
    own = sizes.pop() if len(sizes) == 1 else largest
    return 1 if grey else 3, *(own if np.all(np.less_equal(own, largest)) else largest)


def _unwrapped(root: Path) -> Path:
    """An archive unpacks into a lone folder. A lone part or class is not such a folder."""
    inner = _subfolders(root)
    if len(inner) != 1 or inner[0].name.lower() in _TRAIN + _TEST or _has_pictures(inner[0]):
        return root
    deeper = _unwrapped(inner[0])
    return deeper if len(_subfolders(deeper)) > 1 else root


def _has_pictures(folder: Path) -> bool:
    return any(path.suffix.lower() in picture_formats() for path in folder.iterdir())


def _parts(root: Path) -> list[list[Path]]:
    """The folders that may be the training set, and those that may be the test set."""
    folders, kinds = _subfolders(root), (_TRAIN, _TEST)
    exact = [[x for name in names for x in folders if x.name.lower() == name] for names in kinds]
    words = {x: re.findall("[a-z]+", x.name.lower()) for x in folders if _subfolders(x)}
    loose = [[x for name in names for x in words if name in words[x]] for names in kinds]
    # `seg_train` is a part beside `seg_test`. Without such a partner, `steam_train` is a class.
    is_pair = all(loose) and set(loose[0]).isdisjoint(loose[1])
    found = loose if is_pair and not all(exact) else exact
    return [[_unwrapped(folder) for folder in part] for part in found]


def _subfolders(folder: Path) -> list[Path]:
    visible = (p for p in folder.iterdir() if p.name[0] != "." and p.name != _ARCHIVE_LITTER)
    return sorted((path for path in visible if path.is_dir()), key=lambda path: path.name)


def _classes(parent: Path, on_error: OnError) -> _Classes:
    found = {
        folder.name: list(find_pictures(folder, lambda error: on_error(str(error))))
        for folder in _subfolders(parent)
    }
    if not any(found.values()):
        raise InputError(
            f"{parent} has no folders of pictures, and no IDX or CIFAR-10 files. Put each class's "
            f"pictures in a folder with its name"
        )
    for name in (name for name, files in found.items() if not files):
        on_error(f"there are no pictures in {parent / name}")
    return {name: files for name, files in found.items() if files}


def _examples(parent: Path, classes: _Classes, names: tuple[str, ...]) -> Examples:
    numbers = np.array([names.index(name) for name in classes], np.int64)
    counts = [len(files) for files in classes.values()]
    files = [path for files in classes.values() for path in files]
    return Examples(str(parent), files, np.repeat(numbers, counts))
