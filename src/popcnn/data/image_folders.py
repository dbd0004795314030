"""Data sets of image files: a folder a class, perhaps under a folder a split.

Most of the work is to tell splits from classes. Splits hold the same class folders, and their names
tell which is for training. Neither is enough alone: `train` may be a class, and classes may all
have the subfolders `day` and `night`.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from popcnn.data.examples import Examples, Source, in_class_order, match_names
from popcnn.errors import InputError
from popcnn.vision.folders import OnError, find_images
from popcnn.vision.image_formats import is_image, open_image

_Files = dict[str, list[Path]]  # by class

TRAIN_NAMES = ("train", "training", "trainval", "learn", "learning")
TEST_NAMES = (  # in order of preference
    *("test", "testing", "val", "valid", "validation", "validate"),
    *("dev", "development", "eval", "evaluation", "holdout", "heldout"),
)
_UNLABELLED = ("pred", "predict", "prediction", "unlabeled", "unlabelled", "inference")
_FILLER = "(?:set|data|split|images?|imgs?|pictures|photos|files|folder|dir)*"
_ARCHIVE_LITTER = "__MACOSX"


def read_image_folders(path: Path, on_error: OnError, known: Sequence[str]) -> Source:
    layout = _find_layout(path, known)
    parts = [part for part in (layout.train, layout.test) if part]
    files = [_files(part, on_error) for part in parts]
    names = in_class_order(files[0])
    found = [_examples(*pair, names, parts[0].origin) for pair in zip(parts, files, strict=True)]
    train, test = found[0] if layout.train else None, found[-1] if layout.test else None
    if train and not test and layout.unlabelled:
        train, test = train.hold_out()

    skipped = [f"{x.path} has no class folders of images" for x in layout.unlabelled]
    skipped += [f"{x.path} is neither the training set nor a test set" for x in layout.unrelated]
    for parent in dict.fromkeys([layout.root, *(part.parent for part in parts if part.parent)]):
        for link in parent.listing.dead_links:
            on_error(f"the link {link} is broken, or leads back to a folder around it")
        if count := parent.listing.images:
            skipped.append(f"{parent.path} has {count:,} image(s) outside its class folders")
    unused = [str(x.path) for x in (*layout.spare, *layout.unlabelled, *layout.unrelated)]
    return Source(train, test, names, is_numbered=False, unused=unused, skipped=skipped)


def _files(part: Part, on_error: OnError) -> _Files:
    found = {name: list(find_images(x.path, on_error)) for name, x in part.classes.items()}
    if not any(found.values()):
        raise InputError(
            f"{part.origin} has no folders of images, and no IDX or CIFAR-10 files. Put each "
            f"class's images in a folder with its name"
        )
    for name in (name for name, files in found.items() if not files):
        on_error(f"there are no images in {part.classes[name].path}")
    return {name: files for name, files in found.items() if files}


def _examples(part: Part, files: _Files, names: Sequence[str], names_from: Path) -> Examples:
    numbers = match_names(files, names)
    if unknown := [name for name in files if name not in numbers]:
        raise InputError(
            f"{part.origin} has the classes {unknown[:10]}, which {names_from} lacks. "
            f"Give the folders the same names in both"
        )
    order = sorted(files, key=numbers.__getitem__)
    classes = np.array([numbers[name] for name in order for _ in files[name]], np.int64)
    return Examples(str(part.origin), [path for name in order for path in files[name]], classes)


def common_shape(files: Sequence[Path], largest: tuple[int, ...]) -> tuple[int, ...]:
    """(C, H, W): grey if all are, and their own size if they share one within `largest`."""
    sizes, grey = set(), True
    for path in files:
        try:
            with path.open("rb") as file, open_image(file, str(path)) as image:
                sizes.add(image.size[::-1])
                grey = grey and Image.getmodebase(image.mode) == "L"
        except Exception:  # it is reported when it is decoded
            continue
    own = sizes.pop() if len(sizes) == 1 else largest
    return 1 if grey else 3, *(own if np.all(np.less_equal(own, largest)) else largest)


# Telling splits from classes


class Listing(NamedTuple):
    subfolders: list[Folder]
    dead_links: list[Path]  # those to nothing, and those back to a folder around this one
    images: int  # the count of those outside the subfolders


class Folder:
    """It is listed once, when first needed. Links are followed."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.name

    @cached_property
    def listing(self) -> Listing:
        folders, dead_links, images = [], [], 0
        here = self.path.resolve()
        with os.scandir(self.path) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name == _ARCHIVE_LITTER:
                    continue
                if entry.is_symlink() and not _leads_on(entry.path, here):
                    dead_links.append(Path(entry))
                elif entry.is_dir():
                    folders.append(Folder(Path(entry)))
                else:
                    images += is_image(entry.path)
        return Listing(sorted(folders, key=lambda folder: folder.name), sorted(dead_links), images)

    @cached_property
    def filled(self) -> list[Folder]:
        """The subfolders with an image at any depth."""
        return [x for x in self.listing.subfolders if any(find_images(x.path))]

    @cached_property
    def unwrapped(self) -> Folder:
        """Skips the lone folder that an archive unpacks into, but not a lone class."""
        if len(self.listing.subfolders) != 1 or self.listing.dead_links or not self.filled:
            return self
        inner = self.filled[0]
        if inner.listing.images and not _named(inner.filled, TRAIN_NAMES):
            return self
        return inner.unwrapped if len(inner.unwrapped.filled) > 1 else self

    @property
    def classes(self) -> list[str]:
        """The class names that it would have, if it were a split."""
        return [folder.name for folder in self.unwrapped.filled]


