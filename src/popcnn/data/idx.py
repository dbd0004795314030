"""A folder of IDX files, plain or gzipped, as MNIST and its successors come."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase, digits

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
_EMNIST = re.compile(r"(?<![a-z])emnist[-_.]([a-z]*)", re.I)
# The other lower-case letters look like their capitals, and share their classes.
_MERGED = digits + ascii_uppercase + "abdefghnqrt"
_EMNIST_CLASSES = {
    "balanced": _MERGED,
    "byclass": digits + ascii_uppercase + ascii_lowercase,
    "bymerge": _MERGED,
    "letters": ascii_uppercase,
}

Files = dict[tuple[str, str], Path]


def find_idx_files(folder: Path) -> Files:
    return _by_role(folder.iterdir())


def idx_files_beside(path: Path) -> Files:
    """Those with the prefix of this one, which chooses among a folder's data sets."""
    if (prefix := _prefix(path)) is None:
        return {}
    return _by_role(other for other in path.parent.iterdir() if _prefix(other) == prefix)


def read_idx(files: Files) -> Source:
    train, test = _part(files, "train"), _part(files, "test")
    subset = _emnist_subset(next(iter(files.values())))
    if subset is None:
        return Source(train, test)
    # EMNIST stores each image column by column, and numbers its letters from 1.
    first = int(subset == "letters" and all(x.classes.min() > 0 for x in (train, test) if x))
    train, test = (None if x is None else _upright(x, first) for x in (train, test))
    return Source(train, test, tuple(_EMNIST_CLASSES.get(subset, "")) or None, first_label=first)


def _by_role(paths: Iterable[Path]) -> Files:
    """By "train" or "test", and "images" or "labels". A plain file wins over its `.gz`."""
    files: Files = {}
    for path in sorted(paths):
        if (match := _NAME.fullmatch(path.name)) and path.is_file():
            key = match[1].lower().replace("t10k", "test"), match[2].lower()
            rival, first = files.setdefault(key, path), next(iter(files.values()))
            is_rival = _prefix(rival) != _prefix(path)
            if is_rival or _emnist_subset(first) != _emnist_subset(path):
                raise InputError(
                    f"{path.parent} has both {(rival if is_rival else first).name} and "
                    f"{path.name}. Name one file of the data set that you want, or give each data "
                    f"set its own folder"
                )
    return files


def _prefix(path: Path) -> str | None:
    return path.name[: match.start(1)] if (match := _NAME.fullmatch(path.name)) else None


def _emnist_subset(path: Path) -> str | None:
    return match[1].lower() if (match := _EMNIST.search(_prefix(path) or "")) else None


def _upright(examples: Examples, first_label: int) -> Examples:
    pixels = np.ascontiguousarray(np.asarray(examples.images).swapaxes(1, 2))
    return replace(examples, images=pixels, classes=examples.classes - first_label)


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
