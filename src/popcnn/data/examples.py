"""Labelled images as their files hold them: not yet decoded, and at their own sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from popcnn.errors import InputError
from popcnn.graph.images import Fitting
from popcnn.graph.tensor import Array
from popcnn.vision.images import fitted_pixels, upright_pixels

OnError = Callable[[str], object]

_HELD_OUT_ONE_IN = 10


@dataclass(frozen=True)
class Examples:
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
        for image, number in zip(self.images, self.classes.tolist(), strict=True):
            try:
                pixels = _pixels(image, fitting)
            except InputError as error:
                on_error(str(error))
            else:
                yield pixels, number

    def require_classes_below(self, count: int, whose: str) -> None:
        if (largest := int(self.classes.max())) >= count:
            raise InputError(
                f"{self.origin} has the label {largest}, which is out of range: {whose} has "
                f"{count} classes, numbered from 0 to {count - 1}"
            )


@dataclass(frozen=True)
class Source:
    """At least one of the two parts is there."""

    train: Examples | None  # or everything, where the files have no splits
    test: Examples | None
    names: tuple[str, ...] | None = None  # of the classes, where the files name them
    is_numbered: bool = True  # whether the files number them too, which folders do not
    first_label: int = 0  # the files' number for class 0
    unused: Sequence[str] = ()  # folders of images
    skipped: Sequence[str] = ()  # a reason for each thing left out, other than a further test set

    def numbered_for(self, count: int) -> Source:
        """With the files' own numbers, if `count` classes include the unused ones before them."""
        if not self.first_label or count != self.first_label + len(self.names or ()):
            return self
        train, test = (
            None if part is None else replace(part, classes=part.classes + self.first_label)
            for part in (self.train, self.test)
        )
        return Source(train, test)


def _pixels(image: Array | Path, fitting: Fitting) -> Array:
    channels = fitting.channels
    if isinstance(image, Path):
        if fitting.is_antialiased and fitting.preprocessing.resize:
            return fitted_pixels(image, fitting)
        return upright_pixels(image, channels)
    if image.shape[-1] == channels:
        return image
    plain = image[..., 0] if image.shape[-1] == 1 else image
    return upright_pixels(Image.fromarray(plain), channels)
