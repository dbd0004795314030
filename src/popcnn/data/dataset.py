"""A data set in memory, at one size, ready to train on."""

from __future__ import annotations

import os
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from popcnn.backends.host_images import resize_antialiased
from popcnn.data.examples import Examples, OnError, Source
from popcnn.data.folders import common_shape
from popcnn.data.sources import open_source
from popcnn.errors import InputError
from popcnn.formats import Progress
from popcnn.graph.images import MAX_CHANNELS, Fitting
from popcnn.graph.preprocessing import Preprocessing
from popcnn.graph.tensor import FLOAT32, Array, TensorType
from popcnn.limits import reporting_memory

RESIZE = "stretch"
_MEASURED_PIXELS = 2**22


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


class Origins(NamedTuple):
    train: str
    test: str
    unused: Sequence[str]  # folders of images
    is_numbered: bool  # whether the files number the classes, which folders do not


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
    source = open_source(path, on_error, labels or ()).numbered_for(len(labels or ()))
    for reason in source.skipped:
        on_error(reason)
    if source.train is None:
        raise InputError(f"{path} has only a test set. Add the training images and labels")
    names = _class_names(source, source.train, labels)
    if input_shape is not None:
        shape = tuple(input_shape)
    elif isinstance(images := source.train.images, np.ndarray):
        shape = (images.shape[3], *images.shape[1:3])
    else:
        shape = common_shape(images, tuple(largest_size))
    if len(shape) != 3 or min(shape) < 1 or shape[0] > MAX_CHANNELS:
        raise InputError(
            f"the input shape is 1 to {MAX_CHANNELS} channels, a height and a width, not {shape}"
        )
    fitting = Fitting(Preprocessing.from_arguments(resize=RESIZE), TensorType(FLOAT32, shape))
    parts = source.train.hold_out() if source.test is None else (source.train, source.test)
    train, test = (_fitted(part, fitting, on_error, progress) for part in parts)
    data = in_order(Dataset(train, test, names), labels or names)
    return data, Origins(parts[0].origin, parts[1].origin, source.unused, source.is_numbered)


def _class_names(source: Source, train: Examples, labels: Sequence[str] | None) -> tuple[str, ...]:
    if labels is not None and not source.is_numbered:
        if sorted(labels) != sorted(source.names or ()):
            raise InputError(
                f"the folders in {train.origin} name its classes, so give no labels, or just "
                f"those names in the order that you want"
            )
        labels = None
    given = source.names if labels is None else tuple(labels)
    count = int(train.classes.max()) + 1 if given is None else len(given)
    used = len(np.unique(train.classes))
    if used < 2:
        raise InputError(f"{train.origin} has only one class. Training needs at least two")
    if given is None and count > 2 * used:
        raise InputError(
            f"{train.origin} has the label {count - 1}, which is out of range for its {used} "
            f"classes. Number them from 0, or name all {count} with --labels"
        )
    for part in filter(None, (train, source.test)):
        part.require_classes_below(count, "the training set" if labels is None else "--labels")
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
    if not classes:
        raise InputError(f"none of the images of {examples.origin} can be read")
    return Split(pixels[: len(classes)], np.array(classes, np.int64))
