"""The output of a run, which appears whole or not at all, and can be continued after a kill.

Rows are appended to `NAME.partial`. About once a second, they are synced, and `.NAME.progress` is
replaced by a note of how many chunks and bytes there are. Resuming cuts off what lies beyond it.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import BinaryIO

from popcnn.errors import InputError
from popcnn.files import write_atomically
from popcnn.writing import reporting_failure

_SECONDS_BETWEEN_NOTES = 1.0
_AGAIN = "start again with --overwrite"

Convert = Callable[[BinaryIO, BinaryIO], object]


@dataclass(frozen=True)
class Progress:
    run: dict[str, str]  # all that decides the rows
    replaces: str | None  # the stamp of a file that the user let this run overwrite
    result: str | None = None  # that of the finished file
    chunks: int = 0
    size: int = 0
    failures: int = 0
    files: str = ""  # the digest of those chunks' files


@contextlib.contextmanager
def open_result_file(path: Path, resume: bool, overwrite: bool) -> Iterator[ResultFile]:
    """Locks it, and refuses at once to replace what it may not."""
    import fcntl  # which only --output needs, and Windows lacks

    if path.is_symlink() or (path.exists() and not path.is_file()):
        raise InputError(f"cannot write {path}: it is not a plain file. Name another")
    draft = path.with_name(f"{path.name}.partial")
    with reporting_failure(path):
        rows = draft.open("a+b", buffering=0)
    with rows:
        try:
            fcntl.lockf(rows, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, no worker inherits it
        except (BlockingIOError, PermissionError):
            raise InputError(f"another run is writing {path}. Wait, or name another") from None
        try:
            yield ResultFile(path, draft, rows, resume, overwrite)
        finally:
            if not os.fstat(rows.fileno()).st_size:
                draft.unlink(missing_ok=True)


class ResultFile:
    progress: Progress

    def __init__(
        self, path: Path, draft: Path, rows: BinaryIO, resume: bool, overwrite: bool
    ) -> None:
        self.path, self._draft, self._rows = path, draft, rows
        self._note = path.with_name(f".{path.name}.progress")
        self._noted_at = time.monotonic()
        is_begun, self._found = draft.stat().st_size > 0, _stamp(path)
        self._earlier = self._read_note() if resume and (is_begun or self._found) else None
        if self._earlier:
            self._require_replaceable(self._earlier)
        elif is_begun and not overwrite:
            remedy = f"Its {self._note.name} is lost, so" if resume else "Give --resume, or"
            raise InputError(f"{draft} holds an unfinished run. {remedy} {_AGAIN}")
        elif self._found and not overwrite:
            raise self._exists()

    @property
    def is_complete(self) -> bool:
        return self._found is not None and self._found == self.progress.result

    def begin(self, run: dict[str, str], digests: Iterator[str]) -> None:
        """`run` has a digest or a value for each thing that must stay the same, by its name.

        `digests` are those of the files, up to each chunk. Only the answered ones must be the same.
        """
        self.progress = progress = self._earlier or Progress(run, self._found)
        changed = [name for name in run if progress.run.get(name) != run[name]]
        answered = digests if self.is_complete else itertools.islice(digests, progress.chunks)
        if "".join(collections.deque(answered, maxlen=1)) != progress.files:
            changed.append("the files' names, sizes or times")
        if changed:
            raise InputError(
                f"cannot resume {self.path}: since it was begun, {' and '.join(changed)} changed. "
                f"Run it as it was, or {_AGAIN}"
            )
        size = 0 if self.is_complete else progress.size
        if self._draft.stat().st_size < size:
            raise InputError(f"cannot resume {self.path}: {self._draft} has lost rows, so {_AGAIN}")
        with reporting_failure(self.path):
            self._rows.truncate(size)
            if not self._earlier:
                self._save()

    def add(self, text: str, failures: int, digest: str) -> None:
        """The rows of the next chunk."""
        content, progress = text.encode(errors="backslashreplace"), self.progress
        with reporting_failure(self.path):
            rest = memoryview(content)
            while rest:
                rest = rest[self._rows.write(rest) :]
            self.progress = replace(
                progress,
                chunks=progress.chunks + 1,
                size=progress.size + len(content),
                failures=progress.failures + failures,
                files=digest,
            )
            if time.monotonic() - self._noted_at >= _SECONDS_BETWEEN_NOTES:
                self._save()

    def finish(self, convert: Convert | None = None) -> None:
        whole = self._note.with_suffix(".whole") if convert else self._draft
        with reporting_failure(self.path):
            self._save()
            if convert:
                self._convert(convert, whole)
            self._require_replaceable(self.progress)
            # A rename keeps the stamp, so the note can tell afterwards that it took place.
            self.progress = replace(self.progress, result=_stamp(whole))
            self._save()
            whole.replace(self.path)
            if convert:
                self._draft.unlink()

    def _convert(self, convert: Convert, whole: Path) -> None:
        self._rows.seek(0)
        try:
            # Closing a second descriptor of the draft would unlock it.
            with open(self._rows.fileno(), "rb", closefd=False) as rows, whole.open("wb") as file:
                convert(rows, file)
                file.flush()
                os.fsync(file.fileno())
        except BaseException:
            whole.unlink(missing_ok=True)
            raise

    def _save(self) -> None:
        os.fsync(self._rows.fileno())
        write_atomically(self._note, json.dumps(asdict(self.progress)).encode())
        self._noted_at = time.monotonic()

    def _read_note(self) -> Progress | None:
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            note = Progress(**json.loads(self._note.read_bytes()))
            counts = (note.chunks, note.size, note.failures)
            if isinstance(note.run, dict) and all(isinstance(n, int) and n >= 0 for n in counts):
                return note
        return None

    def _require_replaceable(self, progress: Progress) -> None:
        if _stamp(self.path) not in (None, progress.replaces, progress.result):
            raise self._exists()

    def _exists(self) -> InputError:
        return InputError(f"{self.path} exists already. Move it, or {_AGAIN}")


def _stamp(path: Path) -> str | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return f"{status.st_size} bytes at {status.st_mtime_ns}"
