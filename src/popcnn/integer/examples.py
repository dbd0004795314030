"""Checks of the images and classes that a trainer is given."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from popcnn.errors import InputError
from popcnn.graph.tensor import Array
from popcnn.integer.layers import Layer


def checked_images(pixels: ArrayLike, first: Layer) -> Array:
    """As dense (N, H, W, C)."""
    given = np.asarray(pixels)
    images = given[..., None] if given.ndim == 3 and first.channels == 1 else given
    if images.dtype != np.uint8 or images.shape[1:] != first.shape:
        raise InputError(
            f"the network takes uint8 images of (N, {', '.join(map(str, first.shape))}), "
            f"with their channels last, not {given.dtype} of {given.shape}"
        )
    return np.ascontiguousarray(images)


def checked_classes(classes: ArrayLike, images: int, count: int) -> Array:
    numbers = np.asarray(classes)
    if numbers.ndim != 1 or numbers.dtype.kind not in "iu":
        raise InputError(
            f"labels are one whole number an image, not {numbers.dtype} of {numbers.shape}"
        )
    if len(numbers) != images:
        raise InputError(f"there are {images:,} images but {len(numbers):,} labels")
    if (outside := np.flatnonzero((numbers < 0) | (numbers >= count))).size:
        raise InputError(
            f"image {outside[0]} has the label {numbers[outside[0]]}, which is out of range for "
            f"the network's {count} classes. Number them from 0 to {count - 1}"
        )
    return numbers.astype(np.int32)
