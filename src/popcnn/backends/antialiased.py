"""Pillow's antialiased resize, which runs on the host whatever the device."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageOps

from popcnn.graph.images import Images
from popcnn.graph.resizing import GREY, Fitting
from popcnn.graph.tensor import Array


def stack_antialiased(images: Images, fitting: Fitting) -> Images:
    """One RGB array of the input's size: `uint8`, unless an image holds floats."""
    dtype = np.result_type(np.uint8, *{array.dtype for array in images.arrays})
    pixels = np.empty((images.count, *fitting.extent, fitting.channels), dtype)
    for image, place in zip(images, pixels, strict=True):
        place[...] = resize_antialiased(image, fitting)
    if images.bgr and fitting.channels >= 3:
        pixels[..., :3] = pixels[..., 2::-1]
    return Images([pixels], [fitting.extent], len(pixels), is_stack=True, on_gpu=False, bgr=False)


def resize_antialiased(image: Array, fitting: Fitting) -> Array:
    """To the input's size, from and to (H, W, C)."""
    if image.shape[:2] == fitting.extent:
        return image
    if image.dtype == np.uint8 and fitting.channels == 3:
        return _resize(image, fitting)
    # Pillow's only images of floats are grey, and it takes the last of 2 or 4 channels for alpha.
    return np.dstack([_resize(plane, fitting) for plane in np.moveaxis(image, -1, 0)])


def _resize(original: Array, fitting: Fitting) -> Array:
    rows, columns = fitting.spans(original.shape[:2])
    image, bilinear = Image.fromarray(original), Image.Resampling.BILINEAR
    if fitting.preprocessing.resize == "crop":
        return np.array(ImageOps.fit(image, fitting.extent[::-1], bilinear))
    grey = round(GREY) if original.dtype == np.uint8 else GREY
    pixels = np.full((*fitting.extent, *original.shape[2:]), grey, original.dtype)
    resized = image.resize((columns.length, rows.length), bilinear)
    pixels[rows.start :, columns.start :][: rows.length, : columns.length] = resized
    return pixels
