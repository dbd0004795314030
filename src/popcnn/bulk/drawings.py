"""`popcnn run --draw`: the images and videos, each with its boxes drawn."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from PIL import PngImagePlugin

from popcnn.bulk.inputs import Origin
from popcnn.bulk.job import ChunkResult, ImageBoxes
from popcnn.bulk.outputs import Output, Progress, RunSettings
from popcnn.bulk.rows import Record
from popcnn.errors import InputError
from popcnn.files import DiskDict, reporting_failure, require_replaceable, write_atomically
from popcnn.vision import Detection, draw_boxes
from popcnn.vision.folders import find_images
from popcnn.vision.videos import COMMENT, Frame, VideoWriter, is_video


class Drawings(Output):
    """Mirrors the folder that holds all `inputs`, as JPEG for JPEG, MP4 for video, or else PNG."""

    def __init__(self, folder: Path, settings: RunSettings, inputs: Sequence[Path]) -> None:
        super().__init__(folder, folder / ".popcnn.progress", settings)
        self._inputs = list(filter(os.path.exists, inputs))
        folders = [_parts(path if path.is_dir() else path.parent) for path in self._inputs]
        levels = map(set, zip(*folders, strict=False))
        self._depth = len(list(itertools.takewhile(lambda names: len(names) == 1, levels)))
        self._origins = DiskDict()  # from each drawing's name to its input
        self._video: VideoWriter | None = None
        self._open_video = contextlib.ExitStack()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self._make_folder()
        with super().opened(), self._open_video:
            yield

    def _make_folder(self) -> None:
        self._require_no_inputs()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder {self.path}: {error.strerror}") from None

    def finish(self) -> None:
        self.progress = replace(self.progress, replaces=None)  # --overwrite ends with its run
        super().finish()

    def _require_no_inputs(self) -> None:
        place = Path(os.path.realpath(self.path))
        is_searched = any(place.is_relative_to(path.resolve()) for path in self._inputs)
        for parent, paths in itertools.groupby(self.settings.listing.paths(), lambda x: x.parent):
            folder = parent.resolve()
            if folder == place or (is_searched and folder.is_relative_to(place)):
                raise InputError(
                    f"{self.path} holds the input {next(paths)}. Give --draw another folder"
                )

    def check(self) -> None:
        settings, listing = self.settings, self.settings.listing
        first = self._path_of(next(listing.origins())).relative_to(self.path)
        run = settings.run | {"the folder that holds the inputs": str(first)}
        earlier = self.read_progress() if settings.resume else None
        self.progress = earlier or Progress(run, "any file" if settings.overwrite else None)
        require_replaceable(
            map(self._path_of, listing.origins()),
            settings.inputs(),
            overwrite=bool(self.progress.replaces) if settings.resume else settings.overwrite,
            is_resumed=lambda path: bool(earlier) and _is_drawing(path),
        )
        self.require_same_run(run)
        chunks = itertools.islice(listing, self.progress.chunks)
        drawn = (self._path_of(origin) for chunk in chunks for origin in chunk.origins())
        if sum(map(Path.exists, drawn)) < self.progress.size:  # some were deleted since
            self.progress = Progress(run, self.progress.replaces)
        self.is_complete = self.progress.chunks == listing.chunks

    def write(self, result: ChunkResult) -> int:
        if result.frames:
            self._write_frames(result)
            return 0
        if self._video:  # it has ended
            self._video = None
            self._open_video.close()
            return 1
        for found in result.boxes:
            path = self._path_of(found.origin)
            with reporting_failure(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, _encoded(found, _is_jpeg(path)))
        return len(result.boxes)

    def _write_frames(self, result: ChunkResult) -> None:
        if not self._video:
            path = self._path_of(Origin(result.video))
            with reporting_failure(path):
                path.parent.mkdir(parents=True, exist_ok=True)
            self._video = self._open_video.enter_context(VideoWriter(path))
        found = [x.detections for x in result.boxes] or map(
            _caption, result.frames, result.best_records
        )
        for frame, detections in zip(result.frames, found, strict=True):
            self._video.write(draw_boxes(frame.pixels, detections), frame.time)

    def _path_of(self, origin: Origin) -> Path:
        """Inputs such as `a.bmp` and `a.png` would share a name, so later ones get a number."""
        source = Path(origin.path)
        folders = _parts(source.parent)[self._depth :]
        stem = source.stem + ("" if origin.row is None else f"-{origin.row}")
        suffix = source.suffix if _is_jpeg(source) else ".mp4" if is_video(source) else ".png"
        for number in itertools.count(1):
            name = Path(*folders, f"{stem}{f'-{number}' if number > 1 else ''}{suffix}")
            key = str(name).casefold()  # as some file systems compare names
            if (owner := self._origins.get(key)) is None:
                self._origins[key] = repr(origin)
            if owner in (None, repr(origin)):
                break
        return self.path / name


class DrawnVideo(Drawings):
    """`--draw FILE.mp4`, for one video."""

    def __init__(self, path: Path, settings: RunSettings) -> None:
        super().__init__(path, settings, ())
        self._progress_file = path.with_name(f".{path.name}.progress")

    def _make_folder(self) -> None:
        """As for any output file, its folder must exist."""

    def _path_of(self, origin: Origin) -> Path:
        return self.path


def _caption(frame: Frame, best: Record) -> list[Detection]:
    """A classifier's best class, as a box around the whole frame."""
    box = (0, 0, frame.pixels.shape[1], frame.pixels.shape[0])
    return [Detection(box, best["score"], best["class_id"], best["label"])] if best else []


def holds_only_drawings(folder: Path) -> bool:
    """Such a folder is left out of a search. One with other images is an input like any other."""
    return all(map(_is_drawing, find_images(folder)))


def _parts(folder: Path) -> tuple[str, ...]:
    """The names along the absolute path. Links are not resolved, unless it has `..`."""
    anchor, *rest = (folder.resolve() if ".." in folder.parts else folder.absolute()).parts
    return ("".join(filter(str.isalnum, anchor)), *rest)  # a drive's letter becomes a folder


def _is_jpeg(path: Path) -> bool:
    return path.suffix.lower() in (".jpg", ".jpeg")


def _encoded(found: ImageBoxes, as_jpeg: bool) -> bytes:
    assert found.pixels is not None
    content, drawing = io.BytesIO(), draw_boxes(found.pixels, found.detections)
    if as_jpeg:
        drawing.save(content, "JPEG", quality=92, subsampling=0, comment=COMMENT)
    else:
        (text := PngImagePlugin.PngInfo()).add_text("Comment", COMMENT)
        drawing.save(content, "PNG", pnginfo=text)
    return content.getvalue()


def _is_drawing(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            if is_video(path):  # FFmpeg puts it last, and Pillow after the first header
                file.seek(-128, os.SEEK_END)
            return COMMENT.encode() in file.read(128)
    except OSError:
        return False
