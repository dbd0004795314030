"""`popcnn run --draw`: a folder of the images, each with its boxes drawn."""

from __future__ import annotations

import colorsys
import contextlib
import io
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from popcnn.bulk.inputs import Origin
from popcnn.bulk.job import ChunkResult, ImageBoxes
from popcnn.bulk.outputs import Output, Progress, RunSettings
from popcnn.bulk.rows import class_name
from popcnn.errors import InputError
from popcnn.files import DiskDict, reporting_failure, require_replaceable, write_atomically
from popcnn.graph.tensor import Array
from popcnn.tables import printable
from popcnn.vision import Detection
from popcnn.vision.folders import find_images
from popcnn.vision.images import pillow_image

Rectangle = tuple[int, int, int, int]

_HUE_STEP = 0.618034  # the golden ratio, so that neighbouring classes never look alike
_LONGEST_NAME = 40
_COMMENT = "Drawn by popcnn"  # in each drawing, to tell it from a user's own image


class Drawings(Output):
    """Mirrors the folder that holds all `inputs`. A JPEG stays one, and the rest become PNG."""

    def __init__(self, folder: Path, settings: RunSettings, inputs: Sequence[Path]) -> None:
        super().__init__(folder, folder / ".popcnn.progress", settings)
        self._inputs = list(filter(os.path.exists, inputs))
        folders = [_parts(path if path.is_dir() else path.parent) for path in self._inputs]
        levels = map(set, zip(*folders, strict=False))
        self._depth = len(list(itertools.takewhile(lambda names: len(names) == 1, levels)))
        self._origins = DiskDict()  # from each drawing's name to its input

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self._require_no_inputs()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder {self.path}: {error.strerror}") from None
        with super().opened():
            yield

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
        """Inputs such as `a.bmp` and `a.png` would share a name, so later ones get a number."""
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
    return all(map(_is_drawing, find_images(folder)))


def _parts(folder: Path) -> tuple[str, ...]:
    """The names along the absolute path. Links are not resolved, unless it has `..`."""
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


def draw_boxes(pixels: Array, detections: Sequence[Detection]) -> Image.Image:
    """Lines and letters grow with the image. Better boxes get the better places for captions."""
    image = pillow_image(pixels).convert("RGB")
    side = (image.width + image.height) / 2
    line, font = max(round(side / 280), 1), ImageFont.load_default(max(round(side / 42), 10))
    pen, (_, _, _, letter_height) = ImageDraw.Draw(image), font.getbbox("Ag")
    last = (image.width - 1, image.height - 1)

    outlines = [_inside(detection.box, last) for detection in detections]
    captions, tags = [], np.empty((0, 4), int)
    for detection, outline in zip(detections, outlines, strict=True):
        name = printable(class_name(detection.class_id, detection.label))
        text = f"{name[:_LONGEST_NAME]} {detection.score:.2f}"
        size = (round(font.getlength(text)) + 4 * line, round(letter_height) + line)
        tags = np.vstack([tags, _free_place(outline, size, last, tags)])
        captions.append(text)

    colours = [_colour(detection.class_id) for detection in detections]
    for outline, colour in zip(outlines[::-1], colours[::-1], strict=True):
        pen.rectangle(outline, outline=colour, width=line)
    for tag, text, colour in reversed([*zip(tags.tolist(), captions, colours, strict=True)]):
        pen.rectangle(tag, fill=colour)
        pen.text((tag[0] + 2 * line, tag[1]), text, "black", font)
    return image


def _inside(box: Sequence[float], last: tuple[int, int]) -> Rectangle:
    x0, y0, x1, y1 = (round(min(max(at, 0), end)) for at, end in zip(box, last * 2, strict=True))
    return min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)


def _free_place(
    outline: Rectangle, size: tuple[int, int], last: tuple[int, int], taken: Array
) -> Array:
    """Of the places at the box's corners, the first that covers least of the earlier captions."""
    (x0, y0, x1, y1), (width, height) = outline, size
    tops = (y0 - height, y0, y1, y1 - height)
    starts = np.array([(left, top) for left in (x0, x1 - width) for top in tops])
    starts = np.maximum(np.minimum(starts, np.subtract(last, size)), 0)
    places = np.hstack([starts, starts + size])[:, None]
    sides = np.minimum(places[..., 2:], taken[:, 2:]) - np.maximum(places[..., :2], taken[:, :2])
    return np.asarray(places[sides.clip(0).prod(axis=2).sum(axis=1).argmin(), 0])


def _colour(class_id: int) -> tuple[int, ...]:
    """Light enough for black letters."""
    shares = colorsys.hls_to_rgb((0.14 + class_id * _HUE_STEP) % 1, 0.7, 1.0)
    return tuple(round(255 * share) for share in shares)