def _leads_on(link: str, here: Path) -> bool:
    target = Path(os.path.realpath(link))
    return os.path.exists(link) and not here.is_relative_to(target)  # noqa: PTH110 (it never raises)


@dataclass(frozen=True)
class Part:
    """The class folders of one split."""

    origin: Path
    classes: dict[str, Folder]
    parent: Folder | None = None  # of all the classes

    @classmethod
    def inside(cls, parent: Folder, without: Sequence[Folder] = ()) -> Part:
        classes = {x.name: x for x in parent.listing.subfolders if x not in without}
        return cls(parent.path, classes, parent)


@dataclass(frozen=True)
class Layout:
    root: Folder
    train: Part | None  # or everything, where there are no splits
    test: Part | None = None
    spare: Sequence[Folder] = ()  # further test sets
    unlabelled: Sequence[Folder] = ()  # splits without class folders
    unrelated: Sequence[Folder] = ()  # beside the splits


def _find_layout(path: Path, known: Sequence[str]) -> Layout:
    """Folders whose names are all among the `known` classes are never ambiguous."""
    given = Folder(path)
    root = given.unwrapped
    if layout := _splits(root) or _splits_in_classes(root):
        return layout
    is_declared = root.path.absolute().name.lower() in TRAIN_NAMES + TEST_NAMES
    names = [folder.name for folder in root.filled]
    if not is_declared and len(match_names(names, known)) < len(names):
        _require_classes(root)
    if root is not given and _named([root], TEST_NAMES):
        return Layout(root, None, Part.inside(root))
    return Layout(root, Part.inside(root))


def _splits(root: Folder) -> Layout | None:
    """`train/cat`, `test/cat` and so on, where both the names and the structure say so."""
    folders = root.filled
    trains = [x for x in _named(folders, TRAIN_NAMES) if x.classes]
    trains = trains or [x for x in _named(folders, TRAIN_NAMES, loosely=True) if x.classes]
    if len(trains) > 1:
        trains = [x for x in trains if x.name.lower() == "train"] or trains
    if len(trains) != 1:
        return None if trains else _test_splits(root)
    train = trains[0]
    candidates = [x for x in _named(folders, TEST_NAMES, loosely=True) if x is not train]
    tests = [x for x in candidates if _is_labelled(x, train)]
    unlabelled = [x for x in candidates + _named(folders, _UNLABELLED, True) if x not in tests]
    others = [x for x in folders if x not in (train, *tests, *unlabelled)]
    if any(_shared_classes(x, train) for x in tests):
        is_sure = bool(_named([train], TRAIN_NAMES)) or sum(bool(x.classes) for x in others) < 2
    else:
        is_sure = not others and bool(_named([train], TRAIN_NAMES) or candidates)
    if not is_sure:
        return None
    unlabelled += [x for x in _named(root.listing.subfolders, TEST_NAMES) if x not in folders]
    test = Part.inside(_class_parent(tests[0], train)) if tests else None
    return Layout(root, Part.inside(train.unwrapped), test, tests[1:], unlabelled, others)


