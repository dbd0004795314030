"""Data sets whose files hold arrays: IDX (MNIST and its successors), CIFAR-10 and `.npz`.

Each reader gives its arrays to `_examples`, which checks them and brings them to one form.
"""

from __future__ import annotations

import math
import re
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase, digits

import numpy as np

from popcnn import limits
from popcnn.data.examples import Examples, Source
from popcnn.errors import InputError
from popcnn.formats import DAMAGED_GZIP, read_unpacked
from popcnn.graph.images import MAX_CHANNELS
from popcnn.graph.tensor import Array
from popcnn.vision.arguments import read_labels

_LARGEST_LABEL = 2**31 - 1


def read_array_files(path: Path) -> Source | None:
    """None if the path is none of these kinds."""
    if path.is_dir():
        if files := _idx_files(path.iterdir()):
            return _read_idx(files)
        folder = _cifar_folder(path, "cifar-10-batches-bin", ".bin")
        return _read_cifar(folder) if folder else None
    if path.suffix.lower() == ".npz":
        return _read_npz(path)
    if (prefix := _idx_prefix(path)) is not None:  # it chooses among a folder's data sets
        files = _idx_files(x for x in path.parent.iterdir() if _idx_prefix(x) == prefix)
        return _read_idx(files) if files else None
    return None


def _examples(x: Array, y: Array, x_name: str, y_name: str) -> Examples:
    """From images and labels in the forms that people save them in."""
    pixels, classes = _pixels(x, x_name), _classes(y, y_name)
    if len(pixels) != len(classes):
        raise InputError(
            f"{x_name} has {len(pixels):,} images, but {y_name} has {len(classes):,} labels. "
            f"Give one label an image"
        )
    return Examples(y_name, pixels, classes)


def _pixels(x: Array, name: str) -> Array:
    if not x.size:
        raise InputError(f"{name} has no images: its shape is {x.shape}")
    if x.ndim == 3:
        x = x[..., None]
    elif x.ndim == 4 and x.shape[1] <= MAX_CHANNELS < x.shape[3]:
        x = np.moveaxis(x, 1, -1)
    if x.ndim != 4 or x.shape[3] > MAX_CHANNELS:
        raise InputError(
            f"{name} has the shape {x.shape}. Reshape it to (count, height, width), or to "
            f"(count, height, width, channels) with 1 to {MAX_CHANNELS} channels"
        )
    if x.dtype != np.uint8 and not _are_whole(x, 255):
        raise InputError(
            f"{name} holds {x.dtype} values that are not all whole numbers from 0 to 255. Save "
            f"the pixels as uint8, without scaling them"
        )
    return np.ascontiguousarray(x, np.uint8)


def _classes(y: Array, name: str) -> Array:
    if y.shape[1:] not in ((), (1,)) or not y.ndim:
        raise InputError(
            f"{name} has the shape {y.shape}, not one class number an image. "
            f"For one-hot labels, save their argmax"
        )
    if y.size and not _are_whole(y, _LARGEST_LABEL):
        raise InputError(
            f"{name} has labels that are out of range, or not whole numbers. "
            f"Number the classes from 0"
        )
    return y.reshape(-1).astype(np.int64)


def _are_whole(values: Array, largest: int) -> bool:
    if values.dtype.kind not in "biuf":
        return False
    in_range = float(values.min()) >= 0 and float(values.max()) <= largest
    return in_range and (values.dtype.kind != "f" or bool(np.all(values == np.floor(values))))


def _damaged(finding: str) -> InputError:
    return InputError(f"{finding}. Download it again")


# IDX: a file of images and a file of labels for each split, plain or gzipped

_IDX_NAME = re.compile(
    r"(?!\.).*(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?", re.I
)
_IDX_MAGIC = b"\0\0\x08"  # for unsigned bytes. The count of axes follows
_EMNIST = re.compile(r"(?<![a-z])emnist[-_.]([a-z]*)", re.I)
# The other lower-case letters look like their capitals, and share their classes.
_MERGED = digits + ascii_uppercase + "abdefghnqrt"
_EMNIST_CLASSES = {
    "balanced": _MERGED,
    "byclass": digits + ascii_uppercase + ascii_lowercase,
    "bymerge": _MERGED,
    "letters": ascii_uppercase,
}

