"""Which kind of data set a path holds."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from popcnn.data.cifar import find_cifar_folder, read_cifar, require_no_pickles
from popcnn.data.examples import OnError, Source
from popcnn.data.folders import read_folders
from popcnn.data.idx import find_idx_files, idx_files_beside, read_idx
from popcnn.data.npz import read_npz
from popcnn.errors import InputError
from popcnn.limits import reporting_memory

_KINDS = (
    "a folder with a folder of images a class, a folder of IDX files or of CIFAR-10's binary "
    "files, or an .npz file"
)


@reporting_memory("hold the data set", "Use fewer or smaller images")
def open_source(path: Path, on_error: OnError, known: Sequence[str] = ()) -> Source:
    """`known` names the classes that an image folder is expected to have."""
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for some names)
        raise InputError(f"there is no file or folder {path}. Name {_KINDS}")
    try:
        if path.is_dir():
            return _open_folder(path, on_error, known)
        if path.suffix.lower() == ".npz":
            return read_npz(path)
        if files := idx_files_beside(path):
            return read_idx(files)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
    raise InputError(f"{path} is not a data set. Name {_KINDS}")


def _open_folder(path: Path, on_error: OnError, known: Sequence[str]) -> Source:
    if files := find_idx_files(path):
        return read_idx(files)
    if folder := find_cifar_folder(path):
        return read_cifar(folder)
    try:
        return read_folders(path, on_error, known)
    except InputError:
        require_no_pickles(path)
        raise
