"""Writing files whole, and only where a command may; and a dictionary on disk for their names."""

from __future__ import annotations

import os
import sqlite3
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from popcnn.errors import InputError, PopcnnError, naming

OBJECT_SUFFIXES = (".o", ".obj")
EXPORT_SUFFIXES = (*OBJECT_SUFFIXES, ".wasm")  # of compiled models


def write_atomically(path: Path, *pieces: bytes | memoryview, sync: bool = True) -> None:
    """A reader sees all of it or none; with `sync`, after a power cut too."""
    with replacing(path) as temporary, temporary.open("xb") as file:
        file.writelines(pieces)
        if sync:
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which replaces `path` if no error occurs. A kill may leave it."""
    temporary = temporary_beside(path)
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def temporary_beside(path: Path) -> Path:
    """Not `tempfile`, whose files ignore the umask and would leave a model unreadable to others."""
    return path.parent / f".popcnn-{os.urandom(8).hex()}.tmp"


def require_replaceable(
    outputs: Iterable[Path],
    inputs: Iterable[Path],
    overwrite: bool,
    is_resumed: Callable[[Path], bool] = lambda path: False,
) -> None:
    """The rule that every command applies before its work.

    An input is never replaced, under any name. Another file is replaced only with `overwrite`, or
    if it belongs to the run that `is_resumed`. `inputs` is read only if an output exists.
    """
    existing, any_exists, refused = DiskDict(), False, None
    for path in filter(os.path.lexists, outputs):
        if identity := _identity(path):
            if not path.is_file():
                raise InputError(f"cannot write {path}: it is not a plain file. Name another")
            existing[identity], any_exists = str(path), True
        if not (overwrite or refused or is_resumed(path)):
            refused = path
    for path in inputs if any_exists else ():
        if (identity := _identity(path)) and (output := existing.get(identity)):
            which = "an input" if output == str(path) else f"the input {path}"
            raise InputError(
                f"cannot write {output}: it is {which}, and inputs are never replaced. "
                f"Name another output"
            )
    if refused:
        raise InputError(
            f"{refused} exists already. Name another output, or replace it with --overwrite"
        )


def require_folder_for(path: Path) -> None:
    if not os.path.isdir(path.parent):  # noqa: PTH112 (Path.is_dir raises for some names)
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: the folder {path.parent} is read-only")


@contextmanager
def reporting_failure(path: object, kind: type[PopcnnError] = InputError) -> Iterator[None]:
    """The system's error would name a temporary file, or none."""
    try:
        with naming(f"cannot write {path}"):
            yield
    except OSError as error:
        raise kind(f"cannot write {path}: {error.strerror or error}") from None


def _identity(path: Path) -> str | None:
    """What a file's links and the spellings of its path have in common."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return f"{status.st_dev} {status.st_ino}"


class DiskDict:
    """From text to text. SQLite moves it to a temporary file when it outgrows a small cache."""

    def __init__(self) -> None:
        self._store = sqlite3.connect("", check_same_thread=False)  # any thread may finalise it
        weakref.finalize(self, self._store.close)
        self._store.execute("PRAGMA cache_size = -1024")  # KiB
        self._store.execute("CREATE TABLE entries (key PRIMARY KEY, value) WITHOUT ROWID")

    def get(self, key: str) -> str | None:
        row = self._execute("SELECT value FROM entries WHERE key = ?", key).fetchone()
        return os.fsdecode(row[0]) if row else None

    def __setitem__(self, key: str, value: str) -> None:
        self._execute("REPLACE INTO entries VALUES (?, ?)", key, value)

    def _execute(self, statement: str, *texts: str) -> sqlite3.Cursor:
        try:  # as bytes, since a file's name need not be valid Unicode
            return self._store.execute(statement, [os.fsencode(text) for text in texts])
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot keep the files' names in a temporary file: {error}") from None
