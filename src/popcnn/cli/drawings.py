"""The folder that `--draw` fills."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from popcnn import InputError
from popcnn.bulk.reading import Origin
from popcnn.files import write_atomically
from popcnn.graph.tensor import Array
from popcnn.vision import Detections
from popcnn.vision.box_drawing import draw_boxes
from popcnn.writing import reporting_failure


class Drawings:
    """Each is named after its picture. A JPEG stays one, and the rest become PNG."""

    def __init__(self, folder: Path, inputs: Iterable[Path]) -> None:
        self._folder = folder
        self._names: set[str] = set()
        place = folder.resolve()
        for path in inputs:
            if place in (path.parent.resolve(), path.resolve().parent):
                raise InputError(
                    f"{path} is in {folder}, where a drawing could replace it. "
                    f"Give --draw another folder"
                )
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None

    def add(self, origin: Origin, pixels: Array, detections: Detections) -> None:
        suffix = Path(origin.path).suffix
        is_jpeg = suffix.lower() in (".jpg", ".jpeg")
        path = self._folder / self._new_name(origin, suffix if is_jpeg else ".png")
        content, drawing = io.BytesIO(), draw_boxes(np.atleast_3d(pixels), detections)
        if is_jpeg:
            drawing.save(content, "JPEG", quality=92, subsampling=0)
        else:
            drawing.save(content, "PNG")
        with reporting_failure(path):
            write_atomically(path, content.getvalue())

    def _new_name(self, origin: Origin, suffix: str) -> str:
        stem = Path(origin.path).stem + ("" if origin.row is None else f"-{origin.row}")
        names = (f"{stem}{f'-{n}' if n > 1 else ''}{suffix}" for n in itertools.count(1))
        name = next(name for name in names if name.casefold() not in self._names)
        self._names.add(name.casefold())
        return name
