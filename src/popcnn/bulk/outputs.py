"""The outputs of a run, written so that it can be resumed after a kill.

About once a second, an output replaces its hidden progress file, which says how many chunks it
has. A file's rows are appended to `NAME.partial`; resuming cuts off the rows beyond that count.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import BinaryIO

from popcnn.bulk.inputs import Listing, Origin
from popcnn.bulk.job import ChunkResult, ImageBoxes
from popcnn.bulk.rows import Convert
from popcnn.errors import InputError
from popcnn.files import (
    DiskDict,
    reporting_failure,
    require_folder_for,
    require_replaceable,
    write_atomically,
)

_SECONDS_BETWEEN_SAVES = 1.0
_AGAIN = "start again with --overwrite"

# COCO numbers its 80 classes from 1 to 90, with gaps.
_COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
# Lists of COCO's names differ in their spelling ("motorbike", "sofa"), but not in these.
_COCO_NAMES = {
    1: "person",
    27: "backpack",
    31: "handbag",
    70: "toilet",
    84: "book",
    90: "toothbrush",
}


@dataclass(frozen=True)
class Progress:
    """What a progress file holds. A stamp is a file's size and time."""

    run: dict[str, str]  # all that decides the results
    replaces: str | None  # the stamp of what the user let this run overwrite
    result: str | None = None  # the stamp of the finished file
    chunks: int = 0
    size: int = 0  # a file's bytes, or a folder's files
    failures: int = 0
    files: str = ""  # the digest of those chunks' files


@dataclass(frozen=True)
class RunSettings:
    """What a run's outputs share."""

    run: dict[str, str]  # a digest or a value for each thing that must stay the same, by its name
    listing: Listing
    model_files: Callable[[], Iterable[Path]]
    resume: bool
    overwrite: bool
    warn: Callable[[str], object]

    def inputs(self) -> Iterator[Path]:
        yield from self.model_files()
        yield from self.listing.paths()


