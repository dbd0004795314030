"""Pillow's antialiased resize, which runs on the host whatever the device."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageOps

from popcnn.graph.pictures import Pictures
from popcnn.graph.resizing import GREY, Fitting
from popcnn.graph.tensor import Array


def stack_antialiased(pictures: Pictures, fitting: Fitting) -> Pictures:
    """One RGB array of the input's size: `uint8`, unless a picture holds floats."""
    dtype = np.result_type(np.uint8, *{array.dtype for array in pictures.arrays})
    pixels = np.empty((pictures.count, *fitting.extent, fitting.channels), dtype)
    for picture, place in zip(pictures, pixels, strict=True):
        place[...] = resize_antialiased(picture, fitting)
    if pictures.bgr and fitting.channels >= 3:
        pixels[..., :3] = pixels[..., 2::-1]
    return Pictures([pixels], [fitting.extent], len(pixels), is_stack=True, on_gpu=False, bgr=False)


def resize_antialiased(picture: Array, fitting: Fitting) -> Array:
    """To the input's size, from and to (H, W, C)."""
    if picture.shape[:2] == fitting.extent:
        return picture
    if picture.dtype == np.uint8 and fitting.channels == 3:
        return _resize(picture, fitting)
    # Pillow's only images of floats are grey, and it takes the last of 2 or 4 channels for alpha.
    return np.dstack([_resize(plane, fitting) for plane in np.moveaxis(picture, -1, 0)])


def _resize(picture: Array, fitting: Fitting) -> Array:
    rows, columns = fitting.spans(picture.shape[:2])
    image, bilinear = Image.fromarray(picture), Image.Resampling.BILINEAR
    if fitting.preprocessing.resize == "crop":
        return np.array(ImageOps.fit(image, fitting.extent[::-1], bilinear))
    grey = round(GREY) if picture.dtype == np.uint8 else GREY
    pixels = np.full((*fitting.extent, *picture.shape[2:]), grey, picture.dtype)
    resized = image.resize((columns.length, rows.length), bilinear)
    pixels[rows.start :, columns.start :][: rows.length, : columns.length] = resized
    return pixels
