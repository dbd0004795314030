"""Images to outputs or to boxes in the host's memory, and Pillow's resize for every device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from popcnn.backends.interface import Variant
from popcnn.graph.boxes import ROW, Head, Selection, find_boxes
from popcnn.graph.images import Fitting, Images
from popcnn.graph.tensor import Array

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_RESIZED_PIXELS = 2**22


class HostImages:
    def __init__(
        self,
        variant: Variant,
        fitting: Fitting,
        heads: Sequence[Head],
        fit: Callable[[Array, bool, Array], None],
    ) -> None:
        """`fit` does what `Fitting.fit` does."""
        self._variant, self._shape, self._heads, self._fit = variant, fitting.shape, heads, fit

    def run(self, images: Images) -> Sequence[Array]:
        x = np.empty((images.count, *self._shape), np.float32)
        for original, image in zip(images, x, strict=True):
            self._fit(original, images.bgr, image)
        outputs = self._variant.signature.new_outputs(len(x))
        self._variant.program.run([x], outputs)
        return outputs

    def start_early(self, array: object, bgr: bool) -> None:
        """The host has no queue."""

    def find_boxes(
        self, images: Images, selection: Selection, started: None
    ) -> tuple[Array, list[int]]:
        each = zip(*self.run(images), strict=True)
        found = [find_boxes(self._heads, raws, selection, i) for i, raws in enumerate(each)]
        counts = [len(boxes) for boxes in found]
        rows = np.zeros((len(found), max(counts), ROW), np.float32)
        for place, boxes in zip(rows, found, strict=True):
            place[: len(boxes)] = boxes
        return rows, counts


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
    if fitting.already_fits(image.shape[:2]):
        return image
    if image.dtype == np.uint8 and fitting.channels == 3:
        return _resize(image, fitting)
    # Pillow's only images of floats are grey, and it takes the last of 2 or 4 channels for alpha.
    return np.dstack([_resize(plane, fitting) for plane in np.moveaxis(image, -1, 0)])


def _resize(original: Array, fitting: Fitting) -> Array:
    from PIL import Image  # only here, so that an engine starts without it

    rows, columns = fitting.spans(original.shape[:2])
    resized = resize_in_pillow(Image.fromarray(original), fitting)
    if resized.size == fitting.extent[::-1]:
        return np.array(resized)
    fill = fitting.preprocessing.fill
    grey = round(fill) if original.dtype == np.uint8 else fill
    pixels = np.full((*fitting.extent, *original.shape[2:]), grey, original.dtype)
    pixels[rows.start :, columns.start :][: rows.length, : columns.length] = resized
    return pixels


def resize_in_pillow(image: Image, fitting: Fitting) -> Image:
    """To the input's size, less any bars."""
    from PIL import Image, ImageOps

    settings, size = fitting.preprocessing, fitting.extent[::-1]
    is_bicubic = settings.interpolation == "bicubic"
    kernel = Image.Resampling.BICUBIC if is_bicubic else Image.Resampling.BILINEAR
    rows, columns = fitting.spans(image.size[::-1])
    if settings.crop_fraction:
        kept = (-columns.start, -rows.start, size[0] - columns.start, size[1] - rows.start)
        if rows.length * columns.length <= _MOST_RESIZED_PIXELS:
            return image.resize((columns.length, rows.length), kernel).crop(kept)
        # A thin strip would grow huge. Resizing only its centre is the same but for rounding.
        left, right = (x * image.width / columns.length for x in kept[::2])
        top, bottom = (y * image.height / rows.length for y in kept[1::2])
        return image.resize(size, kernel, (left, top, right, bottom))
    if settings.resize == "crop":
        return ImageOps.fit(image, size, kernel)
    return image.resize((columns.length, rows.length), kernel)
