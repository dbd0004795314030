"""CIFAR-10's binary files. A record is a byte for the label, then a red, green and blue plane."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from popcnn.data.examples import Examples, Source
from popcnn.errors import InputError
from popcnn.graph.tensor import Array
from popcnn.vision.labels import read_labels

_RECORD = np.dtype([("label", np.uint8), ("planes", np.uint8, (3, 32, 32))])
_CLASSES = 10
_TRAIN = tuple(f"data_batch_{number}" for number in range(1, 6))
_TEST, _NAMES = "test_batch", "batches.meta.txt"
_PICKLE_MAGIC = b"\x80\x02"
_USE_BINARY = (
    "CIFAR-10's Python version, which popcnn does not open, since a pickle can run code. "
    "Download and unpack the binary version, cifar-10-binary.tar.gz"
)


def find_cifar_folder(root: Path) -> Path | None:
    """`root`, or the folder that the archive unpacked into."""
    return _holding(root, "cifar-10-batches-bin", ".bin")


def require_no_pickles(root: Path) -> None:
    if folder := _holding(root, "cifar-10-batches-py", ""):
        raise InputError(f"{folder} holds {_USE_BINARY}")


def read_cifar(folder: Path) -> Source:
    *trains, test = (folder / f"{stem}.bin" for stem in (*_TRAIN, _TEST))
    present = [path for path in trains if path.is_file()]
    for path in trains[: len(present)]:
        if path not in present:
            raise InputError(f"{folder} has {present[-1].name}, but no {path.name}. Put it there")
    return Source(
        _examples(present) if present else None,
        _examples([test]) if test.is_file() else None,
        _names(folder / _NAMES) if (folder / _NAMES).is_file() else None,
    )


def _holding(root: Path, inner: str, suffix: str) -> Path | None:
    for folder in (root, root / inner):
        if any((folder / f"{stem}{suffix}").is_file() for stem in (*_TRAIN, _TEST)):
            return folder
    return None


def _examples(paths: Sequence[Path]) -> Examples:
    records = np.concatenate([_records(path) for path in paths])
    pixels = np.ascontiguousarray(np.moveaxis(records["planes"], 1, -1))
    origin = paths[0] if len(paths) == 1 else paths[0].parent
    return Examples(str(origin), pixels, records["label"].astype(np.int64))


def _records(path: Path) -> Array:
    content = path.read_bytes()
    if content.startswith(_PICKLE_MAGIC):
        raise InputError(f"{path} is from {_USE_BINARY}")
    if not content or len(content) % _RECORD.itemsize:
        raise InputError(
            f"{path} is truncated, or is not from CIFAR-10: it has {len(content):,} bytes, and "
            f"each image takes {_RECORD.itemsize:,}. Download it again"
        )
    records = np.frombuffer(content, _RECORD)
    if (outside := np.flatnonzero(records["label"] >= _CLASSES)).size:
        raise InputError(
            f"image {outside[0]} of {path} has the label {records['label'][outside[0]]}, which "
            f"is out of range: CIFAR-10's go from 0 to {_CLASSES - 1}. Download it again"
        )
    return records


def _names(path: Path) -> tuple[str, ...]:
    if len(names := read_labels(path, _CLASSES)) != _CLASSES:
        raise InputError(
            f"{path} has {len(names)} names, not CIFAR-10's {_CLASSES}. Put each on its own line, "
            f"with no header"
        )
    return tuple(names)
