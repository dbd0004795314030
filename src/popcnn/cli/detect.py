"""`popcnn run` for a detector."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from popcnn import InputError, Model
from popcnn.cli.coco_results import CocoResults
from popcnn.cli.drawings import Drawings
from popcnn.cli.inputs import InputFiles, Origin
from popcnn.cli.options import opening_device
from popcnn.cli.terminal import print_json, progress_bar
from popcnn.graph.tensor import Array
from popcnn.tables import format_table, printable
from popcnn.vision import Detections, Detector
from popcnn.vision.box_drawing import caption_of


def detect(
    model: Model,
    files: InputFiles,
    settings: dict[str, Any],
    json: bool,
    coco: Path | None,
    draw: Path | None,
) -> None:
    """`settings` are those of `Detector`."""
    results = CocoResults(coco, model.labels) if coco else None
    drawings = Drawings(draw, files.paths) if draw else None
    with opening_device():
        detector = Detector(model, **settings)

    def answer(origins: list[Origin], batch: Array | list[Array]) -> None:
        if isinstance(batch, np.ndarray) and batch.dtype != np.uint8:
            raise InputError("a detector takes uint8 pictures, of shape (height, width, channels)")
        for origin, pixels, found in zip(origins, batch, detector(list(batch)), strict=True):
            if json:
                print_json(_record(origin, pixels, found))
            else:
                print(_describe(origin, found))
            if results:
                results.add(origin, found)
            if drawings:
                drawings.add(origin, np.atleast_3d(pixels), found)

    with progress_bar("Running") as show:
        files.feed(answer, show, unfitted=True)
    if results and files.fed:
        results.write()


def _record(origin: Origin, pixels: Array, found: Detections) -> dict[str, Any]:
    detections = [
        {
            "box": [round(at, 2) for at in box],
            "score": round(score, 6),
            "class_id": n,
            "label": name,
        }
        for box, score, n, name in found
    ]
    size = {"width": pixels.shape[1], "height": pixels.shape[0]}
    return {"path": str(origin.path), "index": origin.index, **size, "detections": detections}


def _describe(origin: Origin, found: Detections) -> str:
    title = printable(f"{origin}: {len(found) or 'no'} object{'' if len(found) == 1 else 's'}")
    rows = [
        ["", caption_of(one), f"{one.score:.3f}", "box", *(str(round(at)) for at in one.box)]
        for one in found
    ]
    return f"{title}\n{format_table(rows, '<<>>>>>>')}" if rows else title
