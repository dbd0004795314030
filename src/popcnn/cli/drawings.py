"""The folder that `--draw` fills."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import PngImagePlugin

from popcnn import InputError
from popcnn.bulk.job import Done, Found
from popcnn.bulk.reading import Origin
from popcnn.bulk.result_file import Output, Progress, Request
from popcnn.disk_dict import DiskDict
from popcnn.files import reporting_failure, require_replaceable, write_atomically
from popcnn.vision.box_drawing import draw_boxes
from popcnn.vision.folders import find_images

_COMMENT = "Drawn by popcnn"  # in each drawing, to tell it from a user's own image


class Drawings(Output):
    """It mirrors the folder that holds all `inputs`. A JPEG stays one, and the rest become PNG."""

    def __init__(self, folder: Path, request: Request, inputs: Sequence[Path]) -> None:
        super().__init__(folder, folder / ".popcnn.progress", request)
        self._inputs = list(filter(os.path.exists, inputs))
        folders = [_parts(path if path.is_dir() else path.parent) for path in self._inputs]
        levels = map(set, zip(*folders, strict=False))
        self._depth = len(list(itertools.takewhile(lambda names: len(names) == 1, levels)))
        self._origins = DiskDict()  # by their drawings' names

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self._require_no_inputs()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder {self.path}: {error.strerror}") from None
        with super().opened():
            yield

    def begin(self) -> None:
        self._save()

    def finish(self) -> None:
        self.progress = replace(self.progress, replaces=None)  # --overwrite ends with its run
        super().finish()

    def _require_no_inputs(self) -> None:
        place = Path(os.path.realpath(self.path))
        is_searched = any(place.is_relative_to(path.resolve()) for path in self._inputs)
        for parent, paths in itertools.groupby(self._request.listing.paths(), lambda x: x.parent):
            folder = parent.resolve()
            if folder == place or (is_searched and folder.is_relative_to(place)):
                raise InputError(
                    f"{self.path} holds the input {next(paths)}. Give --draw another folder"
                )

    def _check(self) -> None:
        request, listing = self._request, self._request.listing
        first = self._path_of(next(listing.origins())).relative_to(self.path)
        run = request.run | {"the folder that holds the inputs": str(first)}
        earlier = self._read_note() if request.resume else None
        self.progress = earlier or Progress(run, "any file" if request.overwrite else None)
        require_replaceable(
            map(self._path_of, listing.origins()),
            request.inputs(),
            overwrite=bool(self.progress.replaces) if request.resume else request.overwrite,
            is_resumed=lambda path: bool(earlier) and _is_drawing(path),
        )
        self._require_same_run(run)
        chunks = itertools.islice(listing, self.progress.chunks)
        drawn = (self._path_of(origin) for chunk in chunks for origin in chunk.origins())
        if sum(map(Path.exists, drawn)) < self.progress.size:  # some were deleted since
            self.progress = Progress(run, self.progress.replaces)
        self.is_complete = self.progress.chunks == listing.chunks

    def _write(self, done: Done) -> int:
        for found in done.found:
            path = self._path_of(found.origin)
            with reporting_failure(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, _encoded(found, _is_jpeg(path)))
        return len(done.found)

    def _path_of(self, origin: Origin) -> Path:
        """Of inputs such as `a.bmp` and `a.png`, the first that is asked for gets the name."""
        source = Path(origin.path)
        folders = _parts(source.parent)[self._depth :]
        stem = source.stem + ("" if origin.row is None else f"-{origin.row}")
        suffix = source.suffix if _is_jpeg(source) else ".png"
        for number in itertools.count(1):
            name = Path(*folders, f"{stem}{f'-{number}' if number > 1 else ''}{suffix}")
            key = str(name).casefold()  # as some file systems compare names
            if (owner := self._origins.get(key)) is None:
                self._origins[key] = repr(origin)
            if owner in (None, repr(origin)):
                break
        return self.path / name


def holds_only_drawings(folder: Path) -> bool:
    """Such a folder is left out of a search. One with other images is an input like any other."""
    return all(map(_is_drawing, find_images(folder, lambda error: None)))


def _parts(folder: Path) -> tuple[str, ...]:
    """Of the absolute path. Links keep their names."""
    anchor, *rest = (folder.resolve() if ".." in folder.parts else folder.absolute()).parts
    return ("".join(filter(str.isalnum, anchor)), *rest)  # a drive's letter becomes a folder


def _is_jpeg(path: Path) -> bool:
    return path.suffix.lower() in (".jpg", ".jpeg")


def _encoded(found: Found, as_jpeg: bool) -> bytes:
    assert found.pixels is not None
    content, drawing = io.BytesIO(), draw_boxes(np.atleast_3d(found.pixels), found.detections)
    if as_jpeg:
        drawing.save(content, "JPEG", quality=92, subsampling=0, comment=_COMMENT)
    else:
        (text := PngImagePlugin.PngInfo()).add_text("Comment", _COMMENT)
        drawing.save(content, "PNG", pnginfo=text)
    return content.getvalue()


def _is_drawing(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _COMMENT.encode() in file.read(128)  # Pillow puts it after the first header
    except OSError:
        return False
