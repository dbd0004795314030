"""A folder of IDX files, plain or gzipped, as MNIST and its successors come."""

from __future__ import annotations

import math
import re
from pathlib import Path

import numpy as np

from popcnn.data.arrays import examples_from_arrays
from popcnn.data.examples import Examples, Source
from popcnn.errors import InputError
from popcnn.formats.unpacking import DAMAGED_GZIP, read_unpacked
from popcnn.graph.tensor import Array

_NAME = re.compile(
    r"(?!\.).*(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?", re.I
)
_BYTES_MAGIC = b"\0\0\x08"

Files = dict[tuple[str, str], Path]


def find_idx_files(folder: Path) -> Files:
    """By "train" or "test", and "images" or "labels". A plain file wins over its `.gz`."""
    files: Files = {}
    prefixes: dict[tuple[str, str], str] = {}
    for path in sorted(folder.iterdir()):
        if (match := _NAME.fullmatch(path.name)) and path.is_file():
            key = match[1].lower().replace("t10k", "test"), match[2].lower()
            first, prefix = files.setdefault(key, path), path.name[: match.start(1)]
            if prefixes.setdefault(key, prefix) != prefix:
                raise InputError(
                    f"{folder} has both {first.name} and {path.name}. "
                    f"Give each data set its own folder"
                )
    return files


def read_idx(files: Files) -> Source:
    return Source(_part(files, "train"), _part(files, "test"))


def _part(files: Files, part: str) -> Examples | None:
    images, labels = files.get((part, "images")), files.get((part, "labels"))
    if images and labels:
        return examples_from_arrays(_array(images), _array(labels), str(images), str(labels))
    if images or labels:
        missing = "labels" if images else "images"
        raise InputError(f"{images or labels} has no file of {missing} beside it. Put it there")
    return None


def _array(path: Path) -> Array:
    try:
        content = read_unpacked(path, InputError)
    except DAMAGED_GZIP as error:
        raise InputError(f"{path} is damaged: {error}. Download it again") from None
    axes = content[3] if len(content) > 3 and content.startswith(_BYTES_MAGIC) else 0
    header = 4 + 4 * axes
    if not 1 <= axes <= 4 or len(content) < header:
        raise InputError(f"{path} is not an IDX file of unsigned bytes. Download it again")
    shape = np.frombuffer(content, ">u4", axes, offset=4).tolist()
    if len(content) - header != math.prod(shape):
        raise InputError(
            f"{path} has {len(content) - header:,} bytes of data, but its header promises "
            f"{math.prod(shape):,}. Download it again"
        )
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape).copy()
