"""From picture files, as people have them, to the pixels that a model takes."""

from __future__ import annotations

import functools
import io
import math
import os
import re
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from popcnn.backends.antialiased import resize_antialiased
from popcnn.errors import InputError
from popcnn.graph.resizing import Fitting, fitting_of
from popcnn.graph.tensor import Array
from popcnn.limits import PICTURE_PIXELS
from popcnn.model import Model

# Not all that Pillow opens: for some formats, such as EPS, it runs another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_READ_AT_ONCE = 2**20  # bytes
_ORIENTATION_HOMES = re.compile("exif|xmp")  # among the names of a picture's metadata


def read_picture(path: str | os.PathLike[str], model: Model) -> Array:
    """A picture's `uint8` pixels, (H, W, C), upright and fitted to the model's input."""
    return fitted_pixels(path, fitting_of(model._network))


def fitted_pixels(path: str | os.PathLike[str], fitting: Fitting) -> Array:
    picture = _upright(path, fitting.channels)
    fitting.require_resize(picture.size[::-1], _name(path))
    if not fitting.is_antialiased:
        return np.asarray(np.rint(fitting.resize(_pixels(picture))), np.uint8)
    # While it is Pillow's, since copying it to NumPy and back costs as much as the resize.
    size, resize = fitting.extent[::-1], fitting.preprocessing.resize
    if picture.size != size and resize == "stretch":
        picture = picture.resize(size, Image.Resampling.BILINEAR)
    elif picture.size != size and resize == "crop":
        picture = ImageOps.fit(picture, size, Image.Resampling.BILINEAR)
    return resize_antialiased(_pixels(picture), fitting)


def picture_pixels(source: str | os.PathLike[str] | Image.Image, fitting: Fitting) -> Array:
    """At the picture's own size, which the model must be able to fit."""
    pixels = upright_pixels(source, fitting.channels)
    fitting.require_resize(pixels.shape[:2], _name(source))
    return pixels


def upright_pixels(source: str | os.PathLike[str] | Image.Image, channels: int) -> Array:
    """`uint8` pixels, (H, W, channels), from a file or a Pillow image."""
    return _pixels(_upright(source, channels))


def _upright(source: str | os.PathLike[str] | Image.Image, channels: int) -> Image.Image:
    try:
        if isinstance(source, Image.Image):
            PICTURE_PIXELS.require(source.width * source.height, _name(source), InputError)
            picture = ImageOps.exif_transpose(source)
        else:
            picture = _decode(source)
        return _to_mode(_to_8_bits(picture), _MODES[channels])
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(
            f"{source} is not a picture that popcnn can read. It reads {', '.join(_FORMATS)}"
        ) from None
    except Exception as error:  # for a damaged file, Pillow's decoders raise many kinds
        raise InputError(f"cannot read {_name(source)}: {_reason(error)}") from None


def _decode(path: str | os.PathLike[str]) -> Image.Image:
    # Given a path, Pillow maps an uncompressed TIFF into memory, and garbles a rotated one.
    with io.FileIO(path) as file:
        is_small = 0 < os.fstat(file.fileno()).st_size <= _READ_AT_ONCE
        stream = io.BytesIO(file.readall()) if is_small else io.BufferedReader(file)
        picture = Image.open(stream, formats=_readable_formats())
        PICTURE_PIXELS.require(math.prod(picture.size), os.fspath(path), InputError)
        if picture.format != "TIFF":
            picture.load()  # a PNG's metadata may follow its pixels
        # Searching for an orientation costs a tenth of a small picture's time.
        if picture.format == "TIFF" or _ORIENTATION_HOMES.search(" ".join(map(str, picture.info))):
            ImageOps.exif_transpose(picture, in_place=True)
        return picture


@functools.cache
def picture_formats() -> Mapping[str, str]:
    """The readable formats, by lower-case suffix."""
    known = Image.registered_extensions()
    return {suffix: name for suffix, name in known.items() if name in _FORMATS}


@functools.cache
def _readable_formats() -> tuple[str, ...]:
    return tuple(name for name in _FORMATS if name in picture_formats().values())


def _reason(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):  # Pillow's own check of the header
        most = 2 * int(Image.MAX_IMAGE_PIXELS or 0)
        return f"it is past the limit of {most:,} pixels. {PICTURE_PIXELS.remedy}"
    if isinstance(error, MemoryError):
        return f"there is not enough memory. {PICTURE_PIXELS.remedy}"
    return str(getattr(error, "strerror", None) or error)


def _name(source: str | os.PathLike[str] | Image.Image) -> str:
    return "a picture" if isinstance(source, Image.Image) else os.fspath(source)


def _pixels(picture: Image.Image) -> Array:
    shape = (*picture.size[::-1], len(picture.mode))
    return np.ndarray(shape, np.uint8, bytearray(picture.tobytes()))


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
        if picture.mode not in (mode, "RGB"):
            picture = picture.convert("RGB")
        return picture if picture.mode == mode else picture.convert(mode)
    picture = picture.convert("RGBA")
    if not mode.endswith("A"):
        # As a viewer shows it: the colours under transparent pixels are arbitrary.
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    return picture.convert(mode)
