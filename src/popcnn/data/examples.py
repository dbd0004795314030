"""What every reader gives: labelled images as their files hold them, and the classes' names.

The images are not yet decoded, and have their own sizes.
"""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from popcnn.errors import InputError
from popcnn.graph.images import Fitting
from popcnn.graph.tensor import Array
from popcnn.vision.folders import OnError
from popcnn.vision.images import fitted_pixels, pillow_image, upright_pixels

_HELD_OUT_ONE_IN = 10


@dataclass(frozen=True)
class Source:
    """A data set's files. At least one of the two splits is there."""

    train: Examples | None  # or everything, where the files have no splits
    test: Examples | None
    names: tuple[str, ...] | None = None  # of the classes, where the files name them
    is_numbered: bool = True  # whether the files number them too, which folders do not
    first_label: int = 0  # the files' number for class 0
    unused: Sequence[str] = ()  # folders of images
    skipped: Sequence[str] = ()  # a reason for each thing left out, other than a further test set

    @property
    def splits(self) -> list[Examples]:
        return [split for split in (self.train, self.test) if split is not None]

    def numbered_for(self, count: int) -> Source:
        """With the files' own numbers, if `count` classes include the unused ones before them."""
        if not self.first_label or count != self.first_label + len(self.names or ()):
            return self
        train, test = (
            split and replace(split, classes=split.classes + self.first_label)
            for split in (self.train, self.test)
        )
        return Source(train, test)


@dataclass(frozen=True)
class Examples:
    """One split. It is never empty."""

    origin: str  # where the classes came from, for messages
    images: Array | Sequence[Path]  # `uint8`, (N, H, W, C); or files
    classes: Array  # `int64`, (N,)

    def __len__(self) -> int:
        return len(self.classes)

    def hold_out(self) -> tuple[Examples, Examples]:
        """A training set, and a test set of every tenth image of each class."""
        held = np.zeros(len(self), bool)
        for number in np.unique(self.classes):
            members = np.flatnonzero(self.classes == number)
            held[members[1::_HELD_OUT_ONE_IN]] = True  # from the second, so a lone image is learnt
        if not held.any():
            raise InputError(f"{self.origin} has one image a class, so none to test on. Add more")
        return self._select(~held, self.origin), self._select(held, f"a tenth of {self.origin}")

    def _select(self, chosen: Array, origin: str) -> Examples:
        if isinstance(self.images, np.ndarray):
            return Examples(origin, self.images[chosen], self.classes[chosen])
        files = [self.images[index] for index in np.flatnonzero(chosen).tolist()]
        return Examples(origin, files, self.classes[chosen])

    def decode(self, fitting: Fitting, on_error: OnError) -> Iterator[tuple[Array, int]]:
        """Each image, (H, W, C), and its class. One that is unreadable is left out.

        A file that Pillow is to resize is resized at once, so that a large photo is never copied.
        """
        unreadable = 0
        for image, number in zip(self.images, self.classes.tolist(), strict=True):
            try:
                pixels = decoded(image, fitting)
            except InputError as error:
                on_error(str(error))
                unreadable += 1
            else:
                yield pixels, number
        if unreadable == len(self):
            raise InputError(f"none of the images of {self.origin} can be read")

    def require_classes_below(self, count: int, whose: str) -> None:
        if (largest := int(self.classes.max())) >= count:
            raise InputError(
                f"{self.origin} has the label {largest}, which is out of range: {whose} has "
                f"{count} classes, numbered from 0 to {count - 1}"
            )


def decoded(image: Array | Path, fitting: Fitting) -> Array:
    """With the model's channels, but perhaps not yet at its size."""
    channels = fitting.channels
    if not isinstance(image, Path):
        suits = image.shape[2] == channels
        return image if suits else upright_pixels(pillow_image(image), channels)
    if fitting.is_antialiased and fitting.preprocessing.resize:
        return fitted_pixels(image, fitting)
    return upright_pixels(image, channels)


def match_names(names: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """The number of each name that is a class. An exact match wins over one in `_plain` form."""
    exact = {name: number for number, name in reversed(list(enumerate(classes)))}
    counts = Counter(map(_plain, classes))
    alike = {_plain(name): number for name, number in exact.items() if counts[_plain(name)] == 1}
    numbers = {name: exact.get(name, alike.get(_plain(name))) for name in names}
    # Beside `A`, a folder `a` is another class.
    uses = Counter(numbers.values())
    return {
        name: number
        for name, number in numbers.items()
        if number is not None and (name in exact or uses[number] == 1)
    }


def _plain(name: str) -> str:
    """NFKC, since macOS stores accents apart, and pasted text has no-break spaces."""
    return str(int(name)) if are_numbers([name]) else unicodedata.normalize("NFKC", name.casefold())


def in_class_order(names: Collection[str]) -> tuple[str, ...]:
    """By value if all are numbers, and otherwise as text."""
    as_text = sorted(names)
    return tuple(sorted(as_text, key=int) if are_numbers(names) else as_text)


def are_numbers(names: Collection[str]) -> bool:
    return bool(names) and all(name.isdecimal() and len(name) < 19 for name in names)
