"""Checks of the pictures and classes that a trainer is given."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from popcnn.errors import InputError
from popcnn.graph.tensor import Array
from popcnn.integer.layers import Layer


def checked_pictures(pixels: ArrayLike, first: Layer) -> Array:
    """As dense (N, H, W, C)."""
    given = np.asarray(pixels)
    pictures = given[..., None] if given.ndim == 3 and first.channels == 1 else given
    if pictures.dtype != np.uint8 or pictures.shape[1:] != first.shape:
        raise InputError(
            f"the network takes uint8 pictures of (N, {', '.join(map(str, first.shape))}), "
            f"with their channels last, not {given.dtype} of {given.shape}"
        )
    return np.ascontiguousarray(pictures)


def checked_classes(classes: ArrayLike, pictures: int, count: int) -> Array:
    numbers = np.asarray(classes)
    if numbers.ndim != 1 or numbers.dtype.kind not in "iu":
        raise InputError(
            f"labels are one whole number a picture, not {numbers.dtype} of {numbers.shape}"
        )
    if len(numbers) != pictures:
        raise InputError(f"there are {pictures:,} pictures but {len(numbers):,} labels")
    if (outside := np.flatnonzero((numbers < 0) | (numbers >= count))).size:
        raise InputError(
            f"picture {outside[0]} has the label {numbers[outside[0]]}, which is out of range for "
            f"the network's {count} classes. Number them from 0 to {count - 1}"
        )
    return numbers.astype(np.int32)