class Output(ABC):
    """Within `opened`, a run calls `begin`, then `add` for each chunk, then `finish`.

    Each has its own progress file, so after a kill one may be a few chunks ahead of another.
    """

    progress: Progress
    is_complete = False

    def __init__(self, path: Path, progress_file: Path, settings: RunSettings) -> None:
        self.path, self._progress_file, self.settings = path, progress_file, settings
        self._saved_at = time.monotonic()
        self.unfinished_size = 0  # that a video has added so far. Resuming starts it again

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Locks it, and refuses what it may not replace or resume. It changes nothing yet."""
        import filelock

        require_folder_for(self._progress_file)
        name = self._progress_file.with_suffix(".lock")
        lock = filelock.FileLock(name, blocking=False)  # which forked workers do not inherit
        with reporting_failure(self.path):
            try:
                lock.acquire()
            except filelock.Timeout:
                raise InputError(
                    f"another run is writing {self.path}. Wait, or name another"
                ) from None
        try:
            self.check()
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows keeps an open file
                name.unlink()
            lock.release()

    def begin(self) -> None:
        """Called once no output has refused."""
        self.save_progress()

    def add(self, result: ChunkResult, digest: str) -> None:
        """Takes the next chunk, or the next part of a video."""
        size, progress = self.write(result) + self.unfinished_size, self.progress
        self.unfinished_size = size if result.frames else 0
        if result.frames:
            return
        self.progress = replace(
            progress,
            chunks=progress.chunks + 1,
            size=progress.size + size,
            failures=progress.failures + len(result.failures),
            files=digest,
        )
        if time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES:
            self.save_progress()

    def finish(self) -> None:
        self.save_progress()

    @abstractmethod
    def check(self) -> None:
        """Sets `progress` and `is_complete`, or refuses the run."""

    @abstractmethod
    def write(self, result: ChunkResult) -> int:
        """Gives the size that it added."""

    def save_progress(self) -> None:
        with reporting_failure(self.path):
            write_atomically(self._progress_file, json.dumps(asdict(self.progress)).encode())
        self._saved_at = time.monotonic()

    def read_progress(self) -> Progress | None:
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            saved = Progress(**json.loads(self._progress_file.read_bytes()))
            counts = (saved.chunks, saved.size, saved.failures)
            if isinstance(saved.run, dict) and all(isinstance(n, int) and n >= 0 for n in counts):
                return saved
        return None

    def require_same_run(self, run: dict[str, str]) -> None:
        """Of the input files, only those that have results must be the same."""
        progress, digests = self.progress, self.settings.listing.digests()
        changed = [name for name in run if progress.run.get(name) != run[name]]
        finished = digests if self.is_complete else itertools.islice(digests, progress.chunks)
        if "".join(collections.deque(finished, maxlen=1)) != progress.files:
            changed.append("the files' names, sizes or times")
        if changed:
            raise InputError(
                f"cannot resume {self.path}: since it was begun, {' and '.join(changed)} changed. "
                f"Run it as it was, or {_AGAIN}"
            )


class ResultFile(Output):
    """A file of rows, which appears whole or not at all."""

    def __init__(
        self, path: Path, settings: RunSettings, header: str = "", convert: Convert | None = None
    ) -> None:
        super().__init__(path, path.with_name(f".{path.name}.progress"), settings)
        self._partial = path.with_name(f"{path.name}.partial")
        self._whole = self._progress_file.with_suffix(".whole") if convert else self._partial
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
                        self._partial.unlink(missing_ok=True)

    def begin(self) -> None:
        with reporting_failure(self.path):
            if self.is_complete or not self.progress.chunks:
                self._partial.unlink(missing_ok=True)
            if not self.is_complete:
                self.save_progress()
                self._rows = self._partial.open("ab", buffering=0)
                self._rows.truncate(self.progress.size)

    def finish(self) -> None:
        self.save_progress()
        with reporting_failure(self.path):
            if self._rows:
                self._rows.close()  # Windows renames no open file
                self._rows = None
            if self._convert:
                self._write_whole(self._convert)
            # Another program may have written it since the run began.
            require_replaceable([self.path], (), False, self._is_own)
            # A rename keeps the stamp, so the progress shows afterwards that it took place.
            self.progress = replace(self.progress, result=_stamp(self._whole))
            self.save_progress()
            self._whole.replace(self.path)
            self._partial.unlink(missing_ok=True)

    def check(self) -> None:
        settings, path, partial = self.settings, self.path, self._partial
        found, has_partial = _stamp(path), partial.exists()
        size = partial.stat().st_size if has_partial else 0
        earlier = self.read_progress() if settings.resume and (has_partial or found) else None
        if size and not (earlier or settings.overwrite):
            lost = f"Its {self._progress_file.name} is lost, so"
            remedy = lost if settings.resume else "Give --resume, or"
            raise InputError(f"{partial} holds an unfinished run. {remedy} {_AGAIN}")
        self.progress = earlier or Progress(settings.run, found if settings.overwrite else None)
        files = [path, partial, self._whole, self._progress_file]
        require_replaceable(files, settings.inputs(), settings.overwrite, self._is_own)
        if path.is_symlink():
            raise InputError(f"cannot write {path}: it is not a plain file. Name another")
        self.is_complete = found is not None and found == self.progress.result
        self.require_same_run(settings.run)
        if size < self.progress.size and not self.is_complete:
            raise InputError(f"cannot resume {path}: {partial} has lost rows, so {_AGAIN}")

    def _is_own(self, path: Path) -> bool:
        stamps = (self.progress.replaces, self.progress.result)
        return path != self.path or _stamp(path) in stamps

    def text_of(self, result: ChunkResult) -> str:
        is_begun = self.progress.chunks or self.unfinished_size
        return result.text if is_begun else self._header + result.text

    def write(self, result: ChunkResult) -> int:
        assert self._rows
        content = self.text_of(result).encode(errors="backslashreplace")
        with reporting_failure(self.path):
            rest = memoryview(content)
            while rest:
                rest = rest[self._rows.write(rest) :]
        return len(content)

    def _write_whole(self, convert: Convert) -> None:
        try:
            with self._partial.open("rb") as rows, self._whole.open("wb") as file:
                convert(rows, file)
                file.flush()
                os.fsync(file.fileno())
        except BaseException:
            self._whole.unlink(missing_ok=True)
            raise

    def save_progress(self) -> None:
        if self._rows:
            with reporting_failure(self.path):
                os.fsync(self._rows.fileno())
        super().save_progress()


def _stamp(path: Path) -> str | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return f"{status.st_size} bytes at {status.st_mtime_ns}"


class CocoResults(ResultFile):
    """The file that COCO's evaluation reads. It is JSON Lines until the end, and then one list."""

    def __init__(self, path: Path, settings: RunSettings, labels: Sequence[str]) -> None:
        super().__init__(path, settings, convert=_write_list)
        names = dict(zip(_COCO_IDS, map(str.lower, labels), strict=False))
        self._is_coco = len(labels) == len(_COCO_IDS) and _COCO_NAMES.items() <= names.items()
        self._owners = DiskDict()  # for each id, the first image whose name gives it

    def begin(self) -> None:
        super().begin()
        if not self._is_coco:
            self.settings.warn(
                f"the labels are not COCO's 80, so the category ids in {self.path} count from 0. "
                f"For COCO's own, give --labels coco.names"
            )
        for origin in self.settings.listing.origins():
            if not self._owners.get(image_id := str(_image_id(origin))):
                self._owners[image_id] = str(origin)

    def text_of(self, result: ChunkResult) -> str:
        entries = (entry for found in result.boxes for entry in self._entries(found))
        return "".join(f"{json.dumps(entry)}\n" for entry in entries)

    def _entries(self, found: ImageBoxes) -> Iterator[dict[str, object]]:
        """Boxes are clipped to the image, as in Darknet's own results."""
        image_id, (height, width) = _image_id(found.origin), found.extent
        if self._owners.get(str(image_id)) != str(found.origin):
            image_id = str(found.origin)
        boxes = found.detections.boxes.clip(0, [width, height, width, height]).tolist()
        for (x0, y0, x1, y1), (_, score, class_id, _) in zip(boxes, found.detections, strict=True):
            yield {
                "image_id": image_id,
                "category_id": _COCO_IDS[class_id] if self._is_coco else class_id,
                "bbox": [round(value, 2) for value in (x0, y0, x1 - x0, y1 - y0)],
                "score": round(score, 6),
            }


def _write_list(lines: BinaryIO, target: BinaryIO) -> None:
    target.write(b"[\n")
    for number, line in enumerate(lines):
        target.write((b",\n" if number else b"") + line.rstrip())
    target.write(b"\n]\n")


def _image_id(origin: Origin) -> int | str:
    stem = Path(origin.path).stem
    if origin.row is not None:
        return f"{stem}[{origin.row}]"
    number = re.fullmatch(r"(?:COCO_\w+_)?([0-9]+)", stem)
    return int(number[1]) if number else stem
