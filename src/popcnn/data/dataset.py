"""From a path to a data set in memory, at one size, ready to train on."""

from __future__ import annotations

import os
import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from popcnn.backends.host_images import resize_antialiased
from popcnn.data.array_files import read_array_files, require_no_cifar_pickles
from popcnn.data.box_sets import require_no_boxes
from popcnn.data.examples import Examples, Source, match_names
from popcnn.data.image_folders import common_shape, read_image_folders
from popcnn.errors import InputError
from popcnn.formats import Progress
from popcnn.graph.images import MAX_CHANNELS, Fitting
from popcnn.graph.preprocessing import Preprocessing
from popcnn.graph.tensor import FLOAT32, Array, TensorType
from popcnn.limits import reporting_memory
from popcnn.vision.folders import OnError

RESIZE = "stretch"
_MEASURED_PIXELS = 2**22
_LISTED_CLASSES = 30
_KINDS = (
    "a folder with a folder of images a class, a folder of IDX files or of CIFAR-10's binary "
    "files, or an .npz file"
)


@dataclass(frozen=True, eq=False)
class Split:
    pixels: Array  # `uint8`, (N, H, W, C)
    classes: Array  # `int64`, (N,)

    def __len__(self) -> int:
        return len(self.classes)


@dataclass(frozen=True, eq=False)
class Dataset:
    train: Split
    test: Split
    labels: tuple[str, ...]  # the classes' names, or their numbers where they have none

    @property
    def input_shape(self) -> tuple[int, int, int]:
        _, height, width, channels = self.train.pixels.shape
        return channels, height, width

    def normalization(self) -> tuple[int, float]:
        """A whole mean and a power of two, so that sums of `(pixel - mean) * scale` are exact."""
        sample = self.train.pixels[:: self.train.pixels.size // _MEASURED_PIXELS + 1]
        spread = max(float(sample.std()), 1.0)
        return round(float(sample.mean())), 2.0 ** -round(float(np.log2(spread)))

    def checksum(self) -> int:
        """Of the training images and their classes."""
        pixels, classes = map(np.ascontiguousarray, (self.train.pixels, self.train.classes))
        return zlib.crc32(pixels.data, zlib.crc32(classes.data))


def read_dataset(
    path: str | os.PathLike[str],
    *,
    input_shape: Sequence[int] | None = None,
    largest_size: Sequence[int] = (224, 224),
    labels: Sequence[str] | None = None,
    on_error: OnError = warnings.warn,
    progress: Progress | None = None,
) -> Dataset:
    """Reads an image folder, a folder of IDX files or of CIFAR-10's, or an `.npz` file.

    Images are stretched to `input_shape`, (C, H, W). Without it, arrays keep their shape; so do
    image files that share one size within `largest_size`, and others get that size. `labels`
    names the numbered classes of arrays, or orders class folders. Where there is no test set, every
    tenth image of each class becomes one. `on_error` gets the reason for each thing left out.
    """
    return load_dataset(Path(path), input_shape, largest_size, labels, on_error, progress)[0]


class Origins(NamedTuple):
    train: str
    test: str
    unused: Sequence[str]  # folders of images
    is_numbered: bool  # whether the files number the classes, which folders do not
    is_held_out: bool  # whether the test set was taken from the training set


@reporting_memory("hold the data set", "Use fewer images, or a smaller input shape")
def load_dataset(
    path: Path,
    input_shape: Sequence[int] | None,
    largest_size: Sequence[int],
    labels: Sequence[str] | None,
    on_error: OnError,
    progress: Progress | None,
) -> tuple[Dataset, Origins]:
    """`read_dataset`, and where its two splits came from."""
    train, test, names, origins = open_splits(path, labels, on_error)
    if input_shape is not None:
        shape = tuple(input_shape)
    elif isinstance(images := train.images, np.ndarray):
        shape = (images.shape[3], *images.shape[1:3])
    else:
        held_out = test.images if origins.is_held_out else []
        shape = common_shape([*images, *held_out], tuple(largest_size))
    if len(shape) != 3 or min(shape) < 1 or shape[0] > MAX_CHANNELS:
        raise InputError(
            f"the input shape is 1 to {MAX_CHANNELS} channels, a height and a width, not {shape}"
        )
    fitting = Fitting(Preprocessing.from_arguments(resize=RESIZE), TensorType(FLOAT32, shape))
    splits = [_fitted(part, fitting, on_error, progress) for part in (train, test)]
    return in_order(Dataset(splits[0], splits[1], names), labels or names), origins


def open_splits(
    path: Path, labels: Sequence[str] | None, on_error: OnError
) -> tuple[Examples, Examples, tuple[str, ...], Origins]:
    """The training and the test set, not yet decoded, and the names of their class numbers."""
    try:
        source = open_source(path, on_error, labels or ()).numbered_for(len(labels or ()))
    except InputError:
        require_no_boxes(path)  # the likelier cause
        raise
    if not source.is_numbered:
        require_no_boxes(path, source.names or ())
    for reason in source.skipped:
        on_error(reason)
    if source.train is None:
        raise InputError(f"{path} has only a test set. Add the training images and labels")
    names = _class_names(source, source.train, labels)
    train, test = source.train.hold_out() if source.test is None else (source.train, source.test)
    origins = Origins(train.origin, test.origin, source.unused, source.is_numbered, not source.test)
    return train, test, names, origins


@reporting_memory("hold the data set", "Use fewer or smaller images")
def open_source(path: Path, on_error: OnError, known: Sequence[str]) -> Source:
    """Finds the kind of data set. `known` names the classes that image folders may have."""
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for some names)
        raise InputError(f"there is no file or folder {path}. Name {_KINDS}")
    try:
        if source := read_array_files(path):
            return source
        if not path.is_dir():
            raise InputError(f"{path} is not a data set. Name {_KINDS}")
        try:
            return read_image_folders(path, on_error, known)
        except InputError:
            require_no_cifar_pickles(path)  # the likelier cause
            raise
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None


