"""An `.npz` file with `x_train`, `y_train`, `x_test` and `y_test`."""

from __future__ import annotations

import zipfile
from pathlib import Path

import numpy as np

from popcnn import limits
from popcnn.data.arrays import examples_from_arrays
from popcnn.data.examples import Examples, Source
from popcnn.errors import InputError
from popcnn.graph.tensor import Array

_WANTED = "Save x_train, y_train, x_test and y_test, as arrays of numbers, with numpy.savez"


def read_npz(path: Path) -> Source:
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise InputError(f"{path} is truncated, or is not an .npz file. {_WANTED}") from None
    with archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        limits.UNPACKED_BYTES.for_file(path.stat().st_size).require(unpacked, str(path), InputError)
        train, test = (_part(archive, path, part) for part in ("train", "test"))
        if train is None and test is None:
            found = [name.removesuffix(".npy") for name in archive.namelist()[:10]]
            raise InputError(f"{path} holds {found}. {_WANTED}")
    return Source(train, test)


def _part(archive: zipfile.ZipFile, path: Path, part: str) -> Examples | None:
    keys = f"x_{part}", f"y_{part}"
    missing = [key for key in keys if f"{key}.npy" not in archive.namelist()]
    if len(missing) == len(keys):
        return None
    if missing:
        raise InputError(f"{path} has no {missing[0]}. {_WANTED}")
    x, y = (_array(archive, path, key) for key in keys)
    return examples_from_arrays(x, y, f"{keys[0]} in {path}", f"{keys[1]} in {path}")


def _array(archive: zipfile.ZipFile, path: Path, key: str) -> Array:
    try:
        with archive.open(f"{key}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have their own
        raise InputError(f"cannot read {key} in {path}: {error}. {_WANTED}") from None
