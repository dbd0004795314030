"""From picture files, as people have them, to the pixels that a model takes."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from popcnn.errors import InputError
from popcnn.graph.tensor import Array
from popcnn.model import Model

# Not all that Pillow opens: for some formats, such as EPS, it runs another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def read_picture(path: str | os.PathLike[str], model: Model) -> Array:
    """A picture's `uint8` pixels, (H, W, C), upright and fitted to the model's input."""
    mode, size, resize = picture_form(model)
    formats = list(dict.fromkeys(picture_formats().values()))
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and garbles a rotated one.
        with Path(path).open("rb") as stream, Image.open(stream, formats=formats) as file:
            ImageOps.exif_transpose(file, in_place=True)
            picture = _to_mode(_to_8_bits(file), mode)
    except UnidentifiedImageError:
        raise InputError(
            f"{path} is not a picture that popcnn can read. It reads {', '.join(_FORMATS)}"
        ) from None
    except Exception as error:  # for a damaged file, Pillow's decoders raise many kinds
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {reason}") from None
    if picture.size != size:
        if resize is None:
            raise InputError(
                f"{path} is {picture.width}x{picture.height} pixels, but the model takes "
                f"{size[0]}x{size[1]}. Say how to fit it: --resize stretch or --resize crop "
                f"(in Python, with_preprocessing(resize=...))"
            )
        fit = ImageOps.fit if resize == "crop" else Image.Image.resize
        picture = fit(picture, size, Image.Resampling.BILINEAR)
    return np.atleast_3d(np.array(picture))


def picture_form(model: Model) -> tuple[str, tuple[int, int], str | None]:
    """Pillow's mode and size for the model's pictures, and how to fit those of another size."""
    if model.preprocessing is None:
        raise InputError(
            "the model does not say how pictures become its input. Give the --mean and --scale "
            "that it was trained with, and --resize for other sizes "
            "(in Python, model.with_preprocessing)"
        )
    ((channels, height, width),) = model.input_shapes
    if channels not in _MODES:
        raise InputError(f"the model takes {channels} channels, which no picture has. Use arrays")
    return _MODES[channels], (width, height), model.preprocessing.resize


@functools.cache
def picture_formats() -> Mapping[str, str]:
    """The readable formats, by lower-case suffix."""
    known = Image.registered_extensions()
    return {suffix: name for suffix, name in known.items() if name in _FORMATS}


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
        return picture.convert("RGB").convert(mode)
    picture = picture.convert("RGBA")
    if not mode.endswith("A"):
        # As a viewer shows it: the colours under transparent pixels are arbitrary.
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    return picture.convert(mode)