_IdxFiles = dict[tuple[str, str], Path]  # by "train" or "test", and "images" or "labels"


def _idx_files(paths: Iterable[Path]) -> _IdxFiles:
    """A plain file wins over its `.gz`."""
    files: _IdxFiles = {}
    for path in sorted(paths):
        if (match := _IDX_NAME.fullmatch(path.name)) and path.is_file():
            key = match[1].lower().replace("t10k", "test"), match[2].lower()
            rival, first = files.setdefault(key, path), next(iter(files.values()))
            is_rival = _idx_prefix(rival) != _idx_prefix(path)
            if is_rival or _emnist_subset(first) != _emnist_subset(path):
                raise InputError(
                    f"{path.parent} has both {(rival if is_rival else first).name} and "
                    f"{path.name}. Name one file of the data set that you want, or give each data "
                    f"set its own folder"
                )
    return files


def _idx_prefix(path: Path) -> str | None:
    return path.name[: match.start(1)] if (match := _IDX_NAME.fullmatch(path.name)) else None


def _emnist_subset(path: Path) -> str | None:
    return match[1].lower() if (match := _EMNIST.search(_idx_prefix(path) or "")) else None


def _read_idx(files: _IdxFiles) -> Source:
    source = Source(_idx_split(files, "train"), _idx_split(files, "test"))
    subset = _emnist_subset(next(iter(files.values())))
    if subset is None:
        return source
    # EMNIST stores each image column by column, and numbers its letters from 1.
    first = int(subset == "letters" and all(x.classes.min() > 0 for x in source.splits))

    def upright(split: Examples) -> Examples:
        pixels = np.ascontiguousarray(np.asarray(split.images).swapaxes(1, 2))
        return replace(split, images=pixels, classes=split.classes - first)

    train, test = (split and upright(split) for split in (source.train, source.test))
    return Source(train, test, tuple(_EMNIST_CLASSES.get(subset, "")) or None, first_label=first)


def _idx_split(files: _IdxFiles, split: str) -> Examples | None:
    images, labels = files.get((split, "images")), files.get((split, "labels"))
    if images and labels:
        return _examples(_idx_array(images), _idx_array(labels), str(images), str(labels))
    if images or labels:
        missing = "labels" if images else "images"
        raise InputError(f"{images or labels} has no file of {missing} beside it. Put it there")
    return None


def _idx_array(path: Path) -> Array:
    try:
        content = read_unpacked(path, InputError)
    except DAMAGED_GZIP as error:
        raise _damaged(f"{path} is damaged: {error}") from None
    axes = content[3] if len(content) > 3 and content.startswith(_IDX_MAGIC) else 0
    header = 4 + 4 * axes
    if not 1 <= axes <= 4 or len(content) < header:
        raise _damaged(f"{path} is not an IDX file of unsigned bytes")
    shape = np.frombuffer(content, ">u4", axes, offset=4).tolist()
    if (found := len(content) - header) != (size := math.prod(shape)):
        raise _damaged(f"{path} has {found:,} bytes of data, but its header promises {size:,}")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape).copy()


# CIFAR-10's binary files. A record is a byte for the label, then a red, green and blue plane

_CIFAR_RECORD = np.dtype([("label", np.uint8), ("planes", np.uint8, (3, 32, 32))])
_CIFAR_CLASSES = 10
_CIFAR_STEMS = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
_PICKLE_MAGIC = b"\x80\x02"
_USE_BINARY = (
    "CIFAR-10's Python version, which popcnn does not open, since a pickle can run code. "
    "Download and unpack the binary version, cifar-10-binary.tar.gz"
)


