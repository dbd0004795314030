"""JPEG files of each kind that people have, whole and damaged."""

import io

import numpy as np
from PIL import ExifTags, Image

from tests.support.detectors import random_image


def photo(height=40, width=56, seed=0):
    """Smooth, so that decoders differ little on it."""
    image = Image.fromarray(random_image(3, 4, seed=seed))
    return image.resize((width, height), Image.Resampling.BICUBIC)


def encoded(image=None, orientation=None, format="JPEG", **settings):
    if orientation:
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        settings["exif"] = exif
    (image or photo()).save(content := io.BytesIO(), format, **{"quality": 95} | settings)
    return content.getvalue()


def changed(content, marker, offset, replacement):
    """With other bytes at `offset` from the first such marker."""
    at = content.index(marker) + offset
    return content[:at] + replacement + content[at + len(replacement) :]


def for_a_gpu():
    xmp = b'<x tiff:Orientation="6"/>'
    return {
        **{f"turned-{n}": encoded(photo(37, 51, n), orientation=n) for n in range(1, 9)},
        **{f"subsampled-{n}": encoded(photo(75, 99), subsampling=n) for n in range(3)},
        "turned-by-xmp": encoded(xmp=xmp),
        "grey": encoded(photo().convert("L")),
        "optimized": encoded(optimize=True),
        "restarts": encoded(restart_marker_rows=1),
        "trailer": encoded() + b"\xff\xd8 a phone's video",
        "two-frames": encoded(None, 8, "MPO", save_all=True, append_images=[photo(seed=1)]),
        "damaged-exif": encoded(exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xff" + bytes(9)),
    }


def for_pillow():
    """With the reason for each."""
    restarts = encoded(restart_marker_rows=1)
    return {
        "progressive": (encoded(progressive=True), "progressive"),
        "cmyk": (encoded(photo().convert("CMYK")), "in CMYK or RGB"),
        "rgb": (encoded(keep_rgb=True), "in CMYK or RGB"),
        "png": (encoded(format="PNG"), "not JPEG"),
        "wide": (encoded(photo(1, 2**14 + 1)), "too large"),
        "lost-restart": (restarts.replace(b"\xff\xd1", b""), "unusual or damaged"),
        "padded": (encoded().replace(b"\xff\xc0", b"\xff\xff\xc0", 1), "unusual or damaged"),
    }


def corrupt():
    """Pillow refuses each."""
    whole, noise = encoded(), encoded(Image.fromarray(random_image(64, 64)))
    return {
        "empty": b"",
        "only-a-start": whole[:2],
        "cut-in-the-header": whole[:200],
        "cut-in-the-scan": noise[: len(noise) // 2],
        "zeroed-end": noise[: len(noise) // 2] + bytes(20),
        "no-height": changed(whole, b"\xff\xc0", 5, bytes(2)),
        "twelve-bits": changed(whole, b"\xff\xc0", 4, b"\x0c"),
        "missing-table": changed(whole, b"\xff\xc0", 12, b"\x03"),
        "impossible-codes": changed(whole, b"\xff\xc4", 5, bytes([3, 1, 2])),
        "marker-in-the-scan": changed(noise, b"\xff\xda", 900, b"\xff\xc0\x00\x02"),
        "noise": whole[:2] + np.random.default_rng(0).bytes(500),
    }
