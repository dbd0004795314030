"""Checks on arrays of images and labels, in the forms that people save them in."""

from __future__ import annotations

import numpy as np

from popcnn.data.examples import Examples
from popcnn.errors import InputError
from popcnn.graph.images import MAX_CHANNELS
from popcnn.graph.tensor import Array

_LARGEST_LABEL = 2**31 - 1


def examples_from_arrays(x: Array, y: Array, x_name: str, y_name: str) -> Examples:
    pixels, classes = _pixels(x, x_name), _classes(y, y_name)
    if len(pixels) != len(classes):
        raise InputError(
            f"{x_name} has {len(pixels):,} images, but {y_name} has {len(classes):,} labels. "
            f"Give one label an image"
        )
    return Examples(y_name, pixels, classes)


def _pixels(x: Array, name: str) -> Array:
    if not x.size:
        raise InputError(f"{name} has no images: its shape is {x.shape}")
    if x.ndim == 3:
        x = x[..., None]
    elif x.ndim == 4 and x.shape[1] <= MAX_CHANNELS < x.shape[3]:
        x = np.moveaxis(x, 1, -1)
    if x.ndim != 4 or x.shape[3] > MAX_CHANNELS:
        raise InputError(
            f"{name} has the shape {x.shape}. Reshape it to (count, height, width), or to "
            f"(count, height, width, channels) with 1 to {MAX_CHANNELS} channels"
        )
    if x.dtype != np.uint8 and not _are_whole(x, 255):
        raise InputError(
            f"{name} holds {x.dtype} values that are not all whole numbers from 0 to 255. Save "
            f"the pixels as uint8, without scaling them"
        )
    return np.ascontiguousarray(x, np.uint8)


def _classes(y: Array, name: str) -> Array:
    if y.shape[1:] not in ((), (1,)) or not y.ndim:
        raise InputError(
            f"{name} has the shape {y.shape}, not one class number an image. "
            f"For one-hot labels, save their argmax"
        )
    if y.size and not _are_whole(y, _LARGEST_LABEL):
        raise InputError(
            f"{name} has labels that are out of range, or not whole numbers. "
            f"Number the classes from 0"
        )
    return y.reshape(-1).astype(np.int64)


def _are_whole(values: Array, largest: int) -> bool:
    if values.dtype.kind not in "biuf":
        return False
    in_range = float(values.min()) >= 0 and float(values.max()) <= largest
    return in_range and (values.dtype.kind != "f" or bool(np.all(values == np.floor(values))))