def _class_names(source: Source, train: Examples, labels: Sequence[str] | None) -> tuple[str, ...]:
    """In the order of the source's class numbers."""
    given = source.names if labels is None else tuple(labels)
    if labels is not None and not source.is_numbered:
        folders = source.names or ()
        numbers = match_names(folders, labels)
        if not len(numbers) == len(folders) == len(labels):
            raise InputError(
                f"the folders in {train.origin} name its classes, so give no labels, or just "
                f"those names in the order that you want"
            )
        given = tuple(labels[numbers[name]] for name in folders)
    count = int(train.classes.max()) + 1 if given is None else len(given)
    used = len(np.unique(train.classes))
    if used < 2:
        raise InputError(f"{train.origin} has only one class. Training needs at least two")
    if given is None and count > 2 * used:
        raise InputError(
            f"{train.origin} has the label {count - 1}, which is out of range for its {used} "
            f"classes. Number them from 0, or name all {count} with --labels"
        )
    for split in source.splits:
        split.require_classes_below(count, "the training set" if labels is None else "--labels")
    return given or tuple(map(str, range(count)))


def _fitted(
    examples: Examples, fitting: Fitting, on_error: OnError, progress: Progress | None
) -> Split:
    shape = (len(examples), *fitting.extent, fitting.channels)
    if isinstance(examples.images, np.ndarray) and examples.images.shape == shape:
        return Split(examples.images, examples.classes)
    pixels, classes = np.empty(shape, np.uint8), list[int]()
    for image, number in examples.decode(fitting, on_error):
        pixels[len(classes)] = resize_antialiased(image, fitting)
        classes.append(number)
        if progress:
            progress(len(classes), len(examples))
    return Split(pixels[: len(classes)], np.array(classes, np.int64))


def in_order(data: Dataset, labels: Sequence[str]) -> Dataset:
    """As if its class folders had been read in the order of `labels`."""
    if tuple(labels) == data.labels:
        return data
    places = {name: number for number, name in enumerate(labels)}
    numbers = np.array([places[name] for name in data.labels], np.int64)

    def sort(split: Split) -> Split:
        order = np.argsort(numbers[split.classes], kind="stable")
        return Split(split.pixels[order], numbers[split.classes[order]])

    return Dataset(sort(data.train), sort(data.test), tuple(labels))


@dataclass(frozen=True)
class DataSummary:
    """What `train` and `eval` say about the data that they used."""

    labels: Sequence[str]
    splits: Mapping[str, tuple[str, Array]]  # where each came from, and its count of each class
    unused: Sequence[str]

    def lines(self) -> list[str]:
        lines = []
        for split, (origin, counts) in self.splits.items():
            present = np.flatnonzero(counts).tolist()
            listed = [f"{self.labels[n]} ({counts[n]:,})" for n in present[:_LISTED_CLASSES]]
            if len(present) > _LISTED_CLASSES:
                listed.append(f"and {len(present) - _LISTED_CLASSES:,} more classes")
            lines.append(f"{split}: {counts.sum():,} images from {origin}: {', '.join(listed)}")
        return lines + ([f"not used: {', '.join(self.unused)}"] if self.unused else [])

    def record(self) -> dict[str, object]:
        splits = {
            split: {"source": origin, "total": int(counts.sum()), "counts": counts.tolist()}
            for split, (origin, counts) in self.splits.items()
        }
        return {"classes": list(self.labels), **splits, "unused": list(self.unused)}
