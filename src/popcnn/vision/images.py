"""From image files, as people have them, to the pixels that a model takes.

A file is opened by its content, narrowed to 8 bits, given the model's channels, turned upright and
fitted to the model's input.
"""

from __future__ import annotations

import contextlib
import io
import math
import os
import re
from collections.abc import Iterator
from typing import IO

import numpy as np
from PIL import ExifTags, Image

from popcnn.backends.host_images import resize_antialiased, resize_in_pillow
from popcnn.errors import InputError
from popcnn.graph.images import Fitting, fitting_of
from popcnn.graph.tensor import Array
from popcnn.limits import IMAGE_PIXELS
from popcnn.runtime.model import Model, network_of
from popcnn.vision.image_formats import open_image

Encoded = bytes | bytearray | memoryview  # an image file's content
ImageSource = str | os.PathLike[str] | Encoded | IO[bytes] | Image.Image

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_READ_AT_ONCE = 2**20  # bytes
_ORIENTATION_KEYS = re.compile("exif|xmp")  # among the names of an image's metadata
_TO_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WHITE_IS_ZERO, _SIGNED, _NOT_ALPHA = 0, 2, 0  # values of TIFF tags


def read_picture(path: ImageSource, model: Model) -> Array:
    """An image's `uint8` pixels, (H, W, C), upright and fitted to the model's input."""
    return fitted_pixels(path, fitting_of(network_of(model)))


def fitted_pixels(source: ImageSource, fitting: Fitting) -> Array:
    """At the size of the model's input."""
    image = _upright(source, fitting.channels)
    fitting.require_resize(image.size[::-1], _name(source))
    if not fitting.is_antialiased:
        return np.asarray(np.rint(fitting.resize(_pixels(image))), np.uint8)
    # Resize before leaving Pillow, since a copy to NumPy and back costs as much as the resize.
    # But Pillow would weight the other channels by alpha.
    needs_no_bars = fitting.preprocessing.resize in ("stretch", "crop")
    if needs_no_bars and not (image.mode.endswith("A") or fitting.already_fits(image.size[::-1])):
        return _pixels(resize_in_pillow(image, fitting))
    return resize_antialiased(_pixels(image), fitting)


def image_pixels(source: ImageSource, fitting: Fitting) -> Array:
    """At the image's own size, which the model must be able to fit."""
    pixels = upright_pixels(source, fitting.channels)
    fitting.require_resize(pixels.shape[:2], _name(source))
    return pixels


def upright_pixels(source: ImageSource, channels: int) -> Array:
    """`uint8` pixels, (H, W, channels), from a file, its content or a Pillow image."""
    return _pixels(_upright(source, channels))


def pillow_image(pixels: Array) -> Image.Image:
    """From `uint8` pixels, (H, W, C)."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _upright(source: ImageSource, channels: int) -> Image.Image:
    try:
        image = _load(source)
        _require_all_channels(image, channels)
        turn = _TO_UPRIGHT.get(orientation_of(image))
        image = _to_mode(_to_8_bits(image), _MODES[channels])
        return image if turn is None else image.transpose(turn)
    except InputError:
        raise
    except Exception as error:  # for a damaged file, Pillow's decoders raise many kinds
        raise InputError(f"cannot read {_name(source)}: {_reason(error)}") from None


def _load(source: ImageSource) -> Image.Image:
    if isinstance(source, Image.Image):
        IMAGE_PIXELS.require(math.prod(source.size), _name(source), InputError)
        source.load()
        return source
    with _opened(source) as stream:
        image = open_image(stream, _name(source))
        IMAGE_PIXELS.require(math.prod(image.size), _name(source), InputError)
        image.load()
        return image


@contextlib.contextmanager
def _opened(source: str | os.PathLike[str] | Encoded | IO[bytes]) -> Iterator[IO[bytes]]:
    """A caller's own file stays open."""
    if isinstance(source, Encoded):
        yield io.BytesIO(source)
    elif isinstance(source, (str, os.PathLike)):
        # Given a path, Pillow maps an uncompressed TIFF into memory, and garbles a rotated one.
        with io.FileIO(source) as file:
            is_small = 0 < os.fstat(file.fileno()).st_size <= _READ_AT_ONCE
            yield io.BytesIO(file.readall()) if is_small else io.BufferedReader(file)
    elif isinstance(source.read(0), str):
        raise ValueError('it is open as text. Open it with the mode "rb"')
    else:
        yield source if hasattr(source, "seekable") else io.BytesIO(source.read())


