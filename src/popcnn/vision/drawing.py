"""Draws boxes and their captions on an image."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from popcnn.graph.tensor import Array
from popcnn.tables import printable
from popcnn.vision.detector import Detection
from popcnn.vision.images import pillow_image

Rectangle = tuple[int, int, int, int]

_HUE_STEP = 0.618034  # the golden ratio, so that neighbouring classes never look alike
_LONGEST_NAME = 40


def draw_boxes(pixels: Array, detections: Sequence[Detection]) -> Image.Image:
    """A copy of `uint8` pixels, (H, W, C), with the boxes and their captions.

    Lines and letters grow with the image. Better boxes get the better places for captions.
    """
    image = pillow_image(np.atleast_3d(pixels)).convert("RGB")
    side = (image.width + image.height) / 2
    line, font = max(round(side / 280), 1), ImageFont.load_default(max(round(side / 42), 10))
    pen, (_, _, _, letter_height) = ImageDraw.Draw(image), font.getbbox("Ag")
    last = (image.width - 1, image.height - 1)

    outlines = [_inside(detection.box, last) for detection in detections]
    captions, tags = [], np.empty((0, 4), int)
    for detection, outline in zip(detections, outlines, strict=True):
        name = printable(class_name(detection.class_id, detection.label))
        text = f"{name[:_LONGEST_NAME]} {detection.score:.2f}"
        size = (round(font.getlength(text)) + 4 * line, round(letter_height) + line)
        tags = np.vstack([tags, _free_place(outline, size, last, tags)])
        captions.append(text)

    colours = [_colour(detection.class_id) for detection in detections]
    for outline, colour in zip(outlines[::-1], colours[::-1], strict=True):
        pen.rectangle(outline, outline=colour, width=line)
    for tag, text, colour in reversed([*zip(tags.tolist(), captions, colours, strict=True)]):
        pen.rectangle(tag, fill=colour)
        pen.text((tag[0] + 2 * line, tag[1]), text, "black", font)
    return image


def class_name(class_id: int, label: str | None) -> str:
    return label or f"class {class_id}"


def _inside(box: Sequence[float], last: tuple[int, int]) -> Rectangle:
    x0, y0, x1, y1 = (round(min(max(at, 0), end)) for at, end in zip(box, last * 2, strict=True))
    return min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)


def _free_place(
    outline: Rectangle, size: tuple[int, int], last: tuple[int, int], taken: Array
) -> Array:
    """Of the places at the box's corners, the first that covers least of the earlier captions."""
    (x0, y0, x1, y1), (width, height) = outline, size
    tops = (y0 - height, y0, y1, y1 - height)
    starts = np.array([(left, top) for left in (x0, x1 - width) for top in tops])
    starts = np.maximum(np.minimum(starts, np.subtract(last, size)), 0)
    places = np.hstack([starts, starts + size])[:, None]
    sides = np.minimum(places[..., 2:], taken[:, 2:]) - np.maximum(places[..., :2], taken[:, :2])
    return np.asarray(places[sides.clip(0).prod(axis=2).sum(axis=1).argmin(), 0])


def _colour(class_id: int) -> tuple[int, ...]:
    """Light enough for black letters."""
    shares = colorsys.hls_to_rgb((0.14 + class_id * _HUE_STEP) % 1, 0.7, 1.0)
    return tuple(round(255 * share) for share in shares)
