"""The inputs of a run, cut into chunks and kept in a temporary file."""

from __future__ import annotations

import hashlib
import itertools
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from popcnn.bulk.reading import Chunk, Origin, Reader
from popcnn.errors import InputError
from popcnn.vision.folders import image_names

_CHUNK_BYTES = 2**22  # of image files, so that large ones are few to a chunk
_LEAD = 8  # chunks that are listed for each one that is read


class _File(NamedTuple):
    path: str
    size: int
    changed: int


_Part = tuple[list[_File], range | None]  # a chunk's files, and its rows of an array


class Listing:
    """The chunks depend only on the files and the model, so a chunk's number is a place to resume.

    Files are listed ahead of their readers, but not all first, which would keep every other core
    waiting. So `chunks` and `inputs` count those found so far. `on_error` gets a message for each
    path that is missing or holds nothing.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        reader: Reader,
        on_error: Callable[[str], object],
        skipped_folder: Path | None = None,
    ) -> None:
        self.chunks = self.inputs = 0
        self._reader, self._on_error, self._skipped_folder = reader, on_error, skipped_folder
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        self._digest = hashlib.sha256()
        self._unlisted = self._cut(itertools.chain.from_iterable(map(self._expand, paths)))
        self._list_up_to(_LEAD)

    def __iter__(self) -> Iterator[Chunk]:
        return (chunk for chunk, _ in self._entries())

    def origins(self) -> Iterator[Origin]:
        return (origin for chunk in self for origin in chunk.origins())

    def paths(self) -> Iterator[Path]:
        return (Path(path) for chunk in self for path in chunk.paths)

    def digests(self) -> Iterator[str]:
        """For each chunk, that of the names, sizes and times of all files up to its end."""
        return (digest for _, digest in self._entries())

    def _entries(self) -> Iterator[tuple[Chunk, str]]:
        position = read = 0
        while read < self.chunks:
            self._spool.seek(position)
            entry = pickle.load(self._spool)
            position, read = self._spool.tell(), read + 1
            self._list_up_to(_LEAD * read)
            yield entry

    def _list_up_to(self, count: int) -> None:
        self._spool.seek(0, os.SEEK_END)
        for files, rows in itertools.islice(self._unlisted, max(count - self.chunks, 0)):
            paths, sizes, times = zip(*files, strict=True)
            chunk = Chunk(paths, rows)
            self._digest.update(ascii((paths, sizes, times, rows)).encode())
            pickle.dump((chunk, self._digest.hexdigest()), self._spool)
            self.chunks += 1
            self.inputs += chunk.size

    def _cut(self, files: Iterable[_File]) -> Iterator[_Part]:
        for is_array, group in itertools.groupby(files, _is_array):
            yield from (self._cut_arrays if is_array else self._cut_images)(group)

    def _expand(self, path: Path) -> Iterator[_File]:
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for some names)
            self._on_error(f"there is no file or folder {path}")
        elif not path.is_dir():
            yield _file(str(path))
        else:
            name = None
            for name in image_names(path, lambda e: self._on_error(str(e)), self._skipped_folder):
                yield _file(name)
            if name is None:
                self._on_error(f"there are no images in {path}")

    def _cut_images(self, files: Iterable[_File]) -> Iterator[_Part]:
        most, size = self._reader.largest_batch, 0
        waiting: list[_File] = []
        for file in files:
            if len(waiting) == most or size >= _CHUNK_BYTES:
                yield waiting, None
                waiting, size = [], 0
            waiting.append(file)
            size += file.size
        yield waiting, None

    def _cut_arrays(self, files: Iterable[_File]) -> Iterator[_Part]:
        most = self._reader.largest_batch
        for file in files:
            try:
                length = len(self._reader.open_array(file.path)[1])
            except InputError:
                length = 0  # reading its one chunk reports that, in its turn
            for start in range(0, max(length, 1), most):
                yield [file], range(start, min(start + most, length))


def _file(path: str) -> _File:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:  # reading it reports that
        return _File(path, 0, 0)
    return _File(path, status.st_size, status.st_mtime_ns)


def _is_array(file: _File) -> bool:
    return file.path[-4:].lower() == ".npy"