def _test_splits(root: Folder) -> Layout | None:
    """Test sets alone, or beside the class folders of the training set."""
    tests = [x for x in _named(root.filled, TEST_NAMES) if x.classes]
    others = [x.name for x in root.filled if x not in tests]
    if not tests or (others and not match_names(tests[0].classes, others)):
        return None
    train = Part.inside(root, without=tests) if others else None
    return Layout(root, train, Part.inside(tests[0].unwrapped), tests[1:])


def _splits_in_classes(root: Folder) -> Layout | None:
    """`cat/train`, `cat/test`, `dog/train` and so on."""
    trains, tests, spare = {}, {}, list[Folder]()
    for folder in root.filled:
        train, test = _named(folder.filled, TRAIN_NAMES), _named(folder.filled, TEST_NAMES)
        is_split = len(train) == 1 and test and len(folder.filled) == 1 + len(test)
        if not is_split or folder.listing.images or train[0].filled:
            return None
        trains[folder.name], tests[folder.name] = train[0], test[0]
        spare += test[1:]
    if not trains:
        return None
    parts = [Part(root.path / "*" / next(iter(x.values())).name, x) for x in (trains, tests)]
    return Layout(root, parts[0], parts[1], spare)


def _require_classes(root: Folder) -> None:
    """Refuses folders that could as well be splits."""
    folders = root.filled
    counts = Counter(name.lower() for folder in folders for name in folder.classes)
    alike = [x for x in folders if sum(counts[name.lower()] > 1 for name in x.classes) > 1]
    trains, tests = _named(folders, TRAIN_NAMES), _named(folders, TEST_NAMES)
    nested = [x for x in trains + tests if x.classes and not x.listing.images]
    others = len(folders) - len(trains) - len(tests)
    if 2 * len(alike) >= len(folders) and not all(x.listing.images for x in alike):
        shared = [name for name in alike[0].classes if counts[name.lower()] > 1]
        finding = f"{_listed(alike)} hold the same folders, such as {shared[:3]}"
    elif nested and (others < 2 or (trains and tests)):
        finding = f"{nested[0].name!r} holds the folders {nested[0].classes[:3]}"
    elif others < 2 and trains and tests:
        finding = f"{_listed(trains + tests)} have no class folders"
    else:
        return
    raise InputError(
        f"cannot tell whether the folders {_listed(folders)} in {root.path} are splits or "
        f"classes: {finding}. If they are splits, name them train and test, give each a folder a "
        f"class, and move any others away; or give the path of one. If they are classes, move "
        f"them all into a new folder named train"
    )


def _named(folders: Sequence[Folder], words: Iterable[str], loosely: bool = False) -> list[Folder]:
    """`train` fits `TrainSet` and `train_2017`, and loosely `seg_train`. The best come first."""
    ranks: dict[Folder, tuple[int, int]] = {}
    for rank, word in enumerate(words):
        pattern = re.compile(word + _FILLER)
        for folder in folders:
            if word not in (letters := re.sub(r"[\W\d_]", "", folder.name.lower())):
                continue
            parts = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", folder.name)
            if pattern.fullmatch(letters):
                ranks.setdefault(folder, (folder.name.lower() != word, rank))
            elif loosely and any(pattern.fullmatch(part.lower()) for part in parts):
                ranks.setdefault(folder, (2, rank))
    return sorted(ranks, key=ranks.__getitem__)


def _class_parent(test: Folder, train: Folder) -> Folder:
    """A test set's lone folder is a class if the training set has it."""
    return test if match_names((x.name for x in test.filled), train.classes) else test.unwrapped


def _shared_classes(test: Folder, train: Folder) -> int:
    return len(match_names((x.name for x in _class_parent(test, train).filled), train.classes))


def _is_labelled(test: Folder, train: Folder) -> bool:
    """A competition's test images lie in `test` itself, or in one folder such as `test/unknown`."""
    return len(test.classes) > 1 or _shared_classes(test, train) > 0


def _listed(folders: Sequence[Folder]) -> list[str]:
    return [folder.name for folder in folders[:10]]
