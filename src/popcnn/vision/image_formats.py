"""Which files are images, which of those can be read, and what to do about the others."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Mapping
from typing import IO

from PIL import Image, ImageFile, UnidentifiedImageError

from popcnn.errors import InputError, how_to_install

# For EPS, Pillow runs Ghostscript, and an IPTC file may hold EPS. Of MPEG it reads only the size.
_NEVER_OPENED = ("EPS", "IPTC", "MPEG")
_TRIED_FIRST = ("JPEG", "PNG")

_HEIF = (".heic", ".heics", ".heif", ".heifs", ".hif")
_HEIC_SIGNATURE = b"ftyphei"  # from byte 4: the brands heic, heix, heim and heis
_CAMERA_RAW = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".gpr", ".iiq"),
    *(".k25", ".kdc", ".mef", ".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2"),
    *(".rwl", ".sr2", ".srf", ".srw", ".x3f"),
)
_OTHER_IMAGES = (
    *(".avif", ".avifs", ".bpg", ".dcm", ".dicom", ".dpx", ".emf", ".eps", ".exr", ".flif"),
    *(".fpx", ".hdp", ".hdr", ".jbig2", ".jb2", ".jls", ".jng", ".jph", ".jxl", ".jxr", ".ktx"),
    *(".ktx2", ".pam", ".pct", ".pict", ".psb", ".raw", ".svg", ".svgz", ".wbmp", ".wdp", ".webp"),
    *(".wmf", ".xcf"),
)
# More often a fitness log, a circuit board, a Windows patch, a point cloud or an audio plug-in.
_SHARED_SUFFIXES = (".fit", ".gbr", ".msp", ".pcd", ".vst")


def open_image(stream: IO[bytes], path: str) -> Image.Image:
    """Reads the header. The content decides the format, since files are often misnamed."""
    suffix = _suffix(path)
    if suffix in _CAMERA_RAW:  # most are TIFF files, in which Pillow would find the thumbnail
        raise InputError(f"{path} is a camera RAW file. Export it as JPEG, PNG or TIFF")
    try:
        return Image.open(stream, formats=readable_formats())
    except UnidentifiedImageError:
        is_heif = suffix in _HEIF
    if not is_heif and stream.seekable():  # a pipe is not
        stream.seek(4)
        is_heif = stream.read(len(_HEIC_SIGNATURE)) == _HEIC_SIGNATURE
    if is_heif and "HEIF" not in readable_formats():
        raise InputError(f"{path} is a HEIC image. {how_to_install('heic')}")
    cause = "It is damaged, or of an unusual kind. " if suffix in _formats_by_suffix() else ""
    raise InputError(
        f"{path} is not an image that popcnn can read. {cause}Convert it to PNG or JPEG"
    )


def is_image(path: str) -> bool:
    """Whether a file in a folder counts as an image, even if it cannot be read."""
    suffix = _suffix(path)
    if suffix in _SHARED_SUFFIXES and os.path.isfile(path):  # noqa: PTH113 (is_file may raise)
        try:
            Image.open(path, formats=[_formats_by_suffix()[suffix]]).close()
        except Exception as error:  # any other is reported when the file is read
            return not isinstance(error, UnidentifiedImageError)
    return suffix in _image_suffixes()


@functools.cache
def readable_formats() -> tuple[str, ...]:
    """Pillow's names for them, in the order in which they are tried."""
    Image.init()
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    names = [
        name
        for name, (opener, _) in Image.OPEN.items()
        if name not in _NEVER_OPENED
        and not (isinstance(opener, type) and issubclass(opener, ImageFile.StubImageFile))
    ]
    # A format with no signature, such as TGA, could take another's file for its own.
    return tuple(sorted(names, key=lambda x: (x not in _TRIED_FIRST, Image.OPEN[x][1] is None)))


@functools.cache
def _formats_by_suffix() -> Mapping[str, str]:
    readable = readable_formats()
    known = Image.registered_extensions() | {".mpo": "JPEG"}  # whose reader opens MPO
    return {suffix: name for suffix, name in known.items() if name in readable}


@functools.cache
def _image_suffixes() -> frozenset[str]:
    return frozenset((*_formats_by_suffix(), *_HEIF, *_CAMERA_RAW, *_OTHER_IMAGES))


def _suffix(path: str) -> str:
    return path[path.rfind(".") :].lower()  # far quicker than pathlib, for folders of millions
