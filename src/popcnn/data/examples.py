"""Labelled pictures as their files hold them: not yet decoded, and at their own sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from popcnn.errors import InputError
from popcnn.graph.tensor import Array
from popcnn.vision.pictures import upright_pixels

OnError = Callable[[str], object]


@dataclass(frozen=True)
class Examples:
    origin: str  # where the classes came from, for messages
    pictures: Array | Sequence[Path]  # `uint8`, (N, H, W, C); or files
    classes: Array  # `int64`, (N,)

    def __len__(self) -> int:
        return len(self.classes)

    def select(self, chosen: Array) -> Examples:
        """Those where `chosen` is true."""
        if isinstance(self.pictures, np.ndarray):
            return Examples(self.origin, self.pictures[chosen], self.classes[chosen])
        files = [self.pictures[index] for index in np.flatnonzero(chosen).tolist()]
        return Examples(self.origin, files, self.classes[chosen])

    def decode(self, channels: int, on_error: OnError) -> Iterator[tuple[Array, int]]:
        """Each picture, (H, W, channels), and its class. One that is unreadable is left out."""
        for picture, number in zip(self.pictures, self.classes.tolist(), strict=True):
            try:
                pixels = _pixels(picture, channels)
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


def _pixels(picture: Array | Path, channels: int) -> Array:
    if isinstance(picture, Path):
        return upright_pixels(picture, channels)
    if picture.shape[-1] == channels:
        return picture
    plain = picture[..., 0] if picture.shape[-1] == 1 else picture
    return upright_pixels(Image.fromarray(plain), channels)
