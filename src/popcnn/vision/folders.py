"""Finding the images in a folder."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from popcnn.vision.image_formats import is_image

_SORTED_IN_MEMORY = 4096  # names of one folder

OnError = Callable[[str], object]  # takes a message
_Entry = tuple[bool, bytes]  # whether it is a folder; and its name, in bytes that sort as text does


def find_images(folder: Path, on_error: OnError = lambda message: None) -> Iterator[Path]:
    """Those in subfolders too, in order of name. Hidden files and folders are left out.

    Images that cannot be read are among them, so that reading reports them. Links are followed,
    and a folder that several paths lead to is listed once.
    """
    return map(Path, image_names(folder, on_error))


def images_at(path: Path, on_error: OnError = lambda message: None) -> Iterable[Path]:
    """A folder's images, or else `path` itself. Reading it reports any fault."""
    is_folder = os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises for some names)
    return find_images(path, on_error) if is_folder else [path]


def image_names(folder: Path, on_error: OnError, skipped: Path | None = None) -> Iterator[str]:
    """`find_images` as text, which is quicker, and without the subfolder `skipped`."""
    real_root, real_skipped = _real(folder), skipped and _real(skipped)
    # The root, and where links have led. Each is listed with its subfolders, so these need not be
    # remembered, and a large tree takes no memory.
    trees = {real_root}

    def walk(folder: Path) -> Iterator[str]:
        prefix = str(folder / "_")[:-1]
        for is_folder, key in _sorted(_entries(folder, on_error)):
            name = prefix + key.decode(errors="surrogatepass")
            if not is_folder:
                yield name
            elif enters(Path(name)):
                yield from walk(Path(name))

    def enters(folder: Path) -> bool:
        real = _real(folder)
        if real == real_skipped or real in trees:
            return False
        if not os.path.islink(folder):  # noqa: PTH114 (is_symlink may raise)
            return True
        if real in real_root.parents:
            on_error(f"{folder} is left out: it is a link to a folder that holds it")
            return False
        visible = itertools.takewhile(lambda x: not x.name.startswith("."), (real, *real.parents))
        if any(x.parent in trees for x in visible):  # it is listed under its own name
            return False
        trees.add(real)
        return True

    return walk(folder)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` may raise for a loop


def _entries(folder: Path, on_error: OnError) -> Iterator[_Entry]:
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith("."):
                    continue
                is_folder = _is_folder(entry, on_error)
                if is_folder or (is_image(entry.path) and _is_file(entry)):
                    yield is_folder, entry.name.encode(errors="surrogatepass")
    except OSError as error:
        on_error(str(error))


def _is_folder(entry: os.DirEntry[str], on_error: OnError) -> bool:
    try:
        if entry.is_symlink():
            entry.stat()
        return entry.is_dir()
    except OSError as error:
        if not Path(entry).suffix[1:2].isalpha():  # perhaps a folder on a disk that is not mounted
            on_error(f"cannot follow the link {entry.path}: {error.strerror}")
        return False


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
