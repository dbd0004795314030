"""The outputs that only a detector has: COCO's results file, and a folder of drawings."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import PngImagePlugin

from popcnn.bulk.inputs import Origin
from popcnn.bulk.job import ChunkResult, ImageBoxes
from popcnn.bulk.outputs import Output, Progress, ResultFile, RunSettings
from popcnn.errors import InputError
from popcnn.files import DiskDict, reporting_failure, require_replaceable, write_atomically
from popcnn.vision.drawing import draw_boxes
from popcnn.vision.folders import find_images

_NEVER_LABELLED = {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}
_COCO_IDS = [number for number in range(1, 91) if number not in _NEVER_LABELLED]
# Lists of COCO's names differ in their spelling ("motorbike", "sofa"), but not in these.
_INVARIANT_NAMES = {
    1: "person",
    27: "backpack",
    31: "handbag",
    70: "toilet",
    84: "book",
    90: "toothbrush",
}
_COMMENT = "Drawn by popcnn"  # in each drawing, to tell it from a user's own image


class CocoResults(ResultFile):
    """The file that COCO's evaluation reads. It is JSON Lines until the end, and then one list."""

    def __init__(self, path: Path, settings: RunSettings, labels: Sequence[str] | None) -> None:
        super().__init__(path, settings, convert=_write_list)
        self._is_coco = _are_coco_labels(labels or ())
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


def _are_coco_labels(labels: Sequence[str]) -> bool:
    names = dict(zip(_COCO_IDS, map(str.lower, labels), strict=False))
    return len(labels) == len(_COCO_IDS) and _INVARIANT_NAMES.items() <= names.items()


def _image_id(origin: Origin) -> int | str:
    stem = Path(origin.path).stem
    if origin.row is not None:
        return f"{stem}[{origin.row}]"
    number = re.fullmatch(r"(?:COCO_\w+_)?([0-9]+)", stem)
    return int(number[1]) if number else stem


class Drawings(Output):
    """Mirrors the folder that holds all `inputs`. A JPEG stays one, and the rest become PNG."""

    def __init__(self, folder: Path, settings: RunSettings, inputs: Sequence[Path]) -> None:
        super().__init__(folder, folder / ".popcnn.progress", settings)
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
        self.save_progress()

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
        for found in result.boxes:
            path = self._path_of(found.origin)
            with reporting_failure(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, _encoded(found, _is_jpeg(path)))
        return len(result.boxes)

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


def _encoded(found: ImageBoxes, as_jpeg: bool) -> bytes:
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
