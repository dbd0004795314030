"""Finding the pictures in a folder."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from popcnn.vision.pictures import picture_formats

_SORTED_IN_MEMORY = 4096  # names of one folder

OnError = Callable[[OSError], object]
_Entry = tuple[bool, bytes]  # whether it is a folder; and its name, in bytes that sort as text does


def find_pictures(folder: Path, on_error: OnError) -> Iterator[Path]:
    """Those in subfolders too, in order of name. Hidden files and folders are left out."""
    return map(Path, picture_names(folder, on_error))


def picture_names(folder: Path, on_error: OnError, skipped: Path | None = None) -> Iterator[str]:
    """`find_pictures` as text, which is quicker, and without the subfolder `skipped`."""
    prefix = str(folder / "_")[:-1]
    for is_folder, key in _sorted(_entries(folder, on_error)):
        name = prefix + key.decode(errors="surrogatepass")
        if not is_folder:
            yield name
        elif skipped is None or os.path.realpath(name) != os.path.realpath(skipped):
            yield from picture_names(Path(name), on_error, skipped)


def _entries(folder: Path, on_error: OnError) -> Iterator[_Entry]:
    suffixes = tuple(picture_formats())
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                name, is_folder = entry.name, entry.is_dir(follow_symlinks=False)
                is_wanted = is_folder or (name.lower().endswith(suffixes) and _is_file(entry))
                if is_wanted and not name.startswith("."):
                    yield is_folder, name.encode(errors="surrogatepass")
    except OSError as error:
        on_error(error)


def _is_file(entry: os.DirEntry[str]) -> bool:
    """A named pipe would block for ever. A broken link counts, so that it is reported."""
    try:
        return entry.is_file() or not Path(entry).exists()
    except OSError:
        return True


def _sorted(entries: Iterator[_Entry]) -> Iterator[_Entry]:
    """In constant memory: SQLite sorts a large folder in a temporary file."""
    first = list(itertools.islice(entries, _SORTED_IN_MEMORY))
    if len(first) < _SORTED_IN_MEMORY:
        yield from sorted(first)
        return
    import sqlite3

    try:
        with contextlib.closing(sqlite3.connect("")) as store:
            store.execute("PRAGMA cache_size = -256")  # KiB
            store.execute("CREATE TABLE entries (is_folder, name)")
            store.executemany("INSERT INTO entries VALUES (?, ?)", itertools.chain(first, entries))
            yield from store.execute("SELECT * FROM entries ORDER BY is_folder, name")
    except sqlite3.OperationalError as error:
        raise OSError(f"cannot sort a large folder's names in a temporary file: {error}") from None
