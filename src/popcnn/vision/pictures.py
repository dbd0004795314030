"""From picture files, as people have them, to the pixels that a model takes."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from popcnn.backends.antialiased import resize_antialiased
from popcnn.errors import InputError
from popcnn.graph.resizing import Fitting, fitting_of
from popcnn.graph.tensor import Array
from popcnn.model import Model

# Not all that Pillow opens: for some formats, such as EPS, it runs another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def read_picture(path: str | os.PathLike[str], model: Model) -> Array:
    """A picture's `uint8` pixels, (H, W, C), upright and fitted to the model's input."""
    fitting = fitting_of(model._network)
    pixels = picture_pixels(path, fitting)
    if fitting.is_antialiased:
        return resize_antialiased(pixels, fitting)
    return np.asarray(np.rint(fitting.resize(pixels)), np.uint8)


def picture_pixels(source: str | os.PathLike[str] | Image.Image, fitting: Fitting) -> Array:
    """At the picture's own size, which the model must be able to fit."""
    pixels = upright_pixels(source, fitting.channels)
    fitting.require_resize(pixels.shape[:2], _name(source))
    return pixels


def upright_pixels(source: str | os.PathLike[str] | Image.Image, channels: int) -> Array:
    """`uint8` pixels, (H, W, channels), from a file or a Pillow image."""
    formats = list(dict.fromkeys(picture_formats().values()))
    try:
        if isinstance(source, Image.Image):
            return _pixels(ImageOps.exif_transpose(source), channels)
        # Given a path, Pillow maps an uncompressed TIFF into memory, and garbles a rotated one.
        with Path(source).open("rb") as stream, Image.open(stream, formats=formats) as file:
            ImageOps.exif_transpose(file, in_place=True)
            return _pixels(file, channels)
    except UnidentifiedImageError:
        raise InputError(
            f"{source} is not a picture that popcnn can read. It reads {', '.join(_FORMATS)}"
        ) from None
    except Exception as error:  # for a damaged file, Pillow's decoders raise many kinds
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {_name(source)}: {reason}") from None


@functools.cache
def picture_formats() -> Mapping[str, str]:
    """The readable formats, by lower-case suffix."""
    known = Image.registered_extensions()
    return {suffix: name for suffix, name in known.items() if name in _FORMATS}


def _name(source: str | os.PathLike[str] | Image.Image) -> str:
    return "a picture" if isinstance(source, Image.Image) else os.fspath(source)


def _pixels(picture: Image.Image, channels: int) -> Array:
    return np.atleast_3d(np.array(_to_mode(_to_8_bits(picture), _MODES[channels])))


def _to_8_bits(picture: Image.Image) -> Image.Image:
    """Pillow narrows 16-bit colour by itself, but would clip 16-bit grey at 255."""
    if picture.mode != "F" and not picture.mode.startswith("I"):
        return picture
    values = np.asarray(picture)
    if picture.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise ValueError("its 32-bit samples have no fixed white. Save it with 8 or 16 bits")
    return Image.fromarray((values >> 8).astype(np.uint8))


def _to_mode(picture: Image.Image, mode: str) -> Image.Image:
    if not picture.has_transparency_data:
        return picture if picture.mode == mode else picture.convert("RGB").convert(mode)
    picture = picture.convert("RGBA")
    if not mode.endswith("A"):
        # As a viewer shows it: the colours under transparent pixels are arbitrary.
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    return picture.convert(mode)
