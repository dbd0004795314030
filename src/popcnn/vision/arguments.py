"""What `Classifier`, `Detector` and the commands take: labels, and images in any form."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from popcnn.errors import InputError, ModelError
from popcnn.formats import read_text
from popcnn.graph.images import MAX_CHANNELS, Fitting
from popcnn.graph.network import Network
from popcnn.graph.tensor import Array
from popcnn.runtime.model import Model, network_of
from popcnn.vision.images import Encoded, image_pixels, pillow_image

Labels = Iterable[str] | str | os.PathLike[str] | None  # names, or a file of them

_COMMENT_AFTER_NAME = re.compile(r"(?<=\s)#(\s.*)?$")


def labelled_network(model: Model, labels: Labels) -> Network:
    if not isinstance(model, Model):
        raise InputError(f"the model is one from popcnn.load or a Builder, not {model!r}")
    if isinstance(labels, (str, os.PathLike)):
        return network_of(with_labels_from(model, Path(labels)))
    return network_of(model if labels is None else model.with_labels(labels))


def with_labels_from(model: Model, path: Path) -> Model:
    labels = read_labels(path, network_of(model).classes)
    try:
        return model.with_labels(labels)
    except ModelError as error:
        if network_of(model).lacks_head:  # the file is not at fault
            raise
        raise ModelError(f"{path}: {error}, each on its own line, with no header") from None


def read_labels(path: Path, classes: int | None = None) -> list[str]:
    """One name a line. Blank lines, comments, and spaces around a name do not count.

    A class may be called `#` or `;`. So lines that start with one are names if there are then just
    `classes` names.
    """
    lines = [name for line in read_text(path).split("\n") if (name := line.strip())]
    names = [_COMMENT_AFTER_NAME.sub("", line).rstrip() for line in lines]
    return names if len(names) == classes else [name for name in names if name[0] not in "#;"]


def as_arrays(given: Any, fitting: Fitting, bgr: bool) -> tuple[Any, bool]:
    """A list of (H, W, C) arrays or one (N, H, W, C) array; and whether a batch was given."""
    rank = getattr(given, "ndim", None)
    if rank == 4:
        return given, True
    if rank is None and isinstance(given, Iterable) and not _is_image_source(given):
        return [_as_array(image, fitting, bgr) for image in given], True
    return [_as_array(given, fitting, bgr)], False


def _as_array(image: Any, fitting: Fitting, bgr: bool) -> Any:
    if type(image) is np.ndarray and _has_other_channels(image, fitting.channels):
        image = pillow_image(_swapped(np.atleast_3d(image), bgr))
    # A memoryview and NumPy's strings have an `ndim` too.
    if getattr(image, "ndim", 0) < 2 and _is_image_source(image):
        return _swapped(image_pixels(image, fitting), bgr)
    if not hasattr(image, "ndim"):
        raise InputError(
            f"an image is a path, a file's bytes, an open file, a Pillow image or an array, "
            f"not {type(image).__name__}"
        )
    return image


def _is_image_source(image: object) -> bool:
    return isinstance(image, str | os.PathLike | Encoded | Image.Image) or hasattr(image, "read")


def _has_other_channels(array: Array, channels: int) -> bool:
    """Whether it is an image that Pillow can give the model's channels, such as a grey one."""
    has = array.shape[2] if array.ndim == 3 else 1
    is_image = array.ndim in (2, 3) and array.size > 0 and has <= MAX_CHANNELS
    return has != channels and is_image and array.dtype == np.uint8


def _swapped(pixels: Array, bgr: bool) -> Array:
    """Between RGB and the caller's order."""
    channels = pixels.shape[2]
    return pixels[..., [2, 1, 0, 3][:channels]] if bgr and channels >= 3 else pixels