def require_no_cifar_pickles(root: Path) -> None:
    if folder := _cifar_folder(root, "cifar-10-batches-py", ""):
        raise InputError(f"{folder} holds {_USE_BINARY}")


def _cifar_folder(root: Path, inner: str, suffix: str) -> Path | None:
    """`root`, or the folder `inner` that the archive unpacked into."""
    for folder in (root, root / inner):
        if any((folder / f"{stem}{suffix}").is_file() for stem in _CIFAR_STEMS):
            return folder
    return None


def _read_cifar(folder: Path) -> Source:
    *trains, test = (folder / f"{stem}.bin" for stem in _CIFAR_STEMS)
    present = [path for path in trains if path.is_file()]
    for path in trains[: len(present)]:
        if path not in present:
            raise InputError(f"{folder} has {present[-1].name}, but no {path.name}. Put it there")
    return Source(
        _cifar_split(present) if present else None,
        _cifar_split([test]) if test.is_file() else None,
        _cifar_names(folder / "batches.meta.txt"),
    )


def _cifar_split(paths: Sequence[Path]) -> Examples:
    records = np.concatenate([_cifar_records(path) for path in paths])
    origin = str(paths[0] if len(paths) == 1 else paths[0].parent)
    return _examples(records["planes"], records["label"], origin, origin)


def _cifar_records(path: Path) -> Array:
    content = path.read_bytes()
    if content.startswith(_PICKLE_MAGIC):
        raise InputError(f"{path} is from {_USE_BINARY}")
    if not content or len(content) % _CIFAR_RECORD.itemsize:
        raise _damaged(
            f"{path} is truncated, or is not from CIFAR-10: it has {len(content):,} bytes, and "
            f"each image takes {_CIFAR_RECORD.itemsize:,}"
        )
    records = np.frombuffer(content, _CIFAR_RECORD)
    if (outside := np.flatnonzero(records["label"] >= _CIFAR_CLASSES)).size:
        raise _damaged(
            f"image {outside[0]} of {path} has the label {records['label'][outside[0]]}, which "
            f"is out of range: CIFAR-10's go from 0 to {_CIFAR_CLASSES - 1}"
        )
    return records


def _cifar_names(path: Path) -> tuple[str, ...] | None:
    if not path.is_file():
        return None
    if len(names := read_labels(path, _CIFAR_CLASSES)) != _CIFAR_CLASSES:
        raise InputError(
            f"{path} has {len(names)} names, not CIFAR-10's {_CIFAR_CLASSES}. Put each on its own "
            f"line, with no header"
        )
    return tuple(names)


# NumPy's `.npz`

_USE_SAVEZ = "Save x_train, y_train, x_test and y_test, as arrays of numbers, with numpy.savez"


def _read_npz(path: Path) -> Source:
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise InputError(f"{path} is truncated, or is not an .npz file. {_USE_SAVEZ}") from None
    with archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        limits.UNPACKED_BYTES.for_file(path.stat().st_size).require(unpacked, str(path), InputError)
        train, test = (_npz_split(archive, path, split) for split in ("train", "test"))
        if train is None and test is None:
            found = [name.removesuffix(".npy") for name in archive.namelist()[:10]]
            raise InputError(f"{path} holds {found}. {_USE_SAVEZ}")
    return Source(train, test)


def _npz_split(archive: zipfile.ZipFile, path: Path, split: str) -> Examples | None:
    keys = f"x_{split}", f"y_{split}"
    missing = [key for key in keys if f"{key}.npy" not in archive.namelist()]
    if len(missing) == len(keys):
        return None
    if missing:
        raise InputError(f"{path} has no {missing[0]}. {_USE_SAVEZ}")
    x, y = (_npz_array(archive, path, key) for key in keys)
    return _examples(x, y, f"{keys[0]} in {path}", f"{keys[1]} in {path}")


def _npz_array(archive: zipfile.ZipFile, path: Path, key: str) -> Array:
    try:
        with archive.open(f"{key}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have their own
        raise InputError(f"cannot read {key} in {path}: {error}. {_USE_SAVEZ}") from None
