"""The outputs of a run, which can be continued after a kill.

About once a second, an output's hidden note is replaced by one that says how many chunks it has.
A file's rows are appended to `NAME.partial`, and resuming cuts off those that lie beyond the note.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import BinaryIO

from popcnn.bulk.job import Done
from popcnn.bulk.listing import Listing
from popcnn.errors import InputError
from popcnn.files import (
    reporting_failure,
    require_folder_for,
    require_replaceable,
    write_atomically,
)

_SECONDS_BETWEEN_NOTES = 1.0
_AGAIN = "start again with --overwrite"

Convert = Callable[[BinaryIO, BinaryIO], object]


@dataclass(frozen=True)
class Progress:
    run: dict[str, str]  # all that decides the results
    replaces: str | None  # the stamp of what the user let this run overwrite
    result: str | None = None  # that of the finished file
    chunks: int = 0
    size: int = 0  # a file's bytes, or a folder's files
    failures: int = 0
    files: str = ""  # the digest of those chunks' files


@dataclass(frozen=True)
class Request:
    """What a run's outputs share."""

    run: dict[str, str]  # a digest or a value for each thing that must stay the same, by its name
    listing: Listing
    model_files: Callable[[], Iterable[Path]]
    resume: bool
    overwrite: bool

    def inputs(self) -> Iterator[Path]:
        yield from self.model_files()
        yield from self.listing.paths()