def _require_all_channels(image: Image.Image, channels: int) -> None:
    """Pillow drops a TIFF's channel that is not alpha, such as infrared."""
    extra = getattr(image, "tag_v2", {}).get(ExifTags.Base.ExtraSamples, ())
    if _MODES[channels].endswith("A") and extra[:1] == (_NOT_ALPHA,):
        raise ValueError(
            f"the model takes {channels} channels, and a TIFF's extra channel is read only if it "
            f"is marked as alpha. Save it as PNG, or give it as an array"
        )


def orientation_of(image: Image.Image) -> int:
    """EXIF's number, of a loaded image: a PNG's may follow its pixels, and loading turns a TIFF."""
    # Searching for an orientation costs a tenth of a small image's time.
    names = " ".join(map(str, image.info))
    if image.format in ("JPEG", "PNG") and not _ORIENTATION_KEYS.search(names):
        return 1
    try:
        number = image.getexif().get(ExifTags.Base.Orientation, 1)
        return int(number) if number in _TO_UPRIGHT else 1
    except Exception:  # as in a viewer, damaged metadata does not spoil the pixels
        return 1


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow narrows colour by itself. Deeper grey it leaves as stored, and would clip at 255."""
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    # FITS has only signed 16-bit samples, which Pillow takes for unsigned ones.
    is_signed = _SIGNED in tags.get(ExifTags.Base.SampleFormat, ())
    if is_signed or (image.format == "FITS" and image.mode == "I;16"):
        raise _no_fixed_white(f"signed {bits}-bit")
    if image.mode == "F":
        raise _no_fixed_white("32-bit float")
    if not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    # Of 16-bit images, PNG and PPM files may have the mode I. An edited copy of one has no format,
    # and only its values show its depth.
    if image.mode == "I" and image.format not in ("PNG", "PPM"):
        is_16_bit = not image.format and values.min() >= 0 and 255 < values.max() < 2**16
        if not is_16_bit:
            raise _no_fixed_white("32-bit")
    grey = (values >> (bits - 8)).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if (transparent := image.info.get("transparency")) is not None:
        grey = np.dstack([grey, (values != transparent) * np.uint8(255)])
    return Image.fromarray(grey)


def _no_fixed_white(kind: str) -> ValueError:
    return ValueError(
        f"its {kind} samples have no fixed black and white. Save it with 8 or 16 bits, unsigned"
    )


def _to_mode(image: Image.Image, mode: str) -> Image.Image:
    if not image.has_transparency_data:
        if image.mode not in (mode, "RGB"):
            image = image.convert("RGB")
        return image if image.mode == mode else image.convert(mode)
    image = image.convert("RGBA")
    if not mode.endswith("A"):
        # As a viewer shows it: the colours under transparent pixels are arbitrary.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert(mode)


def _pixels(image: Image.Image) -> Array:
    shape = (*image.size[::-1], len(image.mode))
    return np.ndarray(shape, np.uint8, bytearray(image.tobytes()))


def _name(source: ImageSource) -> str:
    if isinstance(source, (str, os.PathLike)):
        return os.fspath(source)
    if isinstance(source, Image.Image):
        return "an image"
    if isinstance(source, Encoded):
        return f"an input of {len(source):,} bytes"
    return name if isinstance(name := getattr(source, "name", None), str) else "an open file"


def _reason(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):  # Pillow's own check of the header
        most = 2 * int(Image.MAX_IMAGE_PIXELS or 0)
        return f"it is past the limit of {most:,} pixels. {IMAGE_PIXELS.remedy}"
    if isinstance(error, MemoryError):
        return f"there is not enough memory. {IMAGE_PIXELS.remedy}"
    return str(getattr(error, "strerror", None) or error)