class Output(ABC):
    """Each has its own note, so after a kill one may be a few chunks ahead of another."""

    progress: Progress
    is_complete = False

    def __init__(self, path: Path, note: Path, request: Request) -> None:
        self.path, self._note, self._request = path, note, request
        self._noted_at = time.monotonic()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Locks it, and refuses what it may not replace or resume. It changes nothing yet."""
        import filelock

        require_folder_for(self._note)
        name = self._note.with_suffix(".lock")
        lock = filelock.FileLock(name, blocking=False)  # which forked workers do not inherit
        with reporting_failure(self.path):
            try:
                lock.acquire()
            except filelock.Timeout:
                raise InputError(
                    f"another run is writing {self.path}. Wait, or name another"
                ) from None
        try:
            self._check()
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows keeps an open file
                name.unlink()
            lock.release()

    @abstractmethod
    def begin(self) -> None:
        """Called once no output has refused."""

    def add(self, done: Done, digest: str) -> None:
        """Takes the next chunk."""
        size, progress = self._write(done), self.progress
        self.progress = replace(
            progress,
            chunks=progress.chunks + 1,
            size=progress.size + size,
            failures=progress.failures + len(done.failures),
            files=digest,
        )
        if time.monotonic() - self._noted_at >= _SECONDS_BETWEEN_NOTES:
            self._save()

    def finish(self) -> None:
        self._save()

    @abstractmethod
    def _check(self) -> None:
        """Sets `progress` and `is_complete`."""

    @abstractmethod
    def _write(self, done: Done) -> int:
        """Gives the size that it added."""

    def _save(self) -> None:
        with reporting_failure(self.path):
            write_atomically(self._note, json.dumps(asdict(self.progress)).encode())
        self._noted_at = time.monotonic()

    def _read_note(self) -> Progress | None:
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            note = Progress(**json.loads(self._note.read_bytes()))
            counts = (note.chunks, note.size, note.failures)
            if isinstance(note.run, dict) and all(isinstance(n, int) and n >= 0 for n in counts):
                return note
        return None

    def _require_same_run(self, run: dict[str, str]) -> None:
        """Only the files that were answered must be the same."""
        progress, digests = self.progress, self._request.listing.digests()
        changed = [name for name in run if progress.run.get(name) != run[name]]
        answered = digests if self.is_complete else itertools.islice(digests, progress.chunks)
        if "".join(collections.deque(answered, maxlen=1)) != progress.files:
            changed.append("the files' names, sizes or times")
        if changed:
            raise InputError(
                f"cannot resume {self.path}: since it was begun, {' and '.join(changed)} changed. "
                f"Run it as it was, or {_AGAIN}"
            )


class ResultFile(Output):
    """It appears whole or not at all. `convert` makes it from the rows, if it is not just those."""

    def __init__(
        self, path: Path, request: Request, header: str = "", convert: Convert | None = None
    ) -> None:
        super().__init__(path, path.with_name(f".{path.name}.progress"), request)
        self._draft = path.with_name(f"{path.name}.partial")
        self._whole = self._note.with_suffix(".whole") if convert else self._draft
        self._header, self._convert = header, convert
        self._rows: BinaryIO | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        require_folder_for(self.path)
        with super().opened():
            try:
                yield
            finally:
                if self._rows:
                    self._rows.close()
                    if not self.progress.chunks:
                        self._draft.unlink(missing_ok=True)

    def begin(self) -> None:
        with reporting_failure(self.path):
            if self.is_complete or not self.progress.chunks:
                self._draft.unlink(missing_ok=True)
            if not self.is_complete:
                self._save()
                self._rows = self._draft.open("ab", buffering=0)
                self._rows.truncate(self.progress.size)

    def finish(self) -> None:
        self._save()
        with reporting_failure(self.path):
            if self._rows:
                self._rows.close()  # Windows renames no open file
                self._rows = None
            if self._convert:
                self._write_whole(self._convert)
            # Another program may have written it since the run began.
            require_replaceable([self.path], (), False, self._is_own)
            # A rename keeps the stamp, so the note can tell afterwards that it took place.
            self.progress = replace(self.progress, result=_stamp(self._whole))
            self._save()
            self._whole.replace(self.path)
            self._draft.unlink(missing_ok=True)

    def _check(self) -> None:
        request, path, draft = self._request, self.path, self._draft
        found, has_draft = _stamp(path), draft.exists()
        size = draft.stat().st_size if has_draft else 0
        earlier = self._read_note() if request.resume and (has_draft or found) else None
        if size and not (earlier or request.overwrite):
            lost = f"Its {self._note.name} is lost, so"
            remedy = lost if request.resume else "Give --resume, or"
            raise InputError(f"{draft} holds an unfinished run. {remedy} {_AGAIN}")
        self.progress = earlier or Progress(request.run, found if request.overwrite else None)
        files = [path, draft, self._whole, self._note]
        require_replaceable(files, request.inputs(), request.overwrite, self._is_own)
        if path.is_symlink():
            raise InputError(f"cannot write {path}: it is not a plain file. Name another")
        self.is_complete = found is not None and found == self.progress.result
        self._require_same_run(request.run)
        if size < self.progress.size and not self.is_complete:
            raise InputError(f"cannot resume {path}: {draft} has lost rows, so {_AGAIN}")

    def _is_own(self, path: Path) -> bool:
        stamps = (self.progress.replaces, self.progress.result)
        return path != self.path or _stamp(path) in stamps

    def _text(self, done: Done) -> str:
        return done.text if self.progress.chunks else self._header + done.text

    def _write(self, done: Done) -> int:
        assert self._rows
        content = self._text(done).encode(errors="backslashreplace")
        with reporting_failure(self.path):
            rest = memoryview(content)
            while rest:
                rest = rest[self._rows.write(rest) :]
        return len(content)

    def _write_whole(self, convert: Convert) -> None:
        try:
            with self._draft.open("rb") as rows, self._whole.open("wb") as file:
                convert(rows, file)
                file.flush()
                os.fsync(file.fileno())
        except BaseException:
            self._whole.unlink(missing_ok=True)
            raise

    def _save(self) -> None:
        if self._rows:
            with reporting_failure(self.path):
                os.fsync(self._rows.fileno())
        super()._save()


def _stamp(path: Path) -> str | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return f"{status.st_size} bytes at {status.st_mtime_ns}"
